"""A barrier to fusion that exists on a CPU only.

There XLA repeats cheap operations in every kernel that reads their result, and compiles each
distinct kernel. On an accelerator that fusion saves memory traffic, and a barrier would cost it.
"""

from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from kfac_tags._base import versions

_stored = core.Primitive("stored")


def stored(array: Any) -> Array:
    """`array`, which a CPU computes once for all that read it, as it does its derivatives."""
    return _stored.bind(array)


_stored.def_impl(lambda array: array)
_stored.def_abstract_eval(lambda aval: aval)
ad.deflinear2(_stored, lambda cotangent, _: [stored(cotangent)])
batching.primitive_batchers[_stored] = lambda args, axes: (stored(*args), axes[0])
mlir.register_lowering(_stored, lambda _, array: [array])
mlir.register_lowering(
    _stored, mlir.lower_fun(versions.fusion_barrier, multiple_results=False), "cpu"
)
