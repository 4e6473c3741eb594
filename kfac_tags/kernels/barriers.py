"""A barrier to fusion that exists on a CPU only.

There XLA repeats cheap operations in every kernel that reads their result, and compiles each
distinct kernel. On an accelerator that fusion saves memory traffic, and a barrier would cost it.
"""

from typing import Any

from jax import Array
from jax.interpreters import mlir

from kfac_tags._base import versions
from kfac_tags._base.identities import identity

_stored = identity("stored")
mlir.register_lowering(
    _stored, mlir.lower_fun(versions.fusion_barrier, multiple_results=False), "cpu"
)


def stored(array: Any) -> Array:
    """`array`, which a CPU computes once for all that read it, as it does its derivatives."""
    return _stored.bind(array)
