"""The K-FAC optimizer."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags import paths, quadratic, tuning
from kfac_tags.blocks import statistics
from kfac_tags.errors import check_number, describe, here
from kfac_tags.estimator import Models, check_state
from kfac_tags.forward import Forward, Leaves, dot
from kfac_tags.model import LossFunction, Model, Options
from kfac_tags.preconditioner import (
    Preconditioner,
    PreconditionerState,
    Setting,
    check_key,
    check_setting,
    value_at,
)


class OptimizerState(NamedTuple):
    """A pytree of arrays of fixed structure, keyed by parameter path."""

    preconditioner: PreconditionerState
    tuning: tuning.TuningState
    last_step: dict[str, Array]
    gradient: dict[str, Array]  # its average; empty unless step size and momentum are both tuned


class Stats(NamedTuple):
    """What a step saw and did. `loss` and `aux` are those of the parameters before it."""

    loss: Array
    aux: Any
    damping: Array
    skipped: Array  # something was not finite, and the parameters are as they were
    learning_rate: Array  # as set or tuned, before the norm constraint
    momentum: Array
    gradient_norm: Array


class Optimizer:
    """K-FAC (Martens and Grosse, 2015) for `loss(params, batch)`.

    A step is `δ = -learning_rate * P⁻¹ g + momentum * δ_last`, where `P` is the K-FAC matrix under
    factored Tikhonov damping. It is a pure function, which may be jitted or scanned.

    Args:
        learning_rate, momentum, damping: a number, an optax schedule, or None for self-tuned.
        curvature_period, inverse_period: steps between new factors and between new inverses.
            With None, they start at 1 and lengthen as training settles.
        norm_constraint: the largest `δᵀPδ` of a step, before momentum is added.
        weight_decay: adds `weight_decay / 2 * |params|²` to the objective, but not to `stats.loss`.
        no_decay: the paths of the parameters that weight decay leaves alone.
        decay: what is left of the older batches' weight after each update of the factors.
        donate: let `step` reuse the memory of `params` and `state`, which are then lost.
        **options: those of `Estimator`; see docs/api.md.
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
        check_number("weight_decay", weight_decay, lambda w: 0 <= w < math.inf, "a number of at least 0")
        self._settings = _Settings(learning_rate, momentum, damping, norm_constraint)
        self._weight_decay, self._no_decay = weight_decay, no_decay
        self._models = Models(loss, Options.of({"mode": mode, "has_aux": has_aux, **options}))
        self._preconditioner = Preconditioner(curvature_period, inverse_period, decay)
        self._compiled = jax.jit(self._step, donate_argnums=(0, 1) if donate else ())

    def init(self, params: Any, batch: Any, *, key: Array) -> OptimizerState:
        """The state before the first step. `batch` only gives shapes."""
        check_key(key)
        model = self._models(params, batch)
        if not model.params:
            raise ValueError(
                f"{describe(model.loss)} has no parameter to train. Pass floating-point arrays "
                "as `params`, and leave some of them unfrozen."
            )
        paths.select("no_decay", self._no_decay, params)
        return jax.jit(functools.partial(self._empty_state, model))(key)

    def _empty_state(self, model: Model, key: Array) -> OptimizerState:
        layout = model.layout

        def zeros() -> dict[str, Array]:
            return {layout.names[i]: jnp.zeros(layout.shapes[i], layout.dtype) for i in model.params}

        average = zeros() if self._settings.resolve(model).averages else {}
        preconditioner = self._preconditioner.init(layout, key)
        return OptimizerState(preconditioner, tuning.init(layout.dtype), zeros(), average)

    def step(self, params: Any, state: OptimizerState, batch: Any) -> tuple[Any, OptimizerState, Stats]:
        """The parameters and the state after one step on `batch`, and what the step saw."""
        return self._compiled(params, state, batch)

    def _step(self, params: Any, state: OptimizerState, batch: Any) -> tuple[Any, OptimizerState, Stats]:
        model = self._models(params, batch)
        settings = self._settings.resolve(model)
        if not isinstance(state, OptimizerState) or bool(state.gradient) != settings.averages:
            raise ValueError(
                f"The state at {here()} was not made by this optimizer, or by one with the same "
                "settings tuned. Call `step(params, state, batch)` with a state from `init`."
            )
        check_state(state.preconditioner.sums, model.layout)
        spared = paths.select("no_decay", self._no_decay, params)
        idle = isinstance(self._weight_decay, int | float) and self._weight_decay == 0
        decayed = {} if idle else {i: self._weight_decay for i in model.params if i not in spared}
        step = _Step(Forward(model, params, batch), settings, decayed)
        moved, state, stats = step.take(self._preconditioner, state)
        leaves = [moved.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(params))]
        return model.layout.tree.unflatten(leaves), state, stats


