"""Reading batches one at a time, and adding up what they give."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.errors import here
from kfac_tags.estimation.splitting import Weight
from kfac_tags.tracer.tracing import signature


class Weighted(NamedTuple):
    """The results of some batches. Those of more batches add up, field by field."""

    weight: Array  # what the means are still to be divided by; 0 if they are not
    means: Any  # times each batch's weight
    sums: Any

    @classmethod
    def of(cls, weight: Weight, means: Any, sums: Any, dtype: Any) -> "Weighted":
        """The results of one batch."""
        own, total = (jnp.asarray(a, dtype) for a in weight)
        return cls(
            total, jax.tree.map(lambda a: jnp.where(own > 0, own * a.astype(dtype), 0), means), sums
        )

    @property
    def divisor(self) -> Array:
        return jnp.where(self.weight > 0, self.weight, 1)

    @jax.jit
    def mean(self) -> Any:
        """The means of all the batches as one."""
        return jax.tree.map(lambda a: a / self.divisor, self.means)


def add_up(of_batch: Callable[[int, Any], Weighted], batches: Iterable[Any]) -> Weighted:
    """The sum of the results of the numbered `batches`, of which it holds one at a time."""
    total = None
    for number, batch in enumerate(batches):
        # The next batch was loaded while the device worked. Waiting now keeps its queue short.
        jax.block_until_ready(total)
        total = of_batch(number, batch) if total is None else _add(total, of_batch(number, batch))
    assert total is not None
    return total


@functools.partial(jax.jit, donate_argnums=0)
def _add(a: Weighted, b: Weighted) -> Weighted:
    return jax.tree.map(jnp.add, a, b)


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
        signature((batch,))  # names a leaf that is no array
        # A loader may refill its buffers while the device still reads them.
        yield jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, batch)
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
