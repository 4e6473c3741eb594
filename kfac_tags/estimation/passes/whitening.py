"""Multiplies arrays shaped like a loss's inputs by its weights, or by the root of its curvature."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.tags.families import Loss


def times_weight(weight: Array, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Arrays shaped like a loss's inputs, times one `weight` for each of its values.

    A value of weight zero gives zero, whatever its padding holds.
    """
    spread = lax.expand_dims(weight, range(weight.ndim, arrays[0].ndim))
    return tuple(jnp.where(spread == 0, 0, spread * a) for a in arrays)


def weighted(loss: Loss, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Arrays shaped like a loss's inputs, times the root of each value's weight."""
    return times_weight(jnp.sqrt(loss.weight), arrays)


def whitened(loss: Loss, changes: tuple[Array, ...]) -> tuple[Array, ...]:
    """Tangents whose squared length is their quadratic form in the loss's curvature."""
    root = jax.linear_transpose(
        lambda z: loss.family.root(loss.inputs, loss.targets, z), loss.inputs
    )
    return weighted(loss, root(changes)[0])


def coloured(loss: Loss, noise: Sequence[Array]) -> tuple[Array, ...]:
    """The transpose of `whitened`: white `noise` gets the loss's curvature as its covariance."""
    return weighted(loss, loss.family.root(loss.inputs, loss.targets, tuple(noise)))
