"""The natural gradient `P⁻¹g`, where `P` is the damped K-FAC matrix (Martens and Grosse, 2015)."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import check_number, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import Curvature, EstimatorState
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive import step_size, tuning
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.observation import Objective, Observation, Request, observe
from kfac_tags.optim.rules.base import LAYERS_DECAY, RefreshDue, Rule, check_curvature_recipe
from kfac_tags.optim.schedules import Due, is_due, when
from kfac_tags.optim.settings import Recipe, Settings
from kfac_tags.optim.step import Damping, OptimizerState, Outcome, StepContext, commit

_LONGEST_CURVATURE_PERIOD, _LONGEST_INVERSE_PERIOD = 8, 16


class PreconditionerState(NamedTuple):
    """The factors of `P`, and their damped inverses."""

    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    inverse: Curvature


class Natural(Rule[PreconditionerState]):
    """Multiplies the gradient by the inverse of the damped K-FAC matrix."""

    damps_scalars_exactly = False

    @classmethod
    def of(cls, recipe: Recipe, options: Mapping[str, Any]) -> Self:
        check_curvature_recipe(recipe)
        if recipe.momentum is not None and not recipe.takes_steps:
            raise ValueError(
                f"The natural rule of `scale_by_kfac` ({here()}) holds no momentum. Chain it with "
                "`optax.sgd(rate, momentum)`."
            )
        decay = LAYERS_DECAY if recipe.decay is None else recipe.decay
        return cls(recipe.curvature_period, recipe.inverse_period, decay)

    def complete(self, given: Settings) -> Settings:
        if given.weight_decay is not None:
            wanted = "a number of at least 0"
            check_number("weight_decay", given.weight_decay, lambda w: 0 <= w < math.inf, wanted)
        return given.scheduled()

    def histories(self, analysis: Analysis, settings: Settings) -> tuple[bool, bool]:
        return True, settings.resolve(analysis).averages

    def init(self, analysis: Analysis, key: Array) -> PreconditionerState:
        sums = statistics.empty_state(analysis.layout)
        shapes = jax.eval_shape(statistics.estimate, sums)
        inverse = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        return PreconditionerState(jnp.zeros((), jnp.int32), seed, sums, inverse)

    def due(self, state: PreconditionerState, early: Due = False) -> RefreshDue:
        # A state that `adopt` has left without factors is refreshed as at the first step.
        count = jnp.where(state.sums.weight == 0, 0, state.steps)
        factors = is_due(count, self.curvature_period, _LONGEST_CURVATURE_PERIOD)
        inverses = is_due(count, self.inverse_period, _LONGEST_INVERSE_PERIOD)
        return RefreshDue(factors, inverses | early if self.inverse_period is None else inverses)

    def request(self, state: PreconditionerState, batch: SplitBatch, due: RefreshDue) -> Request:
        return Request(state.sums, self.decay, state.key, state.steps, due.factors, measure)

    def update(
        self,
        state: PreconditionerState,
        observed: Observation,
        gradient: Leaves,
        damping: Damping,
        due: RefreshDue,
    ) -> tuple[Leaves, PreconditionerState]:
        devices = observed.batch.devices
        inverse = when(
            due.inverses is not False and observed.healthy & due.inverses,
            lambda: damped_inverse(
                statistics.estimate(observed.sums),
                damping.of_blocks,
                devices,
                self.damps_scalars_exactly,
            ),
            lambda: state.inverse,
        )
        steps = state.steps + observed.healthy
        direction = statistics.multiply(observed.batch.analysis.layout, inverse, gradient)
        return direction, PreconditionerState(steps, state.key, observed.sums, inverse)

    def step(
        self, batch: SplitBatch, groups: Groups, settings: Settings, old: OptimizerState
    ) -> Outcome:
        settings, penalty = settings.resolve(batch.analysis), settings.weight_decay
        is_zero = penalty is None or (isinstance(penalty, int | float) and penalty == 0)
        penalised = [] if is_zero else [i for i in batch.params if i not in groups.without_decay]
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

        request = self.request(state, objective.batch, refresh)
        observed = observe(objective, request, settings.tunes)
        context = StepContext(objective, observed, settings, state.steps)

        damping, tuned = step_size.choose_damping(context, old.tuning, last)
        gradient, average = step_size.average_gradient(context, tuned, average)
        placed = objective.batch.like_parameters
        scaled, kept = self.update(state, observed, placed(gradient), damping, refresh)
        direction = {i: -context.multiplier(i) * a for i, a in placed(scaled).items()}

        size = dot(gradient, placed(scaled))  # `ΔᵀPΔ`
        work = step_size.due(settings, old.tuning, state.steps)
        move, tuned = step_size.choose_move(
            context, tuned, work, damping.value, size, direction, last
        )
        move = context.decayed(move)

        new = OptimizerState(kept, tuned, layout.named(move.step), layout.named(average))
        return commit(observed, old, new, move, damping.value)
