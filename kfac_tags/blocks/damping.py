"""Inverses under factored Tikhonov damping (Martens and Grosse, 2015, section 6.3)."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.factors import Factor
from kfac_tags.blocks.statistics import Curvature
from kfac_tags.kernels.inverses import Ridges, places_of
from kfac_tags.kernels.reductions import joined


def damped_inverse(
    curvature: Curvature,
    dampings: Mapping[str, Array | float],
    devices: Devices = ONE,
    exact_scalars: bool = False,
) -> Curvature:
    """Inverts `(A + π√λ I) ⊗ (B + √λ/π I)`, where π² is the ratio of the mean eigenvalues.

    Both factors are first brought to the same mean eigenvalue. That is the same matrix, and needs
    no π, which is undefined if a factor is zero.

    Args:
        dampings: λ, by the name of each block and diagonal.
        exact_scalars: whether a block one of whose factors is a number `b` gets `(b A + λ I)⁻¹`.
    """
    diagonals = {name: reciprocal(d + dampings[name]) for name, d in curvature.diagonals.items()}
    if not curvature.blocks:
        return Curvature({}, diagonals)
    names = sorted(curvature.blocks)
    every = [curvature.blocks[name][side] for side in (0, 1) for name in names]
    widths = np.concatenate([np.full(len(a), a.shape[1]) for a in every])
    traces = joined([Factor.of(a).trace() for a in every])
    means = (traces / widths.astype(traces.dtype)).reshape(2, -1)
    common = jnp.sqrt(means[0]) * jnp.sqrt(means[1])
    ridge = jnp.sqrt(joined([jnp.full(len(a), dampings[n], a.dtype) for n, a in zip(names, every)]))
    is_exact = widths.reshape(2, -1).min(0) == 1
    if exact_scalars:
        common, ridge = (jnp.where(is_exact, a**2, a) for a in (common, ridge))
    # The unit in which the damped factor's mean eigenvalue is 1.
    gain = reciprocal(common + ridge)
    scales = (common * gain * reciprocal(means)).ravel()
    ridges = jnp.where(gain > 0, ridge * gain, 1)
    if exact_scalars:
        gain = jnp.where(is_exact, jnp.sqrt(gain), gain)
    found = _invert(every, Ridges(scales, jnp.tile(ridges, 2), jnp.tile(gain, 2)), devices)
    return Curvature(dict(zip(names, zip(found, found[len(names) :]))), diagonals)


def _invert(arrays: Sequence[Array], damping: Ridges, devices: Devices) -> list[Array]:
    """The damped inverses of stored factors. Those of one form are inverted together."""
    forms, places = [type(Factor.of(a)) for a in arrays], places_of(arrays)
    found: dict[int, Array] = {}
    for form in dict.fromkeys(forms):
        members = [i for i, other in enumerate(forms) if other is form]
        own = damping.take(np.r_[tuple(places[i] for i in members)])
        found.update(zip(members, form.invert([arrays[i] for i in members], own, devices)))
    return [found[i] for i in range(len(arrays))]
