"""The natural gradient `P⁻¹g`, where `P` is the damped K-FAC matrix (Martens and Grosse, 2015)."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.errors import check_number, here
from kfac_tags._base.paths import Arrays
from kfac_tags.blocks import statistics
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.blocks.factors import embedded
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import Curvature, EstimatorState
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive import step_size, tuning
from kfac_tags.optim.adaptive.damping import choose_damping
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.observation import (
    Evaluation,
    Objective,
    Observation,
    Request,
    observe,
    observe_factors,
)
from kfac_tags.optim.rules.base import LAYERS_DECAY, Needs, Rule, Storage, check_inverting
from kfac_tags.optim.schedules import Due, is_due, is_zero, value_at, when
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import OptimizerState, Outcome, StepContext, commit

_LONGEST_CURVATURE_PERIOD, _LONGEST_INVERSE_PERIOD = 8, 16


class PreconditionerState(NamedTuple):
    """The factors of `P`, and their damped inverses."""

    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    inverse: Curvature


class RefreshDue(NamedTuple):
    """Whether a step updates the factors, and whether it inverts them again."""

    factors: Due = False
    inverses: Due = False


def _carried(old: Arrays, fresh: Arrays) -> Arrays:
    factors = (keys for keys in old.keys() & fresh.keys() if "blocks" in keys[1:2])
    old = old | {keys: embedded(old[keys], np.shape(fresh[keys])) for keys in factors}
    if all(keys in old and np.shape(old[keys]) == np.shape(a) for keys, a in fresh.items()):
        return old
    # All of its sums are divided by one weight, which would not be that of a new block.
    return {keys: a for keys, a in old.items() if keys[0] not in ("sums", "inverse")}


def _histories(settings: Settings, analysis: Analysis) -> tuple[bool, bool]:
    settings = settings.resolve(analysis)
    return settings.tunes or not is_zero(settings.momentum), settings.averages


class Natural(Rule[PreconditionerState]):
    """Multiplies the gradient by the inverse of the damped K-FAC matrix."""

    needs = Needs(histories=_histories)
    storage = Storage(PreconditionerState._fields, "inverse", carried=_carried)
    damps_scalars_exactly = False

    @classmethod
    def of(cls, settings: Settings, options: Mapping[str, Any]) -> Self:
        check_inverting(settings)
        if settings.momentum is not None and not settings.takes_steps:
            raise ValueError(
                f"The natural rule of `scale_by_kfac` ({here()}) holds no momentum. Chain it with "
                "`optax.sgd(rate, momentum)`."
            )
        if settings.weight_decay is not None:
            check_number("weight_decay", settings.weight_decay, math.isfinite, "a number")
        return cls(settings.with_defaults(decay=LAYERS_DECAY).scheduled())

    def init(self, analysis: Analysis, key: Array) -> PreconditionerState:
        sums = statistics.empty_state(analysis.layout)
        shapes = jax.eval_shape(statistics.estimate, sums)
        inverse = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        return PreconditionerState(jnp.zeros((), jnp.int32), seed, sums, inverse)

    def due(self, state: PreconditionerState, early: Due = False) -> RefreshDue:
        """What the next step refreshes. `early` cuts the inverses' default period short."""
        # A state that `adopt` has left without factors is refreshed as at the first step.
        count = jnp.where(state.sums.weight == 0, 0, state.steps)
        factors = is_due(count, self.settings.curvature_period, _LONGEST_CURVATURE_PERIOD)
        period = self.settings.inverse_period
        inverses = is_due(count, period, _LONGEST_INVERSE_PERIOD)
        return RefreshDue(factors, inverses | early if period is None else inverses)

    def request(self, state: PreconditionerState, due: RefreshDue) -> Request:
        """What the step is to measure on its batch."""
        return Request(
            state.sums, self.settings.decay, state.key, state.steps, due.factors, measure
        )

    def precondition(
        self, state: PreconditionerState, batch: SplitBatch, gradient: Leaves
    ) -> tuple[Leaves, PreconditionerState]:
        layout, due = batch.analysis.layout, self.due(state)
        damping = value_at(self.settings.damping, state.steps, layout.dtype)
        observed = observe_factors(batch, self.request(state, due), Evaluation(gradient))
        return self.direction(
            state, observed, gradient, dict.fromkeys(layout.weights, damping), due
        )

    def direction(
        self,
        state: PreconditionerState,
        observed: Observation,
        gradient: Leaves,
        dampings: Mapping[str, Array],
        due: RefreshDue,
    ) -> tuple[Leaves, PreconditionerState]:
        """The preconditioned `gradient` and the next state, under the damping of each block."""
        devices = observed.batch.devices
        inverse = when(
            due.inverses is not False and observed.healthy & due.inverses,
            lambda: damped_inverse(
                statistics.estimate(observed.sums),
                dampings,
                devices,
                self.damps_scalars_exactly,
            ),
            lambda: state.inverse,
        )
        steps = state.steps + observed.healthy
        direction = statistics.multiply(observed.batch.analysis.layout, inverse, gradient)
        return direction, PreconditionerState(steps, state.key, observed.sums, inverse)

    def update(self, batch: SplitBatch, groups: Groups, old: OptimizerState) -> Outcome:
        settings, penalty = self.settings.resolve(batch.analysis), self.settings.weight_decay
        has_penalty = penalty is not None and not is_zero(penalty)
        penalised = [i for i in batch.params if has_penalty and i not in groups.without_decay]
        objective = Objective(batch, groups, dict.fromkeys(penalised, penalty))

        count = old.preconditioner.steps
        early = settings.damping is None and tuning.needs_inverses(old.tuning, count)
        refresh = self.due(old.preconditioner, early)
        step = functools.partial(self._step, objective, settings, old)
        # A step that tunes itself is never idle on a full batch, and a second program would take
        # half as long again to compile.
        if settings.tunes:
            return step(refresh)
        # Most steps have no periodic work. In a branch of their own, they need not keep the
        # activations to the end, and take little longer than a gradient.
        busy = any(due is True for due in refresh) or refresh.factors | refresh.inverses
        return when(busy, lambda: step(refresh), lambda: step(RefreshDue()))

    def _step(
        self, objective: Objective, settings: Settings, old: OptimizerState, refresh: RefreshDue
    ) -> Outcome:
        """Observe, damping, direction, step size, commit."""
        objective = dataclasses.replace(objective, batch=objective.batch.keeping())
        state, layout = old.preconditioner, objective.batch.analysis.layout
        last, average = layout.numbered(old.last_step), layout.numbered(old.gradient)

        request = self.request(state, refresh)._replace(limit=tuning.outlier_limit(old.tuning))
        observed, tuned = observe(objective, request, settings.tunes), old.tuning
        context = StepContext(objective, observed, settings, state.steps, state.steps)
        if (left := observed.evaluation.suboptimality) is not None:
            old = old._replace(tuning=tuning.after_outlier(tuned, left))
            is_void = tuning.began_with_outlier(tuned, state.steps, left)
            blank = tuning.init(layout.dtype)._replace(recent=left, earlier=left)
            tuned = jax.tree.map(functools.partial(jnp.where, is_void), blank, tuned)
            average = {i: jnp.where(is_void, 0, a) for i, a in average.items()}

        damping, of_blocks, tuned = choose_damping(context, tuned, last)
        gradient, average = step_size.average_gradient(context, tuned, average)
        placed = objective.batch.like_parameters
        scaled, kept = self.direction(state, observed, placed(gradient), of_blocks, refresh)
        direction = {i: -context.multiplier(i) * a for i, a in placed(scaled).items()}

        size = dot(gradient, placed(scaled))  # `ΔᵀPΔ`
        work = step_size.due(settings, old.tuning, state.steps)
        move, tuned = step_size.choose_move(context, tuned, work, damping, size, direction, last)
        move = context.decayed(move)

        new = OptimizerState(
            kept, tuned, layout.named(move.step if last else {}), layout.named(average)
        )
        return commit(observed, old, new, move, damping, left is not None and left > request.limit)
