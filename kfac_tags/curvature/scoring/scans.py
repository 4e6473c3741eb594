"""One reading of the training batches, and what is kept of their scores."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.errors import here, warn
from kfac_tags.curvature.scoring.journal import Journal
from kfac_tags.estimation.splitting.streams import Stream


class Top(NamedTuple):
    """For each query, the highest scores first, and the places of their examples in the stream."""

    scores: np.ndarray
    indices: np.ndarray


class Scan(NamedTuple):
    """The batches that a method of `Influence` was given."""

    stream: Stream
    journal: Journal | None

    def read(self, of_batch: Callable[[Any], Array], group: int = 0) -> Iterator[np.ndarray]:
        """The scores [query, example, ...] of each batch. Warns if some are not finite."""
        faults, seen = [], 0
        for scores in self._scores(of_batch, group):
            is_fine = np.isfinite(scores).all((0, *range(2, scores.ndim)))
            faults += (seen + np.flatnonzero(~is_fine)).tolist()
            seen += len(is_fine)
            yield scores
        if faults:
            warn(
                RuntimeWarning(
                    f"`{self.stream.caller}` ({here()}) gives NaN for {len(faults):,} of the "
                    f"{seen:,} examples, first for {faults[:5]}: their loss or a query's is not "
                    "finite. Check their labels, or call `find_non_finite`."
                )
            )

    def _scores(self, of_batch: Callable[[Any], Array], group: int) -> Iterator[np.ndarray]:
        if self.journal is None:
            # The host takes a batch's scores only once the device has the next batch to work on.
            started = itertools.chain(map(of_batch, self.stream), [None])
            yield from (meshes.on_host(scores) for scores, _ in itertools.pairwise(started))
            return
        for number, batch in enumerate(self.stream):
            yield self.journal.scores(group, number, batch, functools.partial(of_batch, batch))
        self.journal.flush()


def joined(of_batches: Iterable[np.ndarray]) -> np.ndarray:
    """All scores. A batch of shorter sequences gets zeros at the positions that it lacks."""
    every = list(of_batches)
    longest: Any = np.max([a.shape[2:] for a in every], 0)
    ends = ([(0, 0), (0, 0), *((0, n) for n in longest - a.shape[2:])] for a in every)
    return np.hstack(list(map(np.pad, every, ends)))


def highest(of_batches: Iterable[np.ndarray], k: int, lowest: bool) -> Top:
    """The `k` highest scores of each query, or the `lowest`, in constant memory."""
    best, seen = None, 0
    for scores in of_batches:
        new = Top(scores, np.broadcast_to(seen + np.arange(scores.shape[1]), scores.shape))
        seen += scores.shape[1]
        both = new if best is None else Top(*map(np.hstack, zip(best, new)))
        order = np.argsort(both.scores if lowest else -both.scores, kind="stable")[:, :k]
        best = Top(*(np.take_along_axis(a, order, 1) for a in both))
    assert best is not None
    return best
