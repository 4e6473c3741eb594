"""Centred densities, whose curvature is the covariance of the scores and not their mean square.

With the samples' scores as the rows of `S`, centring turns `SᵀS` into `Sᵀ (I - u uᵀ) S`, where `u`
is the constant unit vector. So each product and each estimate of `SᵀS` subtracts its own version of
the outer product of `Sᵀu`, the mean score, once that is averaged over all parts and batches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags.estimation.forward import Forward, Leaves, coloured
from kfac_tags.tags.families import Loss, Score
from kfac_tags.tracer.graph import Var


class MeanScore(NamedTuple):
    """The backward pass of one density's `u`."""

    samples: int
    gradient: Leaves  # `Sᵀu`
    sites: dict[Var, Array]  # the cotangents of the layers' outputs


def _unit(loss: Loss) -> Array | None:
    """`u`, if `loss` is a centred density."""
    if loss.family != Score(centre=True):
        return None
    return jnp.full_like(loss.inputs[0], max(loss.inputs[0].size, 1) ** -0.5)


def mean_scores(forward: Forward) -> Iterator[MeanScore]:
    """One backward pass for each centred density."""
    for chosen in forward.losses:
        if (unit := _unit(chosen)) is not None:
            cotangents = [
                coloured(loss, [unit]) if loss is chosen else list(map(jnp.zeros_like, loss.inputs))
                for loss in forward.losses
            ]
            yield MeanScore(unit.size, *forward.pull(cotangents))
