"""SPRING (Goldshlager, Abrahamsen and Lin, 2024): the exact natural gradient of a batch.

With the whitened Jacobian `O` and the gradient `g`, the direction is

    φ = (OᵀO + λ I)⁻¹ (g + λ μ φ_last)
      = u + Oᵀ (O Oᵀ + λ I)⁻¹ (ε - O u),    where g = Oᵀε + r and u = μ φ_last + r / λ.

The paper has `r = 0`. Where the losses' derivatives `ε` cannot be read, all of `g` is `r`.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import describe, here
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import Purpose
from kfac_tags.estimation.per_example.jacobian import check_cost
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.least_squares import densities, fits, systems
from kfac_tags.optim.least_squares.problem import Problem
from kfac_tags.optim.observation import (
    Evaluation,
    Objective,
    Observation,
    observe,
    observe_factors,
)
from kfac_tags.optim.rules.base import Needs, Rule, Storage, check_inverting
from kfac_tags.optim.schedules import is_zero, value_at
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import Move, OptimizerState, Outcome, Stats, StepContext, commit
from kfac_tags.tags import families

MOMENTUM = 0.9  # beside a damping that is given
# The roots of these are diagonal and far from singular, so that `ε` can be had by a division.
_INVERTIBLE = (families.Score, families.SquaredError, families.Normal)


class SpringState(NamedTuple):
    """The last direction. There are no factors."""

    steps: Array  # the steps that were not skipped
    sums: EstimatorState  # empty, but for the state's format
    direction: dict[str, Array]


class Spring(Rule[SpringState]):
    """Solves the batch's own least-squares problem, starting from the last direction."""

    needs = Needs(
        analyser=functools.partial(
            Analyser, needs_blocks=False, purpose=Purpose.TRAINING, by_sample=True
        ),
        factors=lambda analysis: dataclasses.replace(analysis.layout, blocks=(), diagonals=()),
        otherwise="exact",
    )
    storage = Storage(SpringState._fields, "direction")

    @classmethod
    def of(cls, settings: Settings, options: Mapping[str, Any]) -> Self:
        check_inverting(settings)
        if any(n not in (None, 1) for n in (settings.curvature_period, settings.inverse_period)):
            raise ValueError(
                f'rule="spring" ({here()}) keeps no factors, and solves anew at each step. Leave '
                "out `curvature_period` and `inverse_period`."
            )
        if options.get("mode") == "empirical":
            raise ValueError(
                f'rule="spring" ({here()}) takes the exact curvature. Leave out `mode`.'
            )
        if settings.weight_decay:
            raise ValueError(
                f'rule="spring" ({here()}) has no curvature for `weight_decay`. Use '
                "`decoupled_decay`."
            )
        usual = None if settings.damping is None else MOMENTUM
        return cls(settings.with_defaults(momentum=usual).scheduled())

    def init(self, analysis: Analysis, key: Array) -> SpringState:
        check_cost(analysis)
        layout = analysis.layout
        zeros = {i: jnp.zeros(layout.shapes[i], layout.dtype) for i in analysis.params}
        sums = statistics.empty_state(self.needs.factors(analysis))
        return SpringState(jnp.zeros((), jnp.int32), sums, layout.named(zeros))

    def precondition(
        self, state: SpringState, batch: SplitBatch, gradient: Leaves
    ) -> tuple[Leaves, SpringState]:
        layout, settings = batch.analysis.layout, self.settings
        damping, momentum = (
            value_at(a, state.steps, layout.dtype) for a in (settings.damping, settings.momentum)
        )
        observed = observe_factors(batch, None, Evaluation(gradient))
        problem = Problem(batch.keeping(with_effects=False))
        target, start = self._target(state, observed, problem, damping, momentum)
        direction = systems.system_for(problem, damping, False).solve(target, start)
        return direction, _advanced(state, observed, direction)

    def _target(
        self,
        state: SpringState,
        observed: Observation,
        problem: Problem,
        damping: Array,
        momentum: Array,
    ) -> tuple[Array, Leaves]:
        """`ε` and `u`."""
        batch, layout, (gradient, loss, _) = problem.batch, problem.layout, observed.evaluation
        if loss is not None and _can_read_derivatives(batch.analysis):
            (target, rest), scale = problem.derivatives(), reciprocal(damping)
        else:
            self._check_damped(batch.analysis)
            target, rest = jnp.zeros_like(problem.scales), batch.like_parameters(gradient)
            scale = 1 / damping
        last = layout.numbered(state.direction)
        return target, {i: momentum * last[i] + scale * rest[i].astype(layout.dtype) for i in last}

    def update(self, batch: SplitBatch, groups: Groups, old: OptimizerState) -> Outcome:
        given = self.settings.learning_rate, self.settings.damping, self.settings.norm_constraint
        is_free = batch.analysis.has_objective and all(a is None for a in given)
        share = systems.sketch_share(batch) if is_free else None
        whole = Objective(systems.in_bounded_memory(batch, share is not None).keeping(), groups)
        steps = old.preconditioner.steps
        if share is None:
            return self._on_batch(whole, old, steps, steps)

        def on_sketch(carry: tuple[Leaves, OptimizerState], number: Array) -> tuple[Any, Stats]:
            sketch = whole.batch.sketch(share, jax.random.key(number), carry[0])
            objective = Objective(sketch.keeping(with_effects=False), groups)
            params, state, stats = self._on_batch(objective, carry[1], steps, number)
            return (params, state), stats._replace(aux=None)

        observed = observe(whole, None, with_suboptimality=False)
        numbers = steps * systems.SKETCHES + jnp.arange(systems.SKETCHES, dtype=steps.dtype)
        (params, new), stats = lax.scan(on_sketch, (batch.params, old), numbers)
        direction = batch.analysis.layout.numbered(new.preconditioner.direction)
        new = new._replace(preconditioner=_advanced(old.preconditioner, observed, direction))
        has_moved = jnp.where(stats.skipped.all(), jnp.nan, 0)
        move = Move({}, params, stats.learning_rate[-1], stats.momentum[-1], [has_moved])
        return commit(observed, old, new, move, stats.damping[-1])

    def _on_batch(
        self, objective: Objective, old: OptimizerState, steps: Array, updates: Array
    ) -> Outcome:
        """Observe, damping, direction, step size, commit."""
        settings, state, tuned = self.settings, old.preconditioner, old.tuning
        batch, is_fit = objective.batch, objective.batch.analysis.has_objective
        observed = observe(objective, None, with_suboptimality=settings.tunes and is_fit)
        context = StepContext(objective, observed, settings, steps, updates)
        is_outlier: Array | bool = False
        if settings.tunes and is_fit:
            is_outlier, tuned = fits.screen(context, tuned)
            observed = observed._replace(healthy=observed.healthy & ~is_outlier)
            old, tuned = old._replace(tuning=tuned), fits.observe(context, tuned)
        if (damping := context.value("damping")) is None and is_fit:
            tuned = fits.bound_damping(context, tuned)
            damping = jnp.where(tuned.damping > 0, tuned.damping, 1)
        elif damping is None:
            damping = densities.damping(tuned, not _can_read_derivatives(batch.analysis))
        if (momentum := context.value("momentum")) is None:
            momentum = fits.momentum(context, tuned) if is_fit else densities.momentum(tuned)

        problem = Problem(batch)
        system = systems.system_for(problem, damping, settings.damping is None)
        solved = system.solve(*self._target(state, observed, problem, damping, momentum))
        solved = batch.like_parameters(solved)
        direction = {i: -context.multiplier(i) * a for i, a in solved.items()}

        if not settings.tunes:
            rate = context.value("learning_rate")
            assert rate is not None
            move = context.move(direction, {}, dot(solved, solved), rate, momentum)[0]
        elif is_fit:
            move, tuned = fits.search(context, tuned, problem, system, direction, momentum)
        else:
            both = solved, problem.layout.numbered(state.direction)
            move, tuned = densities.move(context, tuned, problem, both, momentum)
        new = old._replace(preconditioner=_advanced(state, observed, solved), tuning=tuned)
        return commit(observed, old, new, context.decayed(move), damping, is_outlier)

    def _check_damped(self, analysis: Analysis) -> None:
        if is_zero(self.settings.damping):
            raise ValueError(
                f'rule="spring" needs a positive `damping` for {describe(analysis.loss)}. It can '
                "do without only in `Optimizer`, on squared errors or densities with no other term."
            )


def _advanced(state: SpringState, observed: Observation, direction: Leaves) -> SpringState:
    """The state after a step, which keeps its `direction` if all is finite."""
    layout = observed.batch.analysis.layout
    healthy = observed.healthy & jnp.isfinite(dot(direction, direction))
    last = layout.numbered(state.direction)
    kept = {i: jnp.where(healthy, a, last[i]) for i, a in direction.items()}
    return SpringState(state.steps + healthy, state.sums, layout.named(kept))


def _can_read_derivatives(analysis: Analysis) -> bool:
    """Whether the gradient is `Oᵀε`, for an `ε` that the backward pass holds."""
    fits = all(isinstance(tag.params["family"], _INVERTIBLE) for tag in analysis.tags)
    return fits and analysis.passes_through_losses
