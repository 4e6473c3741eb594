"""Reads a user's loader, any number of times, as the list of its batches would be read."""

import itertools
import operator
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags._base.errors import here
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.tracer.tracing import signature

MOST_KEPT_BYTES = 2**30  # of a loader that may turn out to be readable only once
_END = object()


@jax.tree_util.register_static
class Stream:
    """The batches of a loader that have examples, packed for the loss of `analyser`.

    Nothing shows whether a loader starts anew until it has been read. So if `reads_again` is set,
    the first reading keeps its batches, up to a limit, until a second one yields some.

    Args:
        caller: the public function that was given `batches`.
        progress: whether to count the batches on standard error.

    Attributes:
        first: the first batch.
    """

    def __init__(
        self, caller: str, analyser: Analyser, params: Any, batches: Any, progress: bool
    ) -> None:
        is_iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
        if isinstance(batches, Mapping) or hasattr(batches, "shape") or not is_iterable:
            raise TypeError(
                f"`{caller}` ({here()}) got a {type(batches).__name__} as `batches`. Pass an "
                "iterable of batches, such as `[batch]`."
            )
        self.caller, self.reads_again, self._progress = caller, False, progress
        self._analyser, self._params, self._batches = analyser, params, batches
        self._open: Iterator[Any] | None = self._start()  # the rest of the first reading
        self.first = next(self._open, _END)
        if self.first is _END:
            raise ValueError(
                f"`{caller}` ({here()}) got no batches, or only empty ones. If they come from a "
                "generator that was read before, make a new one."
            )
        self._kept: list[Any] | None = [self.first]
        self._sizes: dict[int, int] = {}  # of the arrays that are kept

    @property
    def is_list(self) -> bool:
        return type(self._batches) in (list, tuple)

    @property
    def is_spent(self) -> bool:
        """Whether it is known that the batches cannot be read again."""
        return isinstance(self._batches, Iterator) and self._kept is None

    def _start(self) -> Iterator[Any]:
        seen: dict[int, Any] = {}
        for batch in self._batches:
            signature((batch,))  # names a leaf that is no array
            batch = self._analyser.loss.pack_batch(self._params, batch)
            if not self._analyser.is_empty(self._params, batch):
                yield batch if self.is_list else _detached(batch, seen)

    def __iter__(self) -> Iterator[Any]:
        length = operator.length_hint(self._batches) if self._progress else 0
        total = f"/{length}" if length and not isinstance(self._batches, Iterator) else ""
        start = time.monotonic()
        for count, batch in enumerate(self._reading(), 1):
            yield batch
            if self._progress:
                seconds = time.monotonic() - start
                line = f"\r{self.caller}: batch {count}{total}, {seconds:.0f} s"
                print(line, end="", file=sys.stderr)
        if self._progress:
            print(file=sys.stderr)

    def _reading(self) -> Iterable[Any]:
        if self.is_list:
            return self._start()
        if self._open is not None and self._kept is not None:
            return self._first_reading()
        fresh = iter(()) if isinstance(self._batches, Iterator) else self._start()
        if (first := next(fresh, _END)) is not _END:
            self._kept = None
            return itertools.chain([first], fresh)
        if self._kept is None:
            raise ValueError(
                f"`{self.caller}` ({here()}) reads its batches more than once. These can be read "
                f"only once, and hold more than the {MOST_KEPT_BYTES / 2**30:g} GiB that it would "
                "keep. Pass an iterable that starts anew."
            )
        return self._kept

    def _first_reading(self) -> Iterator[Any]:
        assert self._open is not None and self._kept is not None
        yield from list(self._kept)
        for batch in self._open:
            if self._kept is not None:
                self._sizes |= {id(a): getattr(a, "nbytes", 0) for a in jax.tree.leaves(batch)}
                fits = self.reads_again and sum(self._sizes.values()) <= MOST_KEPT_BYTES
                self._kept = [*self._kept, batch] if fits else None
            yield batch
        self._open = None


def _detached(batch: Any, seen: dict[int, Any]) -> Any:
    """`batch` in memory of its own. A loader may refill its buffers while they are being read.

    On a CPU, a JAX array may be a view of such a buffer too. One that was `seen` in the last batch,
    such as a frozen model, is none.
    """
    last = seen.copy()
    seen.clear()

    def own(a: Any) -> Any:
        if isinstance(a, np.ndarray):
            return a.copy()
        if not isinstance(a, jax.Array) or isinstance(a, jax.core.Tracer):
            return a
        seen[id(a)] = a
        if id(a) in last or jax.default_backend() != "cpu":
            return a
        with jax.core.eval_context():
            return jax.block_until_ready(jnp.copy(a))

    return jax.tree.map(own, batch)
