"""The orthogonal rule's settings, as functions of the length of the run.

The length is None if it is not known. It is an array inside `optax.inject_hyperparams`.
docs/tuning.md gives the reasons for the constants.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags.optim.schedules import Setting

Length = int | Array | None

DAMPING = 0.02
# Most settings have one value up to this many steps, and then follow a power of the length.
_SHORT_RUN, _OPEN_RUN = 200, 1000  # the second stands in for a length that is not known
_WARM_UP = 0.03  # the part of a run in which the rate rises
_OPEN_WARM_UP = 10  # steps, in a run of unknown length
_OVERTIME = 0.1  # the largest part of the peak rate after `total_steps`
# The slow momentum averages over a span of steps, so many of which make up the run.
_SLOW_SPANS, _LEAST_SLOW_SPAN, _MOST_SLOW_SPAN = 35, 20, 500
_SLOW_SHARE, _SLOW_RAMP = 0.6, 10  # its largest share, and the spans until it has that
# The largest step of a pretrained parameter over its own size, as a part of the default rate.
FINE_TUNING_HIDDEN, FINE_TUNING_OTHERS = 0.035, 0.02
FINE_TUNING_NORMALISED = 0.4  # before batch norm, if a fresh head shows that the task is new


class Momenta(NamedTuple):
    """The decays of the running averages in one step, and the share of the slow one."""

    fast: Any
    slow: Any
    slow_share: Any
    adam_first: Any
    adam_second: Any


def _shrinkage(steps: Any, power: float) -> Any:
    """1 in a short run, and less in a longer one. A plain number stays one, also under `jit`."""
    ratio = (_OPEN_RUN if steps is None else steps) / _SHORT_RUN
    return (jnp.maximum(ratio, 1) if isinstance(ratio, Array) else max(ratio, 1)) ** -power


def peak_rate(total_steps: Length) -> Any:
    """The largest learning rate of the run."""
    return 0.05 if total_steps is None else 0.1 * _shrinkage(total_steps, 0.3)


def schedule(total_steps: Length, count: Array) -> Array:
    """The rate in the middle of step `count`, as a part of its peak.

    After `total_steps` it rises from zero as it fell, so a few steps too many undo nothing. It soon
    levels off, and then falls as in a run of unknown length.
    """
    if total_steps is None:
        return jnp.minimum((count + 0.5) / _OPEN_WARM_UP, 1) * _shrinkage(count, 1 / 2)
    used = (count + 0.5) / total_steps
    planned = jnp.minimum(used / _WARM_UP, (1 - used) / (1 - _WARM_UP))
    return jnp.where(used < 1, planned, jnp.minimum(used - 1, _OVERTIME * used**-0.5))


def momenta(total_steps: Length, momentum: Setting | None, count: Array) -> Momenta:
    """A longer run has time to average more batches. The user's `momentum` is the only one.

    The slow momentum's share rises slowly, since the first gradients say little of the later ones.
    """
    adam_second = 1 - jnp.maximum(0.05 * _shrinkage(total_steps, 1), 1e-3)
    if momentum is not None:
        given = momentum(count) if callable(momentum) else momentum
        return Momenta(given, 1.0, 0.0, given, adam_second)
    length = _OPEN_RUN if total_steps is None else total_steps
    span = jnp.clip(length / _SLOW_SPANS, _LEAST_SLOW_SPAN, _MOST_SLOW_SPAN)
    share = _SLOW_SHARE * jnp.minimum(count / (_SLOW_RAMP * span), 1)
    adam_first = 1 - jnp.maximum(0.3 * _shrinkage(total_steps, 1 / 3), 0.1)
    return Momenta(0.7, 1 - 1 / span, share, adam_first, adam_second)


def whitened_share(total_steps: Length) -> Any:
    """The share of a step that the roots multiply again, after it has been orthogonalised.

    They lengthen it where the gradient is small. A long run has learned much of what lies there,
    and finds mostly noise.
    """
    return jnp.clip(_shrinkage(total_steps, 1 / 3) / _shrinkage(None, 1 / 3), 0.5, 1)


def factor_decay(total_steps: Length) -> Any:
    """What is left of the gradient's factors after each step."""
    return 1 - 0.05 * _shrinkage(total_steps, 1 / 2)


def weight_decay(total_steps: Length) -> Any:
    """The decoupled decay of the hidden blocks."""
    return 0.0 if total_steps is None else 0.05 * _shrinkage(total_steps, 1 / 4)
