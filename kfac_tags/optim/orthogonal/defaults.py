"""The orthogonal rule's settings, as functions of the length of the run.

The length is None if it is not known. It is an array inside `optax.inject_hyperparams`.
docs/tuning.md gives the reasons for the constants.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

Length = int | Array | None

DAMPING = 0.01
# The peak rate and the weight decay in a short run. Both fall in longer ones.
_PEAK, _WEIGHT_DECAY, _SHORT_RUN = 0.1, 0.08, 200
_SHORT_MOMENTUM, _MOST_MOMENTUM, _OPEN_MOMENTUM = 0.7, 0.95, 0.85
_WARM_UP, _COOL_DOWN = 0.05, 0.6  # the parts of a run in which the rate rises and falls


def _shrinkage(steps: Any) -> Array:
    return jnp.maximum(steps / _SHORT_RUN, 1) ** -0.5


def peak_rate(total_steps: Length) -> Any:
    """The largest learning rate of the run."""
    return _PEAK / 2 if total_steps is None else _PEAK * _shrinkage(total_steps)


def schedule(total_steps: Length, count: Array) -> Array:
    """The rate in the middle of step `count`, as a part of its peak."""
    if total_steps is None:
        return jnp.minimum((count + 0.5) / (_WARM_UP * _SHORT_RUN), 1) * _shrinkage(count)
    used = (count + 0.5) / total_steps
    return jnp.clip(jnp.minimum(used / _WARM_UP, (1 - used) / _COOL_DOWN), 0, 1)


def momentum(total_steps: Length, count: Array) -> Any:
    """A longer run has time to average more batches."""
    if total_steps is None:
        return _OPEN_MOMENTUM
    return jnp.minimum(1 - (1 - _SHORT_MOMENTUM) * _shrinkage(total_steps), _MOST_MOMENTUM)


def weight_decay(total_steps: Length) -> Any:
    """The decoupled decay of the hidden blocks."""
    return 0.0 if total_steps is None else _WEIGHT_DECAY * _shrinkage(total_steps)
