"""Estimating the K-FAC curvature of a loss from batches."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import complex_leaves, meshes
from kfac_tags._base.errors import check_number, here
from kfac_tags._base.flags import lenient_methods
from kfac_tags.blocks import statistics
from kfac_tags.blocks.checks import check_shapes, shapes_of, sums_for
from kfac_tags.blocks.placement import made_beside
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.curvature.block_operators import KroneckerOperator
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes.checks import check_weights
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.tracer.tracing import naming_non_arrays


@lenient_methods
class Estimator:
    """A moving average of the K-FAC curvature of `loss(params, batch)`.

    It approximates the Gauss-Newton matrix of the losses in it, at the scale at which they enter
    the returned scalar. The block of a layer with inputs `a` and output cotangents `g` is

        G ≈ mean(a aᵀ) ⊗ sum(g gᵀ)

    over the layer's rows.

    Args:
        loss: a function of the parameters and one or more pytrees of arrays. It returns a scalar.
        mode: "sampled" takes one backward pass, "exact" is its limit, and "empirical" uses each
            example's gradient.
        sharing: "expand" counts each position of an example as a row, and "reduce" pools them.
        decay: what is left of the older batches' weight after each update.
        **options: `has_aux`, `frozen`, `axis_name` and others; see docs/options.md.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015. Eschenhagen et al., Kronecker-Factored Approximate Curvature for Modern
        Neural Network Architectures, 2023.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> estimator = kt.Estimator(loss, mode="exact")
        >>> state = estimator.update(estimator.init(w, x), w, x, key=jax.random.key(0))
        >>> print(estimator.operator(state).to_dense().round(3))
        [[1. 0.]
         [0. 4.]]
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        *,
        mode: str = "sampled",
        sharing: str = "expand",
        decay: float = 0.95,
        **options: Any,
    ) -> None:
        check_number("decay", decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")
        self._decay = decay
        self._analyser = Analyser(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
        self._compiled = jax.jit(meshes.automatic(self._update, 1))

    def init(self, params: chex.ArrayTree, batch: chex.ArrayTree, *more: Any) -> EstimatorState:
        """The state before any batch. The loss's arguments, `batch` and `more`, give shapes."""
        params, batch = self._packed(params, batch, more)
        layout = self._analyser.for_batch(params, batch).layout
        check_weights(self._analyser, params, batch)
        return made_beside(params, layout, functools.partial(statistics.empty_state, layout))

    def update(
        self,
        state: EstimatorState,
        params: chex.ArrayTree,
        batch: chex.ArrayTree,
        *more: Any,
        key: chex.PRNGKey,
    ) -> EstimatorState:
        """The state after one more batch, unless that is not finite. `key` draws the signs."""
        params, batch = self._packed(params, batch, more)
        with naming_non_arrays(params, batch):
            return self._compiled(state, params, batch, key)[0]

    def _packed(self, params: Any, batch: Any, more: tuple[Any, ...]) -> tuple[Any, Any]:
        params = complex_leaves.split(params)
        return params, self._analyser.loss.pack_batch(params, batch, *more)

    def _update(self, state: EstimatorState, params: Any, batch: Any, key: Array) -> Any:
        split = SplitBatch(self._analyser, params, batch)
        check_shapes(state, sums_for(split.analysis.layout))
        new = split.with_effects().measure(
            lambda forward, part: measure(forward.definite(), jax.random.fold_in(key, part))
        )
        # A batch that is not finite is skipped. It shows only while there has been no other.
        is_empty = (state.weight == 0) | ~statistics.is_finite(state)
        keep = is_empty | statistics.is_finite(new)
        sums = jax.tree.map(lambda a: jnp.where(keep & is_empty, 0, a), state[1:])
        old = EstimatorState(state.format, *sums)
        return statistics.accumulate(old, new, self._decay, keep), None

    def operator(self, state: EstimatorState) -> Operator:
        """The current estimate, as a matrix over the parameters."""
        layouts = self._analyser.layouts
        if not layouts:
            raise ValueError(
                f"`operator` ({here()}) does not know the model yet. Call `init(params, batch)` "
                "on this estimator first, even for a state that was loaded."
            )
        fitting = (at for at in reversed(layouts) if shapes_of(state) == shapes_of(sums_for(at)))
        layout = next(fitting, layouts[-1])
        check_shapes(state, sums_for(layout))
        return KroneckerOperator(layout, jnp.int32(statistics.FORMAT), _estimate(state))


_estimate = meshes.compiled(statistics.estimate)
