"""Collects the uses of the parameters into weight matrices that do not overlap."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kfac_tags.graph_matcher.params.follow import Refusal
from kfac_tags.graph_matcher.params.positions import Positions
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.graph_matcher.params.uses import Use

Slopes = tuple[Any, Any]  # for the inputs [group, in] and the outputs [group, out]; None is 1


@dataclasses.dataclass(eq=False)
class Matrix:
    """A weight matrix with all its uses. It gets one Kronecker block of the curvature."""

    orientations: list[list[Use]]  # the uses as they are, then any that take the weight transposed
    source: Source  # [group, in, out]; a bias is one more input
    has_bias: bool = False
    slopes: dict[Use, Slopes] = dataclasses.field(default_factory=dict)
    start: int = 0  # its first element among all parameters, where a leaf has several blocks
    covers: dict[int, int] = dataclasses.field(default_factory=dict)  # elements, by leaf

    @property
    def uses(self) -> list[Use]:
        return [use for orientation in self.orientations for use in orientation]

    def input_width(self, use: Use) -> int:
        """The number of inputs of the matrix as `use` sees it, which may be transposed."""
        return self.source.shape[1 if use in self.orientations[0] else 2]


def collect_matrices(
    uses: Sequence[Use], refused: dict[int, Refusal], shapes: Sequence[Shape]
) -> tuple[list[Matrix], list[Use]]:
    """The weight matrices and the elementwise uses. Adds to `refused` the leaves left out."""
    positions = Positions(uses, shapes)
    matrices: dict[Hashable, Matrix] = {}
    # Lookups come first, so that a tied embedding lies the same way in whatever order it is used.
    for use in sorted((u for u in uses if not u.diagonal), key=lambda u: not u.one_hot):
        key = positions.key(use.source)
        if key in matrices:
            matrices[key].orientations[0].append(use)
        elif tied := matrices.get(positions.key(use.source, transposed=True)):
            tied.orientations[1:] = [[*itertools.chain(*tied.orientations[1:]), use]]
        else:
            matrices[key] = Matrix([[use]], use.source)
    for matrix in matrices.values():
        slopes = {use: _separate(use.source.slope()) for use in matrix.uses}
        matrix.slopes = {use: pair for use, pair in slopes.items() if pair is not None}
        if not positions.is_used(matrix.source, len(slopes)):
            _refuse(matrix.uses[0], "its elements have several uses that do not line up", refused)
        elif len(matrix.slopes) < len(slopes):
            _refuse(matrix.uses[0], "it is masked or scaled element by element", refused)
    _spread_refusals(uses, refused)

    kept = [
        matrix for matrix in matrices.values() if refused.keys().isdisjoint(matrix.source.leaves)
    ]
    joined: set[Use | None] = set()
    for matrix in kept:
        parts = [matrix.source]
        if _join_bias(matrix, positions, refused):
            joined.update(use.bias for use in matrix.uses)
            parts += [use.bias_source for use in matrix.uses if use.bias_source][:1]
        spans = [span for part in parts for span in positions.spans(part)]
        matrix.covers = dict(
            sum((collections.Counter({s.leaf: s.size}) for s in spans), collections.Counter())
        )
        if not matrix.source.whole:
            matrix.start = min(span.first for span in spans if span.size)
    single = [use for use in uses if use.diagonal and use not in joined]
    return kept, [use for use in single if refused.keys().isdisjoint(use.source.leaves)]


def closure(leaves: set[int], matrices: Sequence[Matrix]) -> set[int]:
    """`leaves`, with all that share one of `matrices` with them."""
    groups = [set(matrix.source.leaves) for matrix in matrices]
    while joined := [group for group in groups if group & leaves and group - leaves]:
        leaves = leaves.union(*joined)
    return leaves


def _refuse(use: Use, reason: str, refused: dict[int, Refusal]) -> None:
    for leaf in use.source.leaves:
        refused.setdefault(leaf, Refusal(use.node, reason))


def _spread_refusals(uses: Sequence[Use], refused: dict[int, Refusal]) -> None:
    joint = [use for use in uses if len(use.source.leaves) > 1]
    while mixed := [u for u in joint if len({i in refused for i in u.source.leaves}) > 1]:
        for use in mixed:
            _refuse(use, "it is concatenated with a parameter that has no block", refused)


def _join_bias(matrix: Matrix, positions: Positions, refused: dict[int, Refusal]) -> bool:
    """Makes the bias part of the block, if every use has the same one and nothing else uses it."""
    biases = [use.bias_source for use in matrix.uses if use.bias_source]
    if len(matrix.orientations) > 1 or len(biases) < len(matrix.uses) or matrix.uses[0].one_hot:
        return False
    if (
        not refused.keys().isdisjoint(biases[0].leaves)
        or len({positions.key(bias) for bias in biases}) > 1
        or not positions.is_used(biases[0], len(biases))
    ):
        return False
    slopes = {}
    for use, bias in zip(matrix.uses, biases):
        if (pair := _joint_slopes(use.source, bias)) is None:
            return False
        slopes[use] = pair
    matrix.source, matrix.slopes = Source.join([matrix.source, biases[0]], 1), slopes
    matrix.has_bias = True
    return True


def _joint_slopes(weight: Source, bias: Source) -> Slopes | None:
    if weight.gain is not None and bias.gain is not None and weight.gain != bias.gain:
        return np.append(np.full(weight.shape[1], weight.gain), bias.gain), None
    return _separate(Source.join([weight, bias], 1).slope())


def _separate(slope: float | np.ndarray) -> Slopes | None:
    """`slope` [group, in, out] as an outer product over inputs and outputs, if it is one."""
    if not isinstance(slope, np.ndarray):
        return (None if slope == 1 else slope), None
    group = np.arange(len(slope))
    row, column = np.unravel_index(np.abs(slope).reshape(len(slope), -1).argmax(1), slope.shape[1:])
    pivot = slope[group, row, column][:, None]
    inputs, outputs = slope[group, :, column], slope[group, row] / np.where(pivot == 0, 1, pivot)
    exact = np.allclose(inputs[:, :, None] * outputs[:, None], slope, rtol=1e-6, atol=0)
    return (inputs, outputs) if exact else None
