"""Tells whether two uses read the same parameter elements, and whether any others read them."""

import collections
import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from kfac_tags.graph_matcher.params import strides
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.graph_matcher.params.uses import Use

MOST_NUMBERED = 2**18  # elements of a leaf, up to which numbering them is quicker than tracing


class Span(NamedTuple):
    """The elements that a source reads of one leaf."""

    leaf: int
    size: int
    first: int  # among all parameters


class Positions:
    """Numbers all parameter elements from 1, and counts the uses of each.

    Most leaves have one use, which reads all of them. Those are never numbered, and nor are
    large leaves whose uses all have strides.
    """

    def __init__(self, uses: Sequence[Use], shapes: Sequence[Shape]) -> None:
        self.shapes = shapes
        self.starts = list(itertools.accumulate(map(math.prod, shapes), initial=1))
        self.counts = collections.Counter(leaf for use in uses for leaf in use.source.leaves)
        self.numbered = functools.lru_cache(16)(self._numbered)
        self._find_strides = functools.cache(lambda source: strides.find_strides(source, shapes))
        self.hits: dict[int, np.ndarray] = {}
        self.boxes = self._boxes(uses)
        for use in uses:
            if not self.is_plain(use.source) and self._strides(use.source) is None:
                for leaf, local in self.split(use.source):
                    hits = self.hits.setdefault(leaf, np.zeros(math.prod(shapes[leaf]), np.int32))
                    np.add.at(hits, local, np.int32(1))

    def _boxes(self, uses: Sequence[Use]) -> dict[int, list[Source]]:
        """The sources of the uses of each large leaf, if all of them read boxes."""
        of_leaf = collections.defaultdict(list)
        for use in uses:
            for leaf in use.source.leaves:
                if math.prod(self.shapes[leaf]) > MOST_NUMBERED and not self.is_plain(use.source):
                    of_leaf[leaf].append(use.source)
        return {leaf: sources for leaf, sources in of_leaf.items() if self._as_boxes(sources)}

    def _as_boxes(self, sources: list[Source]) -> list[strides.Box] | None:
        every = [found for source in sources if (found := self._find_strides(source))]
        size = math.prod(self.shapes[sources[0].leaves[0]])
        return strides.as_boxes(every, size) if len(every) == len(sources) else None

    def _strides(self, source: Source) -> strides.Strided | None:
        return (
            self._find_strides(source) if not self.boxes.keys().isdisjoint(source.leaves) else None
        )

    def _numbered(self, leaf: int) -> np.ndarray:
        dtype = np.int32 if self.starts[-1] < 2**31 else np.int64
        return np.arange(*self.starts[leaf : leaf + 2], dtype=dtype).reshape(self.shapes[leaf])

    def split(self, source: Source) -> list[tuple[int, np.ndarray]]:
        flat = self.of(source).ravel()
        inside = [(flat >= self.starts[i]) & (flat < self.starts[i + 1]) for i in source.leaves]
        return [(i, flat[mask] - self.starts[i]) for i, mask in zip(source.leaves, inside)]

    def of(self, source: Source) -> np.ndarray:
        return source.positions(self.numbered)

    def is_plain(self, source: Source) -> bool:
        return source.whole and all(self.counts[leaf] == 1 for leaf in source.leaves)

    def key(self, source: Source, *, transposed: bool = False) -> Hashable:
        """Equal for sources that hold the same elements in the same places."""
        if self.is_plain(source):
            return source, transposed
        if found := self._strides(source):
            group, inputs, outputs = found.axes
            return (
                source.leaves,
                found.offset,
                group,
                *((outputs, inputs) if transposed else (inputs, outputs)),
            )
        positions = self.of(source).swapaxes(1, 2) if transposed else self.of(source)
        return positions.shape, hashlib.sha1(np.ascontiguousarray(positions).data).digest()

    def is_used(self, source: Source, times: int) -> bool:
        """Whether each element of `source` has just so many uses."""
        if self._strides(source) and (
            boxes := self._as_boxes([source, *self.boxes[source.leaves[0]]])
        ):
            return sum(strides.overlap(boxes[0], box) for box in boxes[1:]) == times
        if self._strides(source):
            return False
        return self.is_plain(source) or all(
            (self.hits[leaf][local] == times).all() for leaf, local in self.split(source)
        )

    def spans(self, source: Source) -> list[Span]:
        """What `source` reads of each of its leaves."""
        if source.whole:
            return [Span(i, math.prod(self.shapes[i]), self.starts[i]) for i in source.leaves]
        if found := self._strides(source):
            (leaf,) = source.leaves
            return [Span(leaf, math.prod(source.shape), self.starts[leaf] + found.offset)]
        return [
            Span(i, at.size, self.starts[i] + int(at.min()) if at.size else 0)
            for i, at in self.split(source)
        ]
