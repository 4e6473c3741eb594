"""Compiled programs that call a user's function, which may change from one call to the next."""

import collections
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags.tracer.tracing import trace

_MOST_KEPT = 8
_MOST_READ = 2**16  # elements of a constant on a device; a larger one is known by its identity


class Programs:
    """The last few programs of one owner. JAX's own caches would keep them alive after it.

    JAX knows a function by its identity, and misses a change of a variable that it reads. Here it
    is traced at each call, and known by what it then computes.
    """

    def __init__(self) -> None:
        self._kept = collections.OrderedDict[Hashable, tuple[Any, Callable[..., Any]]]()

    def get(
        self,
        key: Hashable,
        make: Callable[[], Callable[..., Any]],
        function: Callable[..., Any] | None = None,
        args: Sequence[Any] = (),
    ) -> Callable[..., Any]:
        """The result of `make`, which is kept while `key` and `function(*args)` stay the same."""
        constants: list[Any] = []
        if function is not None:
            try:
                traced = trace(function, args)
            except Exception:  # The program raises this in its own words, or cuts the arguments.
                return make()
            graph = traced.graph()
            read = (var for node in graph.walk() for var in node.inputs)
            constants = [var.value for var in (*read, *graph.outputs) if var.value is not None]
            if any(isinstance(a, jax.core.Tracer) for a in constants):
                return make()
            text = re.sub(r"0x[0-9a-f]+", "", str(traced.jaxpr))
            key = key, text, *map(_identity, constants)
        # The constants stay with their program, so that no other array gets their identity.
        self._kept[key] = self._kept.pop(key) if key in self._kept else (constants, make())
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return self._kept[key][1]


def _identity(constant: Any) -> Hashable:
    if isinstance(constant, jax.Array):
        if constant.size > _MOST_READ or not constant.is_fully_addressable:
            return id(constant)
        if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                constant = jax.random.key_data(constant)
    return hashlib.sha1(np.asarray(constant).tobytes()).digest()
