"""Where the elements of a source lie in its leaf, as strides, in memory that no weight's size sets.

That covers transposes, reshapes and slices of one leaf. Others are numbered element by element.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.tracer.graph import Node
from kfac_tags.tracer.tracing import trace

Run = tuple[int, int]  # a size and a stride
Axis = tuple[Run, ...]  # outermost first; none has size 1, and no two could be one
Box = list[range]


class Strided(NamedTuple):
    """The element at an index lies at `offset` plus its runs' indices times their strides."""

    offset: int
    axes: tuple[Axis, ...]

    @property
    def runs(self) -> list[Run]:
        return list(itertools.chain(*self.axes))


def _merged(runs: Sequence[Run]) -> Axis:
    merged: list[Run] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged)


def _reshaped(found: Strided, shape: Shape) -> Strided | None:
    runs, axes = list(_merged(found.runs)), []
    for n in shape:
        axis = []
        while n > 1:
            size, stride = runs.pop(0)
            if max(n, size) % min(n, size):
                return None
            if size > n:
                runs.insert(0, (size // n, stride))
                size, stride = n, stride * (size // n)
            axis.append((size, stride))
            n //= size
        axes.append(tuple(axis))
    return Strided(found.offset, tuple(axes))


def _sliced(found: Strided, node: Node) -> Strided | None:
    offset, axes = found.offset, []
    steps = node.params["strides"] or itertools.repeat(1)
    for axis, start, step, n in zip(
        found.axes, node.params["start_indices"], steps, node.outputs[0].shape
    ):
        if n != math.prod(size for size, _ in axis):
            if len(axis) > 1 or step != 1:
                return None
            offset, axis = offset + start * axis[0][1], _merged([(n, axis[0][1])])
        axes.append(axis)
    return Strided(offset, tuple(axes))


def find_strides(source: Source, shapes: Sequence[Shape]) -> Strided | None:
    """The strides of `source`, if it has any."""
    if len(source.leaves) != 1:
        return None
    (leaf,) = source.leaves
    like = jax.ShapeDtypeStruct(shapes[leaf], "float32")
    graph = trace(lambda a: source.gather({leaf: a}, a.dtype), [like]).graph()
    found = _reshaped(Strided(0, (((like.size, 1),),)), like.shape)
    for node in graph.nodes:
        if found is None or len(node.inputs) != 1:
            return None
        if node.name == "transpose":
            found = Strided(found.offset, tuple(found.axes[i] for i in node.params["permutation"]))
        elif node.name == "slice":
            found = _sliced(found, node)
        elif (
            node.name in ("reshape", "squeeze", "broadcast_in_dim")
            and node.outputs[0].size == node.inputs[0].size
        ):
            found = _reshaped(found, node.outputs[0].shape)
        else:
            return None
    return found


def as_boxes(every: Sequence[Strided], size: int) -> list[Box] | None:
    """The elements of each as a box in one reshape of a leaf of that `size`, if there is one."""
    units = sorted({1, *(stride for found in every for _, stride in found.runs)})
    if any(b % a for a, b in itertools.pairwise([*units, size])):
        return None
    extents = [b // a for a, b in itertools.pairwise([*units, size])]
    boxes = []
    for found in every:
        starts = [found.offset // unit % extent for unit, extent in zip(units, extents)]
        box = [range(start, start + 1) for start in starts]
        for n, stride in found.runs:
            level = units.index(stride)
            while starts[level] + n > extents[level]:
                if starts[level] or n % extents[level]:
                    return None
                box[level], n, level = range(extents[level]), n // extents[level], level + 1
            box[level] = range(starts[level], starts[level] + n)
        boxes.append(box)
    return boxes


def overlap(first: Box, second: Box) -> bool:
    """Whether two boxes share an element."""
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second))
