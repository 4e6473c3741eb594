"""Inverses under factored Tikhonov damping (Martens and Grosse, 2015, section 6.3)."""

import collections
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags.blocks import factors
from kfac_tags.blocks.statistics import Curvature

_STACK_BELOW = 600  # larger factors gain nothing from sharing a call, and stacking copies them


def damped_inverse(curvature: Curvature, damping_of: Callable[[str], Array | float]) -> Curvature:
    """Inverts `(A + π√λ I) ⊗ (B + √λ/π I)`, where π² is the ratio of the mean eigenvalues.

    Both factors are first brought to the same mean eigenvalue. That is the same matrix, and needs
    no π, which is undefined if a factor is zero.
    """
    tasks = collections.defaultdict(list)
    for name, pair in curvature.blocks.items():
        means = [factors.trace(factor) / factor.shape[-1] for factor in pair]
        common = jnp.sqrt(means[0]) * jnp.sqrt(means[1])
        ridge = jnp.broadcast_to(jnp.sqrt(damping_of(name)), common.shape).astype(common.dtype)
        for side, (factor, mean) in enumerate(zip(pair, means)):
            balanced = factors.scaled(factor, common * factors.reciprocal(mean))
            stack = factor.shape[1:] if factor.shape[-1] < _STACK_BELOW else (name, side)
            tasks[stack].append(((name, side), balanced, ridge))

    inverses: dict[tuple[str, int], Array] = {}
    for task in tasks.values():
        keys, stacked, ridges = zip(*task)
        inverse = factors.inverse(jnp.concatenate(stacked), jnp.concatenate(ridges))
        inverses.update(zip(keys, jnp.split(inverse, np.cumsum([len(a) for a in stacked[:-1]]))))
    return Curvature(
        {name: (inverses[name, 0], inverses[name, 1]) for name in curvature.blocks},
        {name: factors.reciprocal(d + damping_of(name)) for name, d in curvature.diagonals.items()},
    )
