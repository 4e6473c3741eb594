"""One batched call for all the blocks that have the same shape."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.devices import ONE, Devices
from kfac_tags.kernels.mapping import padded
from kfac_tags.kernels.reductions import joined

Operands = tuple[Array, ...]  # those of one block; each has the block's groups as its leading axis
_MOST_ELEMENTS = 2**26  # of a stack in one call on one device, which bounds the scratch memory


def map_stacked(
    function: Callable[..., Any], blocks: Sequence[Operands], devices: Devices = ONE
) -> list[Any]:
    """`function(*operands)` for each of `blocks`, where `function` treats each group by itself.

    Each group is computed by just one of `devices`. Zeros fill a stack that they cannot share.
    """
    alike = list(_stacks(blocks, devices))
    stacks = [[joined(a) for a in zip(*(blocks[i] for i in members))] for members in alike]
    short = [
        n
        for n, (stack, *_) in enumerate(stacks)
        if 2 * len(stack) <= devices.count and stack.size <= _MOST_ELEMENTS
    ]
    dealt = dict(zip(short, devices.deal(function, [stacks[n] for n in short]))) if short else {}
    results = {}
    for n, members in enumerate(alike):
        found = dealt[n] if n in dealt else _divided(function, stacks[n], devices)
        lengths = [len(blocks[i][0]) for i in members]
        for i, start, length in zip(members, itertools.accumulate(lengths, initial=0), lengths):
            results[i] = _members(found, start, length)
    return [results[i] for i in range(len(blocks))]


def _divided(function: Callable[..., Any], stacks: Sequence[Array], devices: Devices) -> Any:
    stacks = [padded(a, len(a) + -len(a) % devices.count) for a in stacks]
    return devices.divide(functools.partial(_in_chunks, function), *stacks)


def _in_chunks(function: Callable[..., Any], *stacks: Array) -> Any:
    """`function(*stacks)`, on so many groups at a time that the intermediate arrays stay small."""
    groups = len(stacks[0])
    most = max(groups * _MOST_ELEMENTS // max(a.size for a in stacks), 1)
    if groups <= most:
        return function(*stacks)
    size = max(n for n in range(1, most + 1) if groups % n == 0)
    chunks = [a.reshape(-1, size, *a.shape[1:]) for a in stacks]
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), lax.map(lambda a: function(*a), chunks))


def _members(stacks: Any, start: int, length: int) -> Any:
    return jax.tree.map(
        lambda a: a if len(a) == length else member(a, start, (length, *a.shape[1:])), stacks
    )


@functools.partial(jax.jit, static_argnums=2)
def member(stack: Array, start: int, shape: tuple[int, ...]) -> Array:
    """The part of `stack` that has `shape`, from its group `start` on.

    With the offset hidden from a CPU's compiler, one kernel serves all parts of a shape.
    """
    offset = lax.platform_dependent(start, cpu=lax.optimization_barrier, default=lambda a: a)
    corner = [offset, *[jnp.zeros_like(offset)] * (stack.ndim - 1)]
    return lax.dynamic_slice(stack, corner, shape, allow_negative_indices=False)


def _stacks(blocks: Sequence[Operands], devices: Devices) -> Iterator[list[int]]:
    alike = collections.defaultdict(list)
    for i, operands in enumerate(blocks):
        alike[tuple(a.shape[1:] for a in operands)].append(i)
    for members in alike.values():
        step = devices.count * _MOST_ELEMENTS // max(blocks[i][0].size for i in members)
        # Joining arrays that a mesh has divided by groups already would gather them first.
        is_shared = devices.mesh is not None and devices.count > 1
        if is_shared and not any(len(blocks[i][0]) % devices.count for i in members):
            step = 1
        else:
            step = max(step - step % devices.count, devices.count // len(blocks[members[0]][0]), 1)
        yield from (members[i : i + step] for i in range(0, len(members), step))
