"""Reading batches one at a time."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from kfac_tags._base.errors import here


def check_batches(caller: str, batches: Any, *, again: bool = False) -> None:
    """Raises unless `batches` is an iterable of batches, which can be read `again` if need be."""
    if isinstance(batches, Mapping) or hasattr(batches, "shape") or not _is_iterable(batches):
        raise TypeError(
            f"`{caller}` ({here()}) got a {type(batches).__name__} as `batches`. Pass an iterable "
            "of batches, such as `[batch]`."
        )
    if again and isinstance(batches, Iterator):
        raise TypeError(
            f"`{caller}` ({here()}) reads its batches more than once, and a generator or an "
            "iterator can be read only once. Pass a list, or an iterable that starts anew."
        )


def peek(caller: str, batches: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """The first batch, and all of them."""
    first = next(read(caller, batches))
    return first, itertools.chain([first], batches) if isinstance(batches, Iterator) else batches


def _is_iterable(batches: Any) -> bool:
    return hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")


def read(caller: str, batches: Iterable[Any], progress: bool = False) -> Iterator[Any]:
    """The batches, of which there must be one. `progress` counts them on standard error."""
    total = f"/{len(batches)}" if isinstance(batches, Sized) else ""
    count, start = 0, time.monotonic()
    for count, batch in enumerate(batches, 1):
        yield batch
        if progress:
            seconds = time.monotonic() - start
            print(f"\r{caller}: batch {count}{total}, {seconds:.0f} s", end="", file=sys.stderr)
    if not count:
        raise ValueError(
            f"`{caller}` ({here()}) got no batches. If they come from a generator that was read "
            "before, make a new one."
        )
    if progress:
        print(file=sys.stderr)
