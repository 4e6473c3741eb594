"""The devices that share a step: inside `shard_map` and `pmap`, or under `jit` with a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from kfac_tags._base import meshes
from kfac_tags._base.errors import here
from kfac_tags._base.manual_axes import vary, varying

AxisName = Hashable | tuple[Hashable, ...] | None


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return () if axis_name is None else (axis_name,)


def is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def check_shared(what: str, tree: Any, axes: Iterable[Hashable]) -> None:
    if any(varying(jax.typeof(a)).intersection(axes) for a in jax.tree.leaves(tree)):
        raise ValueError(
            f"{what} at {here()} may differ between the devices of `axis_name`. Pass the same "
            "to all: with `in_specs=P()`, or after `lax.pmean`."
        )


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that share a step: those of the named `axes`, or else those of a `mesh`."""

    axes: tuple[Hashable, ...] = ()
    mesh: Any = None

    @classmethod
    def of(cls, axis_name: AxisName, params: Any, batch: Any) -> "Devices":
        axes = axis_names(axis_name)
        if not all(map(is_bound, axes)):
            raise ValueError(
                f"axis_name={axis_name!r} ({here()}) names no axis around this call. Call it "
                "inside `shard_map` or `pmap` with that name. Under `jit`, leave `axis_name` out."
            )
        of_params, of_batch = (
            {axis for a in jax.tree.leaves(tree) for axis in varying(jax.typeof(a))}
            for tree in (params, batch)
        )
        if forgotten := of_batch - of_params - set(axes):
            raise ValueError(
                f"The batch at {here()} is split over the axis {forgotten.pop()!r}, so the devices "
                "must add up their results. Pass that name as `axis_name`."
            )
        check_shared("A parameter", params, axes)
        return cls(axes, None if axes else meshes.mesh_of((params, batch)))

    @property
    def count(self) -> int:
        return math.prod(map(lax.axis_size, self.axes)) if self.mesh is None else self.mesh.size

    @property
    def shards(self) -> int:
        """The devices that each run the loss on a batch of their own."""
        return self.count if self.axes else 1

    @property
    def index(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def local(self, tree: Any) -> Any:
        """`tree` as each device's own copy."""
        axes = varying(jax.typeof(self.index))
        return jax.tree.map(lambda a: vary(a, axes), tree)

    def sum(self, tree: Any) -> Any:
        return lax.psum(self.local(tree), self.axes) if self.axes else tree

    def gather(self, rows: Array) -> Array:
        """The `rows` of all devices of the named axes, in their order."""
        return lax.all_gather(self.local(rows), self.axes, tiled=True)

    def joined(self, rows: Array) -> Array:
        """Like `gather`, but the result is known to be the same on all devices."""
        rows = self.local(rows)
        kind = "invarying" if varying(jax.typeof(rows)) else "varying"
        return lax.all_gather(rows, self.axes, tiled=True, to=kind)

    def replicate(self, tree: Any) -> Any:
        return tree if self.mesh is None else meshes.replicate(self.mesh, tree)

    def spread(self, tree: Any) -> Any:
        """`tree`, of which each device of a mesh holds as small a part as its shapes allow."""
        return tree if self.mesh is None else meshes.spread(self.mesh, tree)

    def by_rows(self, a: Array) -> Array:
        """`a`, with its leading axis divided over as many axes of a mesh as it allows."""
        return a if self.mesh is None else meshes.by_rows(self.mesh, a)

    def divide(self, function: Callable[..., Any], *stacks: Array) -> Any:
        """`function(*stacks)`, where each device takes an equal part of the leading axis."""
        if self.count == 1:
            return function(*stacks)
        if self.mesh is not None:
            return meshes.on_each(self.mesh, function, PartitionSpec(self.mesh.axis_names), stacks)

        parts = (a.reshape(self.count, -1, *a.shape[1:])[self.index] for a in stacks)
        return jax.tree.map(self.joined, function(*parts))

    def deal(self, function: Callable[..., Any], jobs: Sequence[Sequence[Array]]) -> list[Any]:
        """`function(*stacks)` for each of `jobs`, whose stacks are too short to be divided.

        Each matrix goes to the device with the least work so far, so the devices work on different
        shapes at the same time.
        """
        if self.mesh is not None:
            named = functools.partial(Devices(self.mesh.axis_names).deal, function)
            return meshes.on_each(self.mesh, named, PartitionSpec(), (jobs,))
        places = _dealt([stacks[0].shape for stacks in jobs], self.count)
        hands, hand_of = np.unique(places >= 0, axis=0, return_inverse=True)
        mine = jnp.asarray(np.maximum(places, 0))[self.index]
        own = [[lax.dynamic_slice_in_dim(a, at, 1) for a in job] for job, at in zip(jobs, mine)]
        compute = jax.jit(function)
        idle = [jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *job)) for job in own]

        def play(hand: np.ndarray) -> list[Any]:
            return self.local(
                [compute(*job) if held else a for held, job, a in zip(hand, own, idle)]
            )

        def in_place(count: int, at: Array, a: Array) -> Array:
            return jnp.where((jnp.arange(count) == at).reshape(-1, *[1] * (a.ndim - 1)), a, 0)

        branches = [functools.partial(play, hand) for hand in hands]
        found = lax.switch(jnp.asarray(hand_of.ravel())[self.index], branches)
        return self.sum(
            [
                jax.tree.map(functools.partial(in_place, len(job[0]), at), result)
                for job, at, result in zip(jobs, mine, found)
            ]
        )


def _dealt(shapes: Sequence[tuple[int, ...]], count: int) -> np.ndarray:
    """[device, job]: the matrix of each stack that each of `count` devices takes, or -1."""
    places, work = np.full((count, len(shapes)), -1), np.zeros(count)
    costs = [math.prod(shape[1:]) * min(shape[1:]) for shape in shapes]
    for job in np.argsort(costs)[::-1].tolist():
        takers = np.argsort(work, kind="stable")[: shapes[job][0]]
        places[takers, job] = np.arange(len(takers))
        work[takers] += costs[job]
    return places


ONE = Devices()
