"""Inverses under factored Tikhonov damping (Martens and Grosse, 2015, section 6.3)."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags.blocks import factors
from kfac_tags.blocks.statistics import Curvature
from kfac_tags.kernels import inverses


def damped_inverse(
    curvature: Curvature, damping_of: Callable[[str], Array | float], devices: Devices = ONE
) -> Curvature:
    """Inverts `(A + π√λ I) ⊗ (B + √λ/π I)`, where π² is the ratio of the mean eigenvalues.

    Both factors are first brought to the same mean eigenvalue. That is the same matrix, and needs
    no π, which is undefined if a factor is zero.
    """
    diagonals = {
        name: factors.reciprocal(d + damping_of(name)) for name, d in curvature.diagonals.items()
    }
    if not curvature.blocks:
        return Curvature({}, diagonals)
    names = sorted(curvature.blocks)
    every = [curvature.blocks[name][side] for side in (0, 1) for name in names]
    widths = np.concatenate([np.full(len(factor), factor.shape[-1]) for factor in every])
    traces = factors.joined([factors.trace(factor) for factor in every])
    means = (traces / widths.astype(traces.dtype)).reshape(2, -1)
    dampings = [jnp.full(len(a), damping_of(name), a.dtype) for name, a in zip(names, every)]
    common, ridge = jnp.sqrt(means[0]) * jnp.sqrt(means[1]), jnp.sqrt(factors.joined(dampings))
    # The unit in which the damped factor's mean eigenvalue is 1.
    gain = factors.reciprocal(common + ridge)
    scales = (common * gain * factors.reciprocal(means)).ravel()
    ridges = jnp.where(gain > 0, ridge * gain, 1)
    found = inverses.invert(every, scales, jnp.tile(ridges, 2), jnp.tile(gain, 2), devices)
    return Curvature(dict(zip(names, zip(found, found[len(names) :]))), diagonals)
