"""Places a new state as its parameters are placed.

An array with a parameter's shape is sharded like that parameter. A factor is divided over the mesh
axes that its weight is divided over. All else is replicated.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec, Sharding

from kfac_tags._base import meshes, propagation
from kfac_tags.blocks.layout import Layout

State = TypeVar("State")


def made_beside(params: Any, layout: Layout, make: Callable[..., State], *args: Any) -> State:
    """The state `make(*args)`, of which no device ever holds more than its own part."""
    leaves, mesh = jax.tree.leaves(params), meshes.mesh_of(params)
    if any(isinstance(a, jax.core.Tracer) for a in leaves):
        if mesh is None or not mesh.explicit_axes:
            state = jax.jit(make)(*args)
            return state if mesh is None else _by_propagation(state, leaves, layout)
        # Inside the user's `jit`, a sharding must reach the types.
        specs = _shardings(jax.eval_shape(make, *args), leaves, layout)
        with jax.sharding.use_abstract_mesh(mesh):
            return _reading(leaves, jax.sharding.reshard(jax.jit(make)(*args), specs))
    if mesh is None:
        committed = (a.sharding for a in leaves if getattr(a, "committed", False))
        return jax.jit(make, out_shardings=next(committed, None))(*args)
    shardings = _shardings(jax.eval_shape(make, *args), leaves, layout)
    return jax.jit(make, out_shardings=shardings)(*args)


def _reading(leaves: list[Any], state: State) -> State:
    """`state`, which now seems to read a parameter. `jit` takes its devices from what it reads."""
    (count, *rest), tree = jax.tree.flatten(state)
    read = next(filter(meshes.sharding_of, leaves)).sum().astype(count.dtype)
    return jax.tree.unflatten(tree, [jnp.where(propagation.late_true(), count, read), *rest])


def _owner(path: Any) -> tuple[str | None, bool]:
    """The block or parameter that a state's array belongs to, and whether it has the same shape."""
    keys = [getattr(entry, "key", None) for entry in path]
    return next(filter(None, keys), None), keys[-1] is not None


def _shardings(state: Any, leaves: list[Any], layout: Layout) -> Any:
    own = list(map(meshes.sharding_of, leaves))
    whole = next(filter(None, own)).update(spec=PartitionSpec())
    numbers = {name: i for i, name in enumerate(layout.names)} | layout.weights

    def of_array(path: Any, a: Any) -> Sharding:
        name, is_alike = _owner(path)
        sharding = own[numbers[name]] if name else None
        if sharding is None or is_alike:
            return sharding or whole
        return meshes.spread_over(sharding.mesh, jax.tree.leaves(tuple(sharding.spec)), a)

    return jax.tree.map_with_path(of_array, state)


def _by_propagation(state: State, leaves: list[Any], layout: Layout) -> State:
    """`state`, sharded like the parameters by the compiler, since tracing hides their shardings."""
    sources = {block.name: block.source for block in layout.blocks}

    def of_array(path: Any, a: Array) -> Array:
        name, is_alike = _owner(path)
        if name and is_alike:
            return propagation.sharded_like(a, leaves[layout.names.index(name)])
        if name is None or a.ndim < 3:
            return a
        weight = sources[name].gather(leaves, a.dtype)
        padding = [(0, wanted - n, 0) for wanted, n in zip(a.shape, weight.shape)]
        return propagation.sharded_like(a, lax.pad(weight, jnp.zeros((), a.dtype), padding))

    return jax.tree.map_with_path(of_array, state)
