"""The orthogonal rule's settings, as functions of the length of the run.

The length is None if it is not known. It is an array inside `optax.inject_hyperparams`.
docs/tuning.md gives the reasons for the constants.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

Length = int | Array | None

DAMPING, FACTOR_DECAY, ADAM_DECAY = 0.02, 0.97, 0.985
MOMENTUM = 0.7
# The peak rate and the weight decay in a short run. Both fall in longer ones.
_PEAK, _WEIGHT_DECAY, _SHORT_RUN = 0.1, 0.06, 200
_WARM_UP = 0.03  # the part of a run in which the rate rises
_OPEN_WARM_UP = 10  # steps, in a run of unknown length
_OVERTIME = 0.1  # the largest part of the peak rate after `total_steps`
_SLOW_SHARE, _SLOW_RAMP = 0.5, 0.3  # its largest share, and the part of the run until it has that
_SLOW_SPANS, _LEAST_SLOW_SPAN = 35, 20  # the spans of the slow momentum in a run, and their steps
# The largest step of a pretrained parameter over its own size, as a part of the default rate.
FINE_TUNING_HIDDEN, FINE_TUNING_OTHERS = 0.05, 0.02


def _shrinkage(steps: Any, power: float) -> Array:
    return jnp.maximum(steps / _SHORT_RUN, 1) ** -power


def peak_rate(total_steps: Length) -> Any:
    """The largest learning rate of the run."""
    return _PEAK / 2 if total_steps is None else _PEAK * _shrinkage(total_steps, 1 / 3)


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


def slow_momentum(total_steps: Length, count: Array) -> tuple[Any, Any]:
    """The decay of the slow momentum, and its share in step `count`.

    Its share rises slowly, since the first gradients soon say nothing of the later ones. A run of
    unknown length is taken to be half over.
    """
    length = 2.0 * count + _SHORT_RUN if total_steps is None else total_steps
    span = jnp.maximum(length / _SLOW_SPANS, _LEAST_SLOW_SPAN)
    ramp = jnp.maximum(_SLOW_RAMP * length, 3 * span)
    return 1 - 1 / span, _SLOW_SHARE * jnp.minimum(count / ramp, 1)


def weight_decay(total_steps: Length) -> Any:
    """The decoupled decay of the hidden blocks."""
    return 0.0 if total_steps is None else _WEIGHT_DECAY * _shrinkage(total_steps, 1 / 4)
