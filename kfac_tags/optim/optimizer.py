"""The K-FAC optimizer."""

import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import devices, paths
from kfac_tags._base.errors import check_key, check_number, describe, here
from kfac_tags.blocks.formats import FormatGuard
from kfac_tags.blocks.statistics import check_state
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis import Analysis
from kfac_tags.estimation.batches import SplitBatch
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.optim import tuning
from kfac_tags.optim.observation import Objective
from kfac_tags.optim.rules.natural import Natural
from kfac_tags.optim.settings import Setting, Settings, check_setting
from kfac_tags.optim.step import OptimizerState, Stats, take_step


class Optimizer:
    """K-FAC for `loss(params, batch)`.

    A step is `δ = -learning_rate * P⁻¹ g + momentum * δ_last`, where `P` is the K-FAC matrix under
    factored Tikhonov damping. It is a pure function, which may be jitted or scanned.

    Args:
        loss: a function of the parameters and a batch that calls a tagged loss.
        learning_rate, momentum, damping: a number, an optax schedule, or None for self-tuned.
        curvature_period, inverse_period: steps between new factors and between new inverses.
            With None, they start at 1 and lengthen as training settles.
        norm_constraint: the largest `δᵀPδ` of a step, before momentum is added.
        weight_decay: adds `weight_decay / 2 * |params|²` to the objective, but not to `stats.loss`.
        no_decay: the paths of the parameters that weight decay leaves alone.
        decay: what is left of the older batches' weight after each update of the factors.
        donate: let `step` reuse the memory of `params` and `state`, which are then lost.
        **options: those of `Estimator`; see docs/api.md.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 1.0).mean()
        >>> w, x = jnp.zeros(2), jnp.array([[1.0, 0.0], [0.0, 10.0]])
        >>> opt = kt.Optimizer(loss)
        >>> state = opt.init(w, x, key=jax.random.key(0))
        >>> for _ in range(50):
        ...     w, state, stats = opt.step(w, state, x)
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        1.00 0.10
    """

    def __init__(
        self,
        loss: LossFunction,
        *,
        learning_rate: Setting | None = None,
        momentum: Setting | None = None,
        damping: Setting | None = None,
        curvature_period: int | None = None,
        inverse_period: int | None = None,
        norm_constraint: Setting | None = None,
        weight_decay: float = 0.0,
        no_decay: paths.Paths = (),
        decay: float = 0.8,
        mode: str = "sampled",
        has_aux: bool = False,
        donate: bool = False,
        **options: Any,
    ) -> None:
        check_setting("learning_rate", learning_rate)
        check_setting("momentum", momentum, below=1)
        check_setting("damping", damping)
        check_setting("norm_constraint", norm_constraint)
        check_number(
            "weight_decay", weight_decay, lambda w: 0 <= w < math.inf, "a number of at least 0"
        )
        self._settings = Settings(learning_rate, momentum, damping, norm_constraint)
        self._weight_decay, self._no_decay = weight_decay, no_decay
        self._analyser = Analyser(loss, Options.of({"mode": mode, "has_aux": has_aux, **options}))
        self._rule = Natural(curvature_period, inverse_period, decay)
        self._guard = FormatGuard()
        self._compiled = jax.jit(
            devices.automatic(self._step, 2), donate_argnums=(0, 1) if donate else ()
        )

    def init(
        self, params: chex.ArrayTree, batch: chex.ArrayTree, *, key: chex.PRNGKey
    ) -> OptimizerState:
        """The state before the first step. `batch` only gives shapes."""
        check_key(key)
        analysis = self._analyser.for_batch(params, batch)
        if not analysis.params:
            raise ValueError(
                f"{describe(analysis.loss)} has no parameter to train. Pass floating-point arrays "
                "as `params`, and leave some of them unfrozen."
            )
        paths.select("no_decay", self._no_decay, params)
        placed: Any = devices.replicated((params, batch))
        if placed is not None:
            leaves, names = jax.tree.leaves(params), analysis.layout.names
            alike: Any = {
                names[i]: devices.sharding_of(leaves[i]) or placed for i in analysis.params
            }
            averages = self._settings.resolve(analysis).averages
            placed = OptimizerState(placed, placed, alike, alike if averages else {})
        return jax.jit(functools.partial(self._empty_state, analysis), out_shardings=placed)(key)

    def _empty_state(self, analysis: Analysis, key: Array) -> OptimizerState:
        layout = analysis.layout

        def zeros() -> dict[str, Array]:
            return {
                layout.names[i]: jnp.zeros(layout.shapes[i], layout.dtype) for i in analysis.params
            }

        average = zeros() if self._settings.resolve(analysis).averages else {}
        preconditioner = self._rule.init(analysis, key)
        return OptimizerState(preconditioner, tuning.init(layout.dtype), zeros(), average)

    def step(
        self, params: Any, state: OptimizerState, batch: Any
    ) -> tuple[Any, OptimizerState, Stats]:
        """The parameters and the state after one step on `batch`, and what the step saw."""
        self._guard.check(getattr(getattr(state, "preconditioner", None), "sums", None))
        params, state, stats = self._compiled(params, state, batch)
        self._guard.trust(state.preconditioner.sums)
        return params, state, stats

    def _step(
        self, params: Any, state: OptimizerState, batch: Any
    ) -> tuple[Any, OptimizerState, Stats]:
        split = SplitBatch(self._analyser, params, batch)
        analysis, settings = split.analysis, self._settings.resolve(split.analysis)
        if not isinstance(state, OptimizerState) or bool(state.gradient) != settings.averages:
            raise ValueError(
                f"The state at {here()} was not made by this optimizer, or by one with the same "
                "settings tuned. Call `step(params, state, batch)` with a state from `init`."
            )
        check_state(state.preconditioner.sums, analysis.layout)
        spared = paths.select("no_decay", self._no_decay, params)
        idle = isinstance(self._weight_decay, int | float) and self._weight_decay == 0
        decayed = (
            {} if idle else {i: self._weight_decay for i in analysis.params if i not in spared}
        )
        moved, state, stats = take_step(Objective(split, decayed), self._rule, settings, state)
        leaves = [moved.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(params))]
        return analysis.layout.tree.unflatten(leaves), state, stats
