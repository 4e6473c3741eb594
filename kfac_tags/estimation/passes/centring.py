"""Centred densities, whose curvature is the covariance of the scores and not their mean square.

With the samples' weighted scores as the rows of `S`, centring turns `SᵀS` into
`Sᵀ (I - u uᵀ / uᵀu) S`, where `u` holds the roots of the weights. So each product and each estimate
of `SᵀS` subtracts its own version of the outer product of `Sᵀu`, the mean score, over the mass
`uᵀu`, once both are averaged over all parts and batches.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.by_example import Cotangents
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.passes.whitening import coloured
from kfac_tags.tags.families import Loss, Score


class MeanScore(NamedTuple):
    """The backward pass of one density's `u`."""

    weights: Array  # of its samples
    gradient: Leaves  # `Sᵀu`
    sites: Sites

    @property
    def mass(self) -> Array:
        return self.weights.sum()


def _is_centred(loss: Loss) -> bool:
    return isinstance(loss.family, Score) and loss.family.centre


def roots(forward: Forward) -> Iterator[Cotangents]:
    """`u` of each centred density, with zeros for the other losses."""
    for chosen in filter(_is_centred, forward.losses):
        yield [
            (jnp.sqrt(loss.weight),) if loss is chosen else tuple(map(jnp.zeros_like, loss.inputs))
            for loss in forward.losses
        ]


def mean_scores(forward: Forward) -> Iterator[MeanScore]:
    """One backward pass for each centred density."""
    for loss, root in zip(filter(_is_centred, forward.losses), roots(forward)):
        yield MeanScore(loss.weight, *forward.pull(list(map(coloured, forward.losses, root))))


def per_root_mass(score: Any, mass: Array) -> Any:
    """The pytree whose outer product is the share of an averaged mean `score`."""
    return jax.tree.map(lambda a: a * jnp.sqrt(reciprocal(mass)), score)
