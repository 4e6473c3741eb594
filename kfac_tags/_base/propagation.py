"""Steers how the compiler passes shardings from one array to the next.

On automatic mesh axes, a traced array does not show its sharding, so no constraint can name it.
The compiler infers shardings along every operation, in both directions. These functions close one
direction, with the propagation barrier of its partitioner, Shardy.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from kfac_tags._base.identities import identity


def _one_way(name: str, direction: int) -> Callable[[Any], Any]:
    primitive = identity(name)

    def lower(_: Any, array: Any) -> list[Any]:
        allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
        return [sdy.PropagationBarrierOp(array, allowed).result]

    def barrier(tree: Any) -> Any:
        if not jax.config.jax_use_shardy_partitioner:
            return tree
        return jax.tree.map(lambda a: primitive.bind(a) if jnp.ndim(a) else a, tree)

    mlir.register_lowering(primitive, lower)
    return barrier


# A tree whose shardings reach the arrays computed from it, and are not changed by theirs.
forwards = _one_way("shard_forwards", 1)
# A tree that takes its shardings from the arrays computed from it, and gives them none.
backwards = _one_way("shard_backwards", 2)


def late_true() -> Array:
    """A `True` that XLA folds only after it has passed on the shardings of what it chooses from."""
    return lax.iota(jnp.int32, 2)[1] == 1


def sharded_like(tree: Any, templates: Any) -> Any:
    """`tree`, with each array sharded like its template, whatever sharding that has."""
    true = late_true()

    def leaf(a: Array, template: Array) -> Array:
        if not a.ndim:
            return a
        return forwards(lax.select(true, backwards(a), forwards(template).astype(a.dtype)))

    return jax.tree.map(leaf, tree, templates)