class _Settings(NamedTuple):
    rate: Setting | None
    momentum: Setting | None
    damping: Setting | None
    norm_constraint: Setting | None

    @property
    def averages(self) -> bool:
        return self.rate is None and self.momentum is None

    def resolve(self, model: Model) -> "_Settings":
        if model.has_objective:
            return self
        if self.rate is None or self.damping is None:
            raise ValueError(
                f"{describe(model.loss)} tags a density and not a loss, so there is no objective "
                "to tune on. Pass `learning_rate` and `damping`, such as 0.05 and 1e-3."
            )
        return self._replace(momentum=0.0 if self.momentum is None else self.momentum)


class _Step:
    """One step, while it is traced."""

    def __init__(self, forward: Forward, settings: _Settings, decayed: dict[int, Any]) -> None:
        self.forward, self.settings, self.decayed = forward, settings, decayed
        self.model, self.layout = forward.model, forward.model.layout
        self.loss, self.aux, grads = forward.value_and_grad()
        self.params = {i: a.astype(self.layout.dtype) for i, a in forward.params.items()}
        self.grads = {i: a.astype(self.layout.dtype) for i, a in grads.items()}
        self.grads.update({i: self.grads[i] + w * self.params[i] for i, w in decayed.items()})

    def _named(self, leaves: Leaves) -> dict[str, Array]:
        return {self.layout.names[i]: a for i, a in leaves.items()}

    def _numbered(self, arrays: dict[str, Array]) -> Leaves:
        return {i: arrays[self.layout.names[i]] for i in self.params}

    def _decay_form(self, vectors: list[Leaves]) -> Array:
        roots = [{i: jnp.sqrt(w) * v[i] for i, w in self.decayed.items()} for v in vectors]
        return quadratic.inner_products(roots).astype(self.layout.dtype)

    def take(self, preconditioner: Preconditioner, old: OptimizerState) -> tuple[Leaves, OptimizerState, Stats]:
        layout, count, tuned = self.layout, old.preconditioner.count, old.tuning
        rate, momentum, damping, constraint = (
            None if s is None else value_at(s, count, layout.dtype) for s in self.settings
        )
        tunes = rate is None or momentum is None or damping is None
        last, gradient_norm = self._numbered(old.last_step), jnp.sqrt(dot(self.grads, self.grads))
        healthy = jnp.isfinite(self.loss) & jnp.isfinite(gradient_norm)
        kept, healthy = preconditioner.observe(old.preconditioner, self.forward, healthy)

        if tunes:
            excess = quadratic.excess(self.forward, self.loss).astype(layout.dtype)
            tuned = tuning.observe(tuned, count, dot(self.grads, last), excess)
        if damping is None:
            size = sum(a.size for a in self.params.values())
            mean = statistics.total_trace(statistics.estimate(kept.sums)) / size
            tuned = tuning.bound_damping(tuned, mean)
            damping = jnp.where(tuned.damping > 0, tuned.damping, 1)
        weights = {block.name: block.source.leaves[0] for block in layout.blocks}
        weights.update({layout.names[i]: i for i in layout.diagonals})
        ridge = damping + tuned.untagged
        kept = preconditioner.invert(kept, lambda name: ridge + self.decayed.get(weights[name], 0), healthy)

        gradient = self.grads
        if self.settings.averages:
            keep, average = tuning.AVERAGING * tuning.distrust(tuned), self._numbered(old.gradient)
            gradient = {i: keep * average[i] + (1 - keep) * g for i, g in gradient.items()}
        direction = {i: -a for i, a in statistics.multiply(layout, kept.inverse, gradient).items()}
        size = -dot(gradient, direction)  # ΔᵀPΔ

        if tunes:
            model, tuned = self._model([direction, last], damping, tuned)
            rate, momentum = self._tune(model, tuned, count, size, rate, momentum)
        assert rate is not None and momentum is not None
        used = rate
        if constraint is not None:
            used = jnp.minimum(rate, jnp.sqrt(tuning.ratio(constraint, size, jnp.inf)))
        step = {i: used * direction[i] + momentum * last[i] for i in last}
        moved = {i: (self.params[i] + step[i]).astype(a.dtype) for i, a in self.forward.params.items()}
        if tunes:
            chosen = jnp.stack([used, momentum])
            tuned = tuning.record(tuned, model, chosen)
            if self.settings.damping is None:
                tuned = self._adapt(tuned, count, model, chosen, moved)

        healthy &= jnp.isfinite(size + used + momentum + sum(tuned))
        new = (moved, tuned, self._named(step), self._named(gradient) if old.gradient else {})
        moved, *rest = jax.tree.map(
            lambda a, b: jnp.where(healthy, a, b), new, (self.forward.params, *old[1:])
        )
        if self.settings.rate is not None:
            rate = value_at(self.settings.rate, count, layout.dtype)
        stats = Stats(self.loss, self.aux, damping, ~healthy, rate, momentum, gradient_norm)
        return moved, OptimizerState(kept, *rest), stats

    def _model(
        self, directions: list[Leaves], damping: Array, tuned: tuning.TuningState
    ) -> tuple[tuning.Quadratic, tuning.TuningState]:
        untagged = quadratic.untagged(self.forward, directions)
        model = tuning.Quadratic(
            jnp.stack([dot(self.grads, direction) for direction in directions]),
            quadratic.gauss_newton(self.forward, directions),
            untagged + self._decay_form(directions),
            quadratic.inner_products(directions),
            damping,
        )
        if self.settings.damping is None:
            tuned = tuned._replace(untagged=tuning.ratio(untagged[0, 0], model.lengths[0, 0]))
        return model, tuned

    def _tune(
        self,
        model: tuning.Quadratic,
        tuned: tuning.TuningState,
        count: Array,
        size: Array,
        rate: Array | None,
        momentum: Array | None,
    ) -> tuple[Array, Array]:
        step = tuning.minimise(tuned, model, rate, momentum)
        if rate is not None and self.settings.damping is not None:
            return step[0], step[1]
        averaged = size - model.other[0, 0] - model.damping * model.lengths[0, 0]
        # Weights that start near zero may move as if they had half the usual initial size.
        usual = sum(block.source.shape[0] * block.source.shape[2] for block in self.layout.blocks)
        norm = jnp.sqrt(jnp.maximum(dot(self.params, self.params), max(usual, 1) / 4))
        norm = jnp.full_like(norm, jnp.inf) if self.model.is_affine else norm
        # A fixed momentum adds up the new part of many steps, so that part gets less room.
        bounded = step if momentum is None else step.at[1].set(0) / jnp.sqrt(1 - momentum**2)
        factor = tuning.shrinkage(tuned, count, model, bounded, averaged, norm)
        if rate is not None:
            best = tuning.ratio(-model.slopes @ bounded, bounded @ model.curvature @ bounded, 1)
            factor = jnp.clip(best, 0, factor)
        return factor * step[0], step[1] * (factor if momentum is None else 1)

    def _adapt(
        self, tuned: tuning.TuningState, count: Array, model: tuning.Quadratic, step: Array, moved: Leaves
    ) -> tuning.TuningState:
        predicted = model.slopes @ step + step @ model.curvature @ step / 2

        def adapt() -> Array:
            change = self.forward.run(self.model.original, moved)[0][0] - self.loss
            penalties = self._decay_form([moved, self.params])
            change = change.astype(predicted.dtype) + (penalties[0, 0] - penalties[1, 1]) / 2
            return tuning.adapt_damping(tuned, change, predicted)

        # A change that is lost in the loss's rounding says nothing about the model.
        visible = jnp.abs(predicted) > 8 * jnp.finfo(self.loss.dtype).eps * jnp.abs(self.loss)
        due = (count % tuning.DAMPING_PERIOD == tuning.DAMPING_PERIOD - 1) & (tuned.damping > 0)
        relaxed = jnp.where(due, tuned.damping * tuning.DAMPING_FACTOR, tuned.damping)
        return tuned._replace(damping=lax.cond(due & visible, adapt, lambda: relaxed))
