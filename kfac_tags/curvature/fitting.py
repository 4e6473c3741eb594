"""K-FAC and EK-FAC over a data set."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import devices
from kfac_tags._base.errors import check_choice, check_key, here
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks import statistics
from kfac_tags.curvature import streams
from kfac_tags.curvature.block_operators import (
    BlockOperator,
    EigenOperator,
    KroneckerOperator,
    Spectrum,
)
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation import centring, probes
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.batches import Index, SplitBatch
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.measure import measure
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.squares import Bases, Parts, Squares


class Fitted(NamedTuple):
    operator: BlockOperator
    weight: Array  # the loss values of non-zero weight
    extra: Any


class Fitting:
    """Fits K-FAC or EK-FAC to a stream of batches, of which it holds one at a time.

    Args:
        prepare: may change the losses' weights, and returns something more to add up.
    """

    def __init__(
        self,
        caller: str,
        analyser: Analyser,
        params: Any,
        batches: Iterable[Any],
        key: Array | None,
        progress: bool,
        prepare: Callable[[Forward], Any] = lambda _: None,
    ) -> None:
        self._caller, self._analyser, self._params, self._batches = (
            caller,
            analyser,
            params,
            batches,
        )
        self._key = jax.random.key(0) if key is None else key
        self._progress, self._prepare = progress, prepare
        check_key(self._key)

    def __call__(self, method: str) -> Fitted:
        check_choice("method", method, ("kfac", "ekfac"))
        streams.check_batches(self._caller, self._batches, again=method == "ekfac")
        sums, extra = self._add_up(self._factors, None)
        layout, version = self._analyser.layouts[0], jnp.asarray(statistics.FORMAT, jnp.int32)
        curvature = jax.jit(statistics.estimate)(sums)
        self._check_finite(jax.jit(statistics.is_finite)(sums))
        operator = KroneckerOperator(layout, version, curvature)
        if method == "kfac":
            return Fitted(operator, sums.weight, extra)
        bases = operator.spectrum().bases
        (count, squares), _ = self._add_up(_eigenvalues, bases)
        if (
            not isinstance(count, jax.core.Tracer)
            and not 0.5 <= (count + 1) / (sums.weight + 1) <= 2
        ):
            raise ValueError(
                f"`{self._caller}` ({here()}) read {sums.weight:.0f} loss values the first time "
                f"and {count:.0f} the second. Pass batches that start anew at each reading."
            )
        values = _divide(squares, count)
        return Fitted(EigenOperator(layout, version, Spectrum(bases, values)), count, extra)

    def _factors(self, forward: Forward, key: Array, _: None) -> statistics.EstimatorState:
        sums = measure(forward, key)
        # A batch of another shape may be matched in another way.
        statistics.check_state(sums, self._analyser.layouts[0])
        return sums

    def _check_finite(self, is_finite: Array) -> None:
        if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
            raise ValueError(
                f"`{self._caller}` ({here()}) found a curvature that is not finite. "
                "`find_non_finite(loss, params, batch)` names the first layer at fault."
            )

    def _add_up(
        self, statistic: Callable[[Forward, Array, Any], Any], given: Any
    ) -> tuple[Any, Any]:
        """The sums of `statistic(forward, key, given)` and of `prepare` over all batches."""

        def of_batch(params: Any, batch: Any, given: Any, key: Array, number: int) -> Any:
            split = SplitBatch(self._analyser, params, batch)

            def part(forward: Forward, index: Index) -> tuple[Any, Any]:
                extra = self._prepare(forward)
                drawn = jax.random.fold_in(key, number * split.count + index)
                return statistic(forward, drawn, given), extra

            return split.sum(part)

        compiled, total = devices.compiled(of_batch), None
        for i, batch in enumerate(streams.read(self._caller, self._batches, self._progress)):
            new = compiled(self._params, batch, given, self._key, i)
            # Waiting keeps the batches from piling up in the queue of the device.
            total = jax.block_until_ready(new if total is None else _add(total, new))
        assert total is not None
        return total


@jax.jit
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


@jax.jit
def _divide(tree: Any, count: Array) -> Any:
    return jax.tree.map(lambda a: a * reciprocal(count), tree)


def _eigenvalues(forward: Forward, key: Array, bases: Bases) -> tuple[Array, Parts]:
    """The diagonal of the batch's curvature in `bases`, times the batch's weight."""
    squares, mode = Squares(forward, forward.analysis.layout, bases), forward.analysis.options.mode
    if mode == "exact":
        total = probes.sum_exact(forward, squares, by_example=True)
    else:
        probe = probes.sampled if mode == "sampled" else probes.empirical
        total = squares(probe(forward, key), signed=True)
    for mean in centring.mean_scores(forward):
        share = squares.of_sum(mean.gradient)
        total = {name: jnp.maximum(a - share[name], 0) for name, a in total.items()}
    return forward.count, {name: forward.count * a for name, a in total.items()}


def kfac(
    loss: LossFunction,
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The K-FAC curvature of the mean loss over `batches`, which are read once.

    The block of a layer with inputs `a` and output cotangents `g` is

        G ≈ mean(a aᵀ) ⊗ sum(g gᵀ)

    over the layer's rows. A batch weighs as many as it has loss values of non-zero weight.

    Args:
        loss: a function of the parameters and a batch that calls a tagged loss.
        params: where the curvature is taken.
        batches: an iterable of batches.
        mode, sharing, **options: as in `Estimator`.
        key: draws the signs of the backward passes. Without it, a fixed one is used.
        progress: whether to count the batches on standard error.

    Returns:
        A block-diagonal `Operator`, with exact solves, log-determinants and samples.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.kfac(loss, w, [x], mode="exact").solve(w).round(3))
        [[1.  ]
         [0.25]]
    """
    analyser = Analyser(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    return Fitting("kfac", analyser, params, batches, key, progress)("kfac").operator


def ekfac(
    loss: LossFunction,
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """K-FAC's eigenvectors, with the curvature along each as its eigenvalue.

    With the eigenvectors `U` of a K-FAC block, and each example's backward pass `u`, it is

        G ≈ U diag(sum((Uᵀ u)²)) Uᵀ.

    Args:
        loss, params, mode, sharing, key, progress, **options: as in `kfac`.
        batches: an iterable of batches that can be read twice.

    Returns:
        A block-diagonal `Operator`, with exact solves, log-determinants and samples.

    References:
        George et al., Fast Approximate Natural Gradient Descent in a Kronecker-factored
        Eigenbasis, 2018.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.ekfac(loss, w, [x], mode="exact").top_eigenvalues(2).round(3))
        [4. 1.]
    """
    analyser = Analyser(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    return Fitting("ekfac", analyser, params, batches, key, progress)("ekfac").operator
