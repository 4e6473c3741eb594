"""Tells weights that are trained already from freshly drawn ones, by their values alone.

An initialiser draws a matrix's elements independently, or makes it orthogonal, and it fills a
vector with a constant. Training correlates the elements of a matrix, and spreads those of a vector.
The model as a whole is judged first, so that one odd matrix does not slow a fresh model down.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags._base.numerics import per_group, ratio, reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.graph_matcher.params.sources import Source
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.reductions import joined, total
from kfac_tags.kernels.stacks import map_stacked
from kfac_tags.optim.orthogonal.roles import Roles

_MOST_GROUPS, _MOST_WIDTH = 8, 512  # of the corner of a matrix that is tested
# In standard deviations: how far chance takes a matrix's score, and where it proves training.
_CHANCE, _PROOF = 4.0, 10.0
_LEAST_SHARE = 0.25  # of the matrices' elements that must be proven trained
# A vector's standard deviation over its root mean square. Below the first it is constant. Trained
# scales lie between the others, and those drawn around 1 or around 0 lie outside.
_CONSTANT, _TRAINED_SCALE = 0.01, (0.04, 0.85)
_LEAST_LENGTH, _LEAST_SHIFTS = 32, 4  # for vectors to count as evidence


class Moments(NamedTuple):
    """The mean and the mean square of a leaf's elements."""

    mean: Array
    square: Array

    @property
    def spread(self) -> Array:
        """The standard deviation over the root mean square."""
        return jnp.sqrt(jnp.maximum(1 - ratio(self.mean**2, self.square, 1), 0))


def find_pretrained(
    roles: Roles, params: Leaves, moments: dict[int, Moments], devices: Devices
) -> dict[int, Array]:
    """Whether each of the trained `params` is trained already. A bias goes with its weight."""
    of_leaves = roles.of_leaves
    in_matrices = {i for matrix in roles.matrices for i in matrix.leaves}
    varies = {i: moments[i].spread > _CONSTANT for i in params}
    vectors = [i for i, role in of_leaves.items() if role.name in ("scale", "shift")]
    biases = [i for i, role in of_leaves.items() if role.name == "hidden" and role.weight != i]
    # Training leaves no model with all its vectors constant, whatever its matrices look like.
    untouched = bool(vectors or biases) & (total(varies[i] for i in vectors + biases) == 0)

    corners = [_corner(matrix, params, roles.layout.dtype) for matrix in roles.matrices]
    looks_trained: dict[int, Any] = {i: varies[i] & (i not in in_matrices) for i in params}
    proven, elements = [], 0
    scores = _correlation_scores(corners, devices)
    for matrix, corner, score in zip(roles.matrices, corners, scores):
        name = of_leaves[matrix.leaves[0]].name
        is_possible = ~untouched | (name != "hidden")
        is_drawn = (abs(score) < _CHANCE) | (abs(score - _if_orthogonal(matrix, corner)) < _CHANCE)
        if min(corner.shape[1:]) == 1:  # There is nothing to test, and a head is the likely novice.
            is_drawn = jnp.array(name == "head")
        for i in matrix.leaves:
            looks_trained[i] |= is_possible & varies[i] & ~is_drawn
        proven.append(jnp.where(is_possible & (score > _PROOF), float(math.prod(matrix.shape)), 0))
        elements += math.prod(matrix.shape)

    by_matrices = total(proven) > _LEAST_SHARE * elements
    is_pretrained = by_matrices | _vectors_prove_training(roles, moments)
    return {i: is_pretrained & looks_trained[role.weight] for i, role in of_leaves.items()}


def _vectors_prove_training(roles: Roles, moments: dict[int, Moments]) -> Array:
    """Whether most scales look trained. Where nothing but shifts is trained, they decide."""

    def spreads(name: str) -> list[Array]:
        named = (i for i, role in roles.of_leaves.items() if role.name == name)
        long = (i for i in named if math.prod(roles.layout.shapes[i]) >= _LEAST_LENGTH)
        return [moments[i].spread for i in long]

    if scales := spreads("scale"):
        low, high = _TRAINED_SCALE
        return 2 * total((low < a) & (a < high) for a in scales) > len(scales)
    if len(shifts := spreads("shift")) >= _LEAST_SHIFTS and not roles.layout.blocks:
        return 2 * total(a > _CONSTANT for a in shifts) > len(shifts)
    return jnp.array(False)


def _corner(matrix: Source, params: Leaves, dtype: Any) -> Array:
    """A part [group, m, n] of `matrix`, with m ≥ n. Depthwise kernels make one matrix together."""
    stack = matrix.gather(params, dtype)
    if min(stack.shape[1:]) == 1:
        stack = stack.reshape(1, len(stack), -1)
    corner = stack[:_MOST_GROUPS, :_MOST_WIDTH, :_MOST_WIDTH]
    return corner if corner.shape[1] >= corner.shape[2] else corner.mT


def _if_orthogonal(matrix: Source, corner: Array) -> float:
    """The expected score of the `corner` of a random orthogonal `matrix`."""
    groups, m, n = corner.shape
    return -math.sqrt(groups * m * (m - 1) * n * (n - 1)) / (2 * max(matrix.shape[1:]) + 2)


def _correlation_scores(corners: list[Array], devices: Devices = ONE) -> list[Array]:
    """For each stack, a number that has mean 0 and variance 1 if its elements are independent.

    It is the sum of `W[i, j] W[i, l] W[k, j] W[k, l]` over all rectangles, over its standard
    deviation. That holds for elements of any sizes, so masks and blocks of several scales pass.
    """
    if not corners:
        return []
    m, n = (max(a.shape[axis] for a in corners) for axis in (1, 2))
    # Zeros change no score, so one stack and one product serve all shapes.
    stack = joined(
        [jnp.pad(a, [(0, 0), (0, m - a.shape[1]), (0, n - a.shape[2])]) for a in corners]
    )
    ((sums, variances),) = map_stacked(_sums_and_variances, [(stack,)], devices)
    owners = jnp.array([i for i, a in enumerate(corners) for _ in range(len(a))])
    sums, variances = (
        jnp.zeros(len(corners), a.dtype).at[owners].add(a) for a in (sums, variances)
    )
    return list(ratio(sums, 2 * jnp.sqrt(variances)))


def _sums_and_variances(stack: Array) -> tuple[Array, Array]:
    """The sum over the rectangles of each centred matrix, and a quarter of its variance."""
    stack = per_group(stack, reciprocal(abs(stack).max((1, 2))))
    means = ratio(stack.sum((1, 2)), (stack != 0).sum((1, 2)).astype(stack.dtype))
    stack = jnp.where(stack == 0, 0, stack - means[:, None, None])
    stack = jnp.where(abs(stack) < 1e-4, 0, stack)  # Rounding is all that is left of a constant.
    sums, variances = _over_rectangles(jnp.concatenate([stack, stack**2])).reshape(2, -1)
    return sums, variances


def _over_rectangles(stack: Array) -> Array:
    """The sum of `W[i, j] W[i, l] W[k, j] W[k, l]` over `i ≠ k` and `j ≠ l`, for each matrix."""
    squares = stack**2
    sums = matmul(stack.mT, stack) ** 2 - matmul(squares.mT, squares)
    return jnp.where(jnp.eye(stack.shape[2], dtype=bool), 0, sums).sum((1, 2))
