"""One step of the optimizer: observe, damping, direction, step size, commit."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot, total
from kfac_tags.optim import step_size, tuning
from kfac_tags.optim.observation import Objective, Observation, observe
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import assign_roles
from kfac_tags.optim.orthogonal.update import OrthogonalState
from kfac_tags.optim.rules.base import Damping, RefreshDue, Rule, RuleState
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.schedules import value_at, when
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step_size import Move, StepContext, TuningDue


class OptimizerState(NamedTuple):
    """A pytree of arrays of fixed structure, keyed by parameter path."""

    preconditioner: RuleState
    tuning: tuning.TuningState
    last_step: dict[str, Array]  # empty if the rule holds the momentum
    gradient: dict[str, Array]  # its average; empty unless step size and momentum are both tuned


class Stats(NamedTuple):
    """What a step saw and did. `loss` and `aux` are those of the parameters before it."""

    loss: Array
    aux: Any
    damping: Array
    skipped: Array  # something was not finite, so the parameters stay and `loss` is not finite
    learning_rate: Array  # as set or tuned, before the norm constraint
    momentum: Array
    gradient_norm: Array


Outcome = tuple[Leaves, OptimizerState, Stats]  # the trained leaves come first


def take_step(objective: Objective, rule: Rule, settings: Settings, old: OptimizerState) -> Outcome:
    """One step, with the periodic work that is due at it."""
    count = old.preconditioner.steps
    early = settings.damping is None and tuning.needs_inverses(old.tuning, count)
    refresh = rule.due(old.preconditioner, early)
    tune = step_size.due(settings, old.tuning, count)
    step = functools.partial(_step, objective, rule, settings, old, tune)
    # A step that tunes itself is never idle on a full batch, and a second program would take half
    # as long again to compile.
    if settings.tunes or not rule.separates_idle_steps:
        return step(refresh)

    # Most steps have no periodic work. In a branch of their own, they need not keep the
    # activations to the end, and take little longer than a gradient.
    busy = any(due is True for due in refresh) or refresh.factors | refresh.inverses
    return when(busy, lambda: step(refresh), lambda: step(RefreshDue()))


def _step(
    objective: Objective,
    rule: Rule,
    settings: Settings,
    old: OptimizerState,
    tune: TuningDue,
    refresh: RefreshDue,
) -> Outcome:
    objective = dataclasses.replace(objective, batch=objective.batch.keeping())
    layout = objective.batch.analysis.layout
    last, average = layout.numbered(old.last_step), layout.numbered(old.gradient)

    request = rule.request(old.preconditioner, objective.batch, refresh)
    observed = observe(objective, request, settings.tunes)
    context = StepContext(objective, observed, settings, old.preconditioner.steps, tune)

    damping, tuned = step_size.choose_damping(context, old.tuning, last)
    gradient, average = step_size.average_gradient(context, tuned, average)
    placed = objective.batch.like_parameters
    scaled, kept = rule.update(old.preconditioner, observed, placed(gradient), damping, refresh)
    direction = {i: -a for i, a in placed(scaled).items()}

    size = rule.size(gradient, direction)
    direction = {i: context.multiplier(i) * a for i, a in direction.items()}
    move, tuned = step_size.choose_move(context, tuned, damping.value, size, direction, last)
    move = step_size.decayed(context, move)

    new = OptimizerState(
        kept, tuned, layout.named(move.step if last else {}), layout.named(average)
    )
    return _commit(observed, old, new, move, damping.value)


def take_paced_step(
    objective: Objective, rule: Orthogonal, pace: Pace, old: OptimizerState
) -> Outcome:
    """One step of the orthogonal rule, which tunes nothing and has its own rate and decay."""
    objective = dataclasses.replace(objective, batch=objective.batch.keeping())
    batch, state, count = objective.batch, old.preconditioner, old.preconditioner.steps
    assert isinstance(state, OrthogonalState)
    roles, due = assign_roles(batch.analysis.match, batch.analysis.layout), rule.due(state)
    rate, momentum, damping = (
        value_at(setting, count, roles.layout.dtype)
        for setting in (pace.rate, rule.momenta(count).fast, rule.damping)
    )
    observed = observe(objective, rule.request(state, batch, due), with_suboptimality=False)
    gradient = batch.like_parameters(observed.evaluation.gradient)
    direction, new = rule.update(state, observed, gradient, Damping(damping, {}), due)
    direction = batch.like_parameters(direction)
    steps, new = pace.steps(roles, objective.groups, direction, batch.params, state, new)
    params = {i: (a + steps[i]).astype(a.dtype) for i, a in batch.params.items()}
    move = Move(steps, params, rate, momentum, [rate, dot(steps, steps)])
    return _commit(observed, old, old._replace(preconditioner=new), move, damping)


def _commit(
    observed: Observation, old: OptimizerState, new: OptimizerState, move: Move, damping: Array
) -> Outcome:
    """Takes the move if all is finite, and else skips it."""
    batch, (gradient, loss, _), aux, _, healthy = observed
    assert loss is not None
    healthy &= jnp.isfinite(total([*move.numbers, *new.tuning]))
    params, *rest = jax.tree.map(
        lambda a, b: jnp.where(healthy, a, b), (move.params, *new[1:]), (batch.params, *old[1:])
    )
    # A run that has stopped moving must not go on showing a plausible loss.
    loss = jnp.where(healthy | ~jnp.isfinite(loss), loss, jnp.nan)
    loss, norm = loss.astype(batch.analysis.loss_dtype), jnp.sqrt(dot(gradient, gradient))
    stats = Stats(loss, aux, damping, ~healthy, move.rate, move.momentum, norm)
    return params, OptimizerState(new.preconditioner, *rest), stats
