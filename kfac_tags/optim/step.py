"""One step of the optimizer: from a batch and a state to the next parameters."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import describe
from kfac_tags.blocks import statistics
from kfac_tags.blocks.factors import total
from kfac_tags.estimation.analysis import Model
from kfac_tags.estimation.batches import Found, Passes
from kfac_tags.estimation.forward import Forward, Leaves, dot
from kfac_tags.optim import quadratic, tuning
from kfac_tags.optim.rules.natural import (
    Due,
    Preconditioner,
    PreconditionerState,
    Setting,
    value_at,
    when,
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


class Settings(NamedTuple):
    rate: Setting | None
    momentum: Setting | None
    damping: Setting | None
    norm_constraint: Setting | None

    @property
    def averages(self) -> bool:
        return self.rate is None and self.momentum is None

    @property
    def tunes(self) -> bool:
        return self.rate is None or self.momentum is None or self.damping is None

    def resolve(self, model: Model) -> "Settings":
        if model.has_objective:
            return self
        if self.rate is None or self.damping is None:
            raise ValueError(
                f"{describe(model.loss)} tags a density and not a loss, so there is no objective "
                "to tune on. Pass `learning_rate` and `damping`, such as 0.05 and 1e-3."
            )
        return self._replace(momentum=0.0 if self.momentum is None else self.momentum)


def _is_healthy(means: tuple[Array, Leaves, Any]) -> Array:
    loss, grads, _ = means
    return jnp.isfinite(total([loss, dot(grads, grads)]))


class Agenda(NamedTuple):
    """What a step does beside following the gradient."""

    factors: Due = False
    inverses: Due = False
    exact_model: Due = False
    new_damping: Due = False


def take_step(
    passes: Passes,
    settings: Settings,
    decayed: dict[int, Any],
    preconditioner: Preconditioner,
    old: OptimizerState,
) -> tuple[Leaves, OptimizerState, Stats]:
    """The trained leaves and the state after one step, and what it saw."""
    count, adapts = old.preconditioner.steps, settings.damping is None
    agenda = Agenda(
        *preconditioner.due(count, adapts and tuning.needs_inverses(old.tuning, count)),
        tuning.needs_exact_model(old.tuning, count) if settings.averages else settings.tunes,
        adapts and tuning.ends_period(old.tuning, count),
    )

    def take(agenda: Agenda) -> tuple[Leaves, OptimizerState, Stats]:
        return _Step(passes.keeping(), settings, decayed, agenda).take(preconditioner, old)

    # Most steps have nothing on their agenda. In a branch of their own, they need not keep the
    # activations to the end, and take little longer than a gradient.
    busy = any(due is True for due in agenda) or functools.reduce(operator.or_, agenda)
    return when(busy, lambda: take(agenda), lambda: take(Agenda()))


class _Step:
    """One step, while it is traced."""

    loss: Array
    grads: Leaves

    def __init__(
        self, passes: Passes, settings: Settings, decayed: dict[int, Any], agenda: Agenda
    ) -> None:
        self.agenda = agenda
        self.passes, self.settings, self.decayed = passes, settings, decayed
        self.model, self.layout = passes.model, passes.model.layout
        self.params = {i: a.astype(self.layout.dtype) for i, a in passes.params.items()}

    def _look(self, forward: Forward) -> Found:
        """The loss, its gradient and how far it could still fall."""
        (loss, aux, grads), dtype = forward.value_and_grad(), self.layout.dtype
        grads = {i: a.astype(dtype) for i, a in grads.items()}
        grads.update({i: grads[i] + w * self.params[i] for i, w in self.decayed.items()})
        excess = quadratic.excess(forward, loss).astype(dtype) if self.settings.tunes else None
        return Found((loss, grads, excess), aux=aux)

    def _named(self, leaves: Leaves) -> dict[str, Array]:
        return {self.layout.names[i]: a for i, a in leaves.items()}

    def _numbered(self, arrays: dict[str, Array]) -> Leaves:
        return {i: arrays[self.layout.names[i]] for i in self.params}

    def _decay_form(self, vectors: list[Leaves]) -> Array:
        roots = [{i: jnp.sqrt(w) * v[i] for i, w in self.decayed.items()} for v in vectors]
        return quadratic.inner_products(roots).astype(self.layout.dtype)

    def take(
        self, preconditioner: Preconditioner, old: OptimizerState
    ) -> tuple[Leaves, OptimizerState, Stats]:
        layout, count, tuned = self.layout, old.preconditioner.steps, old.tuning
        rate, momentum, damping, constraint = (
            None if s is None else value_at(s, count, layout.dtype) for s in self.settings
        )
        kept, found, healthy = preconditioner.observe(
            old.preconditioner, self.passes, self._look, _is_healthy, self.agenda.factors
        )
        loss, self.grads, excess = found.means
        self.loss, tunes = loss.astype(self.model.loss_dtype), self.settings.tunes
        last, gradient_norm = self._numbered(old.last_step), jnp.sqrt(dot(self.grads, self.grads))

        if tunes:
            tuned = tuning.observe(tuned, count, dot(self.grads, last), excess)
        if damping is None:
            elements = sum(a.size for a in self.params.values())
            mean = statistics.total_trace(statistics.estimate(kept.sums)) / elements
            tuned = tuning.bound_damping(tuned, mean, self.model.width_per_row)
            damping = jnp.where(tuned.damping > 0, tuned.damping, 1)
        weights = {block.name: block.source.leaves[0] for block in layout.blocks}
        weights.update({layout.names[i]: i for i in layout.diagonals})
        ridge = damping + tuned.untagged if self.settings.damping is None else damping
        kept = preconditioner.invert(
            kept,
            lambda name: ridge + self.decayed.get(weights[name], 0),
            healthy,
            self.passes.devices,
            self.agenda.inverses,
        )

        gradient, average = self.grads, {}
        if self.settings.averages:
            (keep, ahead), average = tuning.averaging(tuned, count), self._numbered(old.gradient)
            average = {i: keep * average[i] + (1 - keep) * g for i, g in gradient.items()}
            gradient = {i: average[i] + ahead * g for i, g in gradient.items()}
        direction = {i: -a for i, a in statistics.multiply(layout, kept.inverse, gradient).items()}
        size = -dot(gradient, direction)  # ΔᵀPΔ

        if tunes:
            model, tuned = self._model([direction, last], size, damping, tuned)
            rate, momentum = self._tune(model, tuned, count, size, rate, momentum)
        assert rate is not None and momentum is not None
        used = rate
        if constraint is not None:
            used = jnp.minimum(rate, jnp.sqrt(tuning.ratio(constraint, size, jnp.inf)))
        step = {i: used * direction[i] + momentum * last[i] for i in last}
        moved = {
            i: (self.params[i] + step[i]).astype(a.dtype) for i, a in self.passes.params.items()
        }
        if tunes:
            chosen = jnp.stack([used, momentum])
            tuned = tuning.record(tuned, model, chosen, size)
            if self.agenda.new_damping is not False:
                tuned = self._adapt(tuned, count, model, chosen, moved)

        healthy &= jnp.isfinite(total([size, used, momentum, *tuned]))
        new = (moved, tuned, self._named(step), self._named(average))
        moved, *rest = jax.tree.map(
            lambda a, b: jnp.where(healthy, a, b), new, (self.passes.params, *old[1:])
        )
        if self.settings.rate is not None:
            rate = value_at(self.settings.rate, count, layout.dtype)
        stats = Stats(self.loss, found.aux, damping, ~healthy, rate, momentum, gradient_norm)
        return moved, OptimizerState(kept, *rest), stats

    def _model(
        self,
        directions: list[Leaves],
        size: Array,
        damping: Array,
        tuned: tuning.TuningState,
    ) -> tuple[tuning.Quadratic, tuning.TuningState]:
        lengths = quadratic.inner_products(directions)

        def look(forward: Forward, _: Any) -> Found:
            parts = quadratic.gauss_newton, quadratic.untagged
            return Found(tuple(part(forward, directions) for part in parts))

        def measured() -> tuple[Array, Array]:
            return self.passes.over(look).means

        def estimated() -> tuple[Array, Array]:
            corner = jnp.zeros_like(lengths).at[0, 0]
            return corner.set(tuned.stiffness * size), corner.set(tuned.untagged * lengths[0, 0])

        exact = jnp.asarray(self.agenda.exact_model)
        tagged, untagged = when(self.agenda.exact_model, measured, estimated)
        slopes = jnp.stack([dot(self.grads, direction) for direction in directions])
        other = untagged + self._decay_form(directions)
        model = tuning.Quadratic(slopes, tagged, other, lengths, damping, exact)
        return model, tuned._replace(untagged=tuning.ratio(untagged[0, 0], lengths[0, 0]))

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
        self,
        tuned: tuning.TuningState,
        count: Array,
        model: tuning.Quadratic,
        step: Array,
        moved: Leaves,
    ) -> tuning.TuningState:
        predicted = model.slopes @ step + step @ model.curvature @ step / 2

        def adapt() -> Array:
            change = self.passes.loss(moved).astype(self.loss.dtype) - self.loss
            penalties = self._decay_form([moved, self.params])
            change = change.astype(predicted.dtype) + (penalties[0, 0] - penalties[1, 1]) / 2
            return tuning.adapt_damping(tuned, count, change, predicted)

        # A change that is lost in the loss's rounding says nothing about the model.
        visible = jnp.abs(predicted) > 8 * jnp.finfo(self.loss.dtype).eps * jnp.abs(self.loss)
        due = self.agenda.new_damping & (tuned.damping > 0)
        relaxed = jnp.where(due, tuned.damping * tuning.damping_factor(tuned, count), tuned.damping)
        return tuned._replace(damping=lax.cond(due & visible, adapt, lambda: relaxed))
