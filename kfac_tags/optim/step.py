"""What the steps of all rules share: the state, the move along a direction, and its commit."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot, total
from kfac_tags.optim.adaptive.tuning import TuningState
from kfac_tags.optim.observation import Objective, Observation
from kfac_tags.optim.schedules import value_at
from kfac_tags.optim.settings import Settings


class RuleState(Protocol):
    """The fields that the state of every rule has."""

    @property
    def steps(self) -> Array:
        """The steps that were not skipped."""

    @property
    def sums(self) -> Any:
        """The running sums of the factors, and the state's format."""


class OptimizerState(NamedTuple):
    """The state of `Optimizer`: a pytree of arrays of fixed structure, keyed by parameter path.

    Save it with orbax as it is, and restore it into the result of a fresh `Optimizer.init`.
    """

    preconditioner: Any  # the rule's own state
    tuning: TuningState
    last_step: dict[str, Array]  # empty if the rule holds the momentum, or there is none
    gradient: dict[str, Array]  # its average; empty unless step size and momentum are both tuned


class Stats(NamedTuple):
    """What a step of `Optimizer` saw and did.

    Attributes:
        loss: that of the parameters before the step.
        aux: what the loss returned beside it under `has_aux`, and else None.
        damping: as set or tuned.
        skipped: whether the parameters stayed, since `loss` is an outlier or is not finite.
        learning_rate: as set or tuned, before the norm constraint.
        momentum: as set or tuned.
        gradient_norm: over all trained parameters.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> opt, w = kt.Optimizer(lambda w, x: ((x @ w) ** 2).mean()), jnp.ones(2)
        >>> state = opt.init(w, jnp.eye(2), key=jax.random.key(0))
        >>> print(opt.step(w, state, jnp.full((2, 2), jnp.nan))[2].skipped)
        True
    """

    loss: Array
    aux: Any
    damping: Array
    skipped: Array
    learning_rate: Array
    momentum: Array
    gradient_norm: Array


Outcome = tuple[Leaves, OptimizerState, Stats]  # the trained leaves come first


class Move(NamedTuple):
    """The step `δ = rate * Δ + momentum * δ_last`, and the parameters at its end."""

    step: Leaves
    params: Leaves
    rate: Array  # as set or tuned, before the norm constraint
    momentum: Array
    numbers: list[Array]  # if these are finite, so is the step


class StepContext(NamedTuple):
    """What stays the same from a step's observation to its end."""

    objective: Objective
    observed: Observation
    settings: Settings
    steps: Array  # those before this one
    updates: Array  # the moves before this one, of which a step on sketches makes several

    def value(self, name: str) -> Array | None:
        """This step's value of a setting, or None if it has none."""
        setting, dtype = getattr(self.settings, name), self.objective.batch.analysis.layout.dtype
        return None if setting is None else value_at(setting, self.steps, dtype)

    def multiplier(self, leaf: int) -> Array | int:
        """What the rate is multiplied by for one leaf."""
        dtype = self.objective.batch.analysis.layout.dtype
        return self.objective.groups.multiplier(leaf, self.steps, dtype)

    def move(
        self, direction: Leaves, last: Leaves, size: Array, rate: Array, momentum: Array
    ) -> tuple[Move, Array]:
        """The move under the norm constraint, and the multiples of the two directions in it.

        Args:
            size: the squared length of `direction`, in the norm that the constraint bounds.
        """
        objective, used, constraint = self.objective, rate, self.value("norm_constraint")
        if constraint is not None:
            used = jnp.minimum(rate, jnp.sqrt(ratio(constraint, size, jnp.inf)))
        step = {
            i: used * a + momentum * last[i] if last else used * a for i, a in direction.items()
        }
        params = {
            i: (objective.params[i] + step[i]).astype(a.dtype)
            for i, a in objective.batch.params.items()
        }
        move = Move(step, params, rate, momentum, [size, used, momentum])
        return move, jnp.stack([used, momentum])

    def decayed(self, move: Move) -> Move:
        """`move` with decoupled weight decay, which enters neither the momentum nor the tuning."""
        objective, decay = self.objective, self.value("decoupled_decay")
        if decay is None:
            return move
        left = {i: 1 - move.rate * self.multiplier(i) * decay for i in move.params}
        shrunk = {
            i: (left[i] * objective.params[i] + move.step[i]).astype(a.dtype)
            for i, a in move.params.items()
            if i not in objective.groups.without_decay
        }
        return move._replace(params=move.params | shrunk, numbers=[*move.numbers, decay])


def commit(
    observed: Observation,
    old: OptimizerState,
    new: OptimizerState,
    move: Move,
    damping: Array,
    is_outlier: Any = False,
) -> Outcome:
    """Takes the move if all is finite, and else skips it. An outlier's loss shows by itself."""
    batch, (gradient, loss, _), aux, _, healthy = observed
    assert loss is not None
    healthy &= jnp.isfinite(total([*move.numbers, *new.tuning]))
    params, *rest = jax.tree.map(
        lambda a, b: jnp.where(healthy, a, b), (move.params, *new[1:]), (batch.params, *old[1:])
    )
    # A run that has stopped moving must not go on showing a plausible loss.
    loss = jnp.where(healthy | ~jnp.isfinite(loss) | is_outlier, loss, jnp.nan)
    loss, norm = loss.astype(batch.analysis.loss_dtype), jnp.sqrt(dot(gradient, gradient))
    stats = Stats(loss, aux, damping, ~healthy, move.rate, move.momentum, norm)
    return params, OptimizerState(new.preconditioner, *rest), stats
