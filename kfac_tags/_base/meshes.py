"""Shardings under `jit`, where the compiler spreads arrays over a mesh."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from kfac_tags._base import propagation

_LEAST_SHARDED = 1024  # elements; a smaller array is not worth an exchange


def _has_sharding(a: Any) -> bool:
    return isinstance(a, Array | jax.ShapeDtypeStruct)


def mesh_of(tree: Any) -> Any:
    """The mesh that the compiler spreads some leaf of `tree` over, or None."""
    meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree) if _has_sharding(a))
    return next((mesh for mesh in meshes if not mesh.empty and not mesh.manual_axes), None)


def shape_of(a: Any) -> jax.ShapeDtypeStruct:
    """The type of an array or an abstract value, without its sharding."""
    return jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type)


def without_shardings(tree: Any) -> Any:
    """`tree`, with only the shape of each leaf whose type names its sharding."""

    def plain(a: Any) -> Any:
        named = _has_sharding(a) and jax.typeof(a).sharding.mesh.explicit_axes
        return shape_of(a) if named else a

    return jax.tree.map(plain, tree)


def sharding_of(a: Any) -> NamedSharding | None:
    """The sharding of `a`, if it is known. Inside `jit`, only explicit axes show."""
    if isinstance(a, jax.core.Tracer):
        return jax.typeof(a).sharding if jax.typeof(a).sharding.mesh.explicit_axes else None
    sharding = getattr(a, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def automatic(function: Callable[..., tuple[Any, ...]], kept: int) -> Callable[..., Any]:
    """`function` with the compiler choosing the shardings, also on explicit mesh axes.

    It returns a tuple. The first `kept` results are sharded like the first arguments. One more is
    replicated over explicit axes.
    """

    def keeping(*args: Any) -> tuple[Any, ...]:
        *results, last = function(*propagation.forwards(args[:kept]), *args[kept:])
        return *map(propagation.sharded_like, results, args), last

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        mesh = mesh_of(args)
        if mesh is None:
            return function(*args)
        inner = keeping if mesh.auto_axes and mesh.size > 1 else function
        if not mesh.explicit_axes:
            return inner(*args)
        specs = jax.tree.map(lambda a: jax.typeof(a).sharding.spec, args[:kept])
        with jax.sharding.use_abstract_mesh(mesh):
            out = (*specs, PartitionSpec())
            return jax.sharding.auto_axes(inner, axes=mesh.explicit_axes, out_sharding=out)(*args)

    return wrapped


def compiled(function: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Any]:
    """`jax.jit(function, static_argnums=static)`, with the compiler choosing the shardings."""

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        def of_arrays(arrays: dict[int, Any]) -> tuple[Any]:
            return (function(*(arrays.get(i, a) for i, a in enumerate(args))),)

        return automatic(of_arrays, 0)({i: a for i, a in enumerate(args) if i not in static})[0]

    return jax.jit(wrapped, static_argnums=static)


def on_each(mesh: Any, function: Callable[..., Any], spec: PartitionSpec, args: Any) -> Any:
    """`function(*args)` on each device's part. The arrays around it keep their own shardings."""
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    return propagation.backwards(mapped(*propagation.forwards(args)))


def spread_over(mesh: Any, axes: Collection[Hashable], a: Any) -> NamedSharding:
    """Gives each of the mesh's `axes` to the first axis of `a` that it divides, if `a` is large."""
    left, names = list(a.shape), [list[Hashable]() for _ in a.shape]
    for name, size in mesh.shape.items() if a.size >= _LEAST_SHARDED else ():
        axis = next((i for i, n in enumerate(left) if n % size == 0), None)
        if name in axes and axis is not None:
            left[axis] //= size
            names[axis].append(name)
    return NamedSharding(mesh, PartitionSpec(*map(tuple, names) if any(names) else ()))


def spread(mesh: Any, tree: Any) -> Any:
    """`tree`, of which each device holds as small a part as its shapes allow."""
    specs = jax.tree.map(functools.partial(spread_over, mesh, mesh.axis_names), tree)
    return lax.with_sharding_constraint(tree, specs)


def replicate(mesh: Any, tree: Any) -> Any:
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def by_rows(mesh: Any, a: Array) -> Array:
    """`a`, with its leading axis divided over as many axes of `mesh` as it allows."""
    left, names = len(a), []
    for name, size in mesh.shape.items():
        if left % size == 0:
            left //= size
            names.append(name)
    return lax.with_sharding_constraint(a, NamedSharding(mesh, PartitionSpec(tuple(names))))


def by_groups(rows: Array) -> Array:
    """`rows` [row, group, n], with whole groups on each device of a mesh if that sends less.

    Otherwise each device sums its own rows into a copy of the factors of all groups.
    """
    mesh, (count, groups, n) = mesh_of(rows), rows.shape
    if mesh is None or mesh.explicit_axes or groups % mesh.size or count > n * mesh.size:
        return rows
    spec = PartitionSpec(None, mesh.axis_names)
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, spec))


_replicated = compiled(lambda tree: replicate(mesh_of(tree), tree))


def gathered(tree: Any) -> Any:
    """`tree`, whole on each device of its mesh, so that every process can read it."""
    return tree if mesh_of(tree) is None else _replicated(tree)


def spans_hosts(tree: Any) -> bool:
    """Whether some array of `tree` lies partly on the devices of another process."""
    return not all(getattr(a, "is_fully_addressable", True) for a in jax.tree.leaves(tree))


def on_host(array: Any) -> np.ndarray:
    """`array` in NumPy. If it spans hosts, all of them must call this."""
    return np.asarray(gathered(array) if spans_hosts(array) else array)
