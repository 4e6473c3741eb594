"""Brings a stored state of the orthogonal rule to the present format."""

import jax.numpy as jnp
import numpy as np

from kfac_tags._base.numerics import reciprocal
from kfac_tags._base.paths import Arrays, below
from kfac_tags.optim.orthogonal.starts import FRESH

_FORMAT_1_ADAM_DECAY = 0.95


def from_format_1(old: Arrays) -> Arrays:
    """Format 1 held the moments of the gradient as it came, and no slow momentum.

    Its parameters count as fresh and of the usual size, so the run goes on at the rate that it had.
    """
    first, second = (below((name,), old) for name in ("first_moments", "second_moments"))
    if not (steps := int(old["steps",])):
        return old
    # A momentum of noisy gradients has about half their norm.
    norm = 2 * sum((a**2).sum() for a in first.values()) ** 0.5
    scale, unbiased = reciprocal(jnp.asarray(norm)), 1 / (1 - _FORMAT_1_ADAM_DECAY**steps)
    new = old | {("usual_norm",): norm}
    for keys, moment in first.items():
        new["first_moments", *keys] = scale * moment
        slow = scale**2 * unbiased * second[keys] if keys in second else scale * moment
        new["slow_moments", *keys] = slow
        new["starts", *keys, "origin"] = np.int32(FRESH)
    return new
