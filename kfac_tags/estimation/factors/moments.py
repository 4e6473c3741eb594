"""What a part of a batch says of the curvature, in a form that can be averaged over the parts.

Centring is not linear, so it waits until all parts are in.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks.centring import centred
from kfac_tags.blocks.statistics import FORMAT, EstimatorState, Sums
from kfac_tags.estimation.passes.centring import per_root_mass

ByBlock = dict[str, tuple[Array, ...]]  # one array for each orientation of each block


class Scores(NamedTuple):
    """The mean score of one centred density."""

    outputs: ByBlock  # [group, out]
    diagonals: dict[str, list[Array]]  # one for each use
    mass: Array  # the sum of the samples' weights


class Means(NamedTuple):
    """What is averaged over the parts, as their losses are."""

    outputs: ByBlock  # the output factors
    diagonals: dict[str, Array]
    scores: list[Scores]


class RowSums(NamedTuple):
    """What is added up over the parts."""

    weight: Array  # the loss values of non-zero weight
    inputs: ByBlock  # the outer products of the input rows
    rows: ByBlock  # their number
    totals: ByBlock  # the input rows themselves, if a density is centred


class Measurement(NamedTuple):
    """The moments of one part, or of a whole batch."""

    means: Means
    sums: RowSums

    def state(self) -> EstimatorState:
        """The sums of a state that has seen only this."""
        (outputs, diagonals, scores), (weight, inputs, rows, totals) = self
        scores = [per_root_mass(score, score.mass) for score in scores]

        def orientation(name: str, i: int) -> Sums:
            sums = Sums(inputs[name][i], outputs[name][i], rows[name][i])
            for score in scores:
                mean = per_group(totals[name][i], jnp.sqrt(reciprocal(sums.rows)))
                sums = centred(sums, mean, score.outputs[name][i])
            return sums._replace(outputs=weight * sums.outputs)

        def diagonal(name: str) -> Array:
            shares = [a**2 for score in scores for a in score.diagonals.get(name, ())]
            return weight * (diagonals[name] - sum(shares) if shares else diagonals[name])

        return EstimatorState(
            jnp.asarray(FORMAT, jnp.int32),
            weight,
            {
                name: tuple(orientation(name, i) for i in range(len(each)))
                for name, each in rows.items()
            },
            {name: diagonal(name) for name in diagonals},
        )
