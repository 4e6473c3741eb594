"""What the orthogonal rule notes of each parameter at its first step, and the unit that follows.

The note is taken at the first step and not in `init`, since people often load weights in between.
The rule works on each parameter divided by its unit. So it makes no difference whether a layer's
gain stands in its weights or beside them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.devices import ONE, Devices
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import total
from kfac_tags.optim.orthogonal.pretraining import Moments, find_pretrained
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.schedules import when

UNSEEN, FRESH, PRETRAINED = range(3)


class Start(NamedTuple):
    """A parameter before its first step."""

    rms: Array
    origin: Array  # UNSEEN, FRESH or PRETRAINED


Starts = dict[int, Start]  # by the number of the leaf


def unseen(roles: Roles) -> Starts:
    """The notes before any step."""
    blank = Start(jnp.zeros((), roles.layout.dtype), jnp.array(UNSEEN, jnp.int32))
    return dict.fromkeys(sorted(roles.layout.trained), blank)


def measure(roles: Roles, params: Leaves, devices: Devices = ONE) -> Starts:
    """The notes on `params` as they are now."""
    wide = {i: a.astype(roles.layout.dtype) for i, a in params.items()}
    moments = {i: Moments(a.mean(), (a * a).mean()) for i, a in wide.items()}
    found = find_pretrained(roles, wide, moments, devices)
    origins = {i: jnp.where(a, PRETRAINED, FRESH).astype(jnp.int32) for i, a in found.items()}
    return {i: Start(jnp.sqrt(moments[i].square), origins[i]) for i in params}


def on_host(roles: Roles, leaves: Sequence[Any]) -> Starts | None:
    """The notes on all `leaves` of the parameters, or None if their values cannot be read."""
    params = {i: leaves[i] for i in roles.layout.trained}
    if not params or not all(map(_can_be_read, params.values())):
        return None
    return jax.tree.map(meshes.on_host, meshes.compiled(functools.partial(measure, roles))(params))


def _can_be_read(leaf: Any) -> bool:
    """A leaf may be only a shape, or a step may have donated it."""
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not (isinstance(leaf, jax.Array) and leaf.is_deleted())


def usual(roles: Roles) -> Starts:
    """The notes on fresh parameters of the sizes that are usual in their roles."""
    sizes = {i: jnp.asarray(role.usual_rms) for i, role in roles.of_leaves.items()}
    return {i: Start(size, jnp.array(FRESH)) for i, size in sizes.items()}


def pretrained(starts: Starts) -> frozenset[int]:
    """The leaves that were found to be trained already. The notes must not be traced."""
    return frozenset(i for i, start in starts.items() if start.origin == PRETRAINED)


def completed(roles: Roles, starts: Starts, params: Leaves, devices: Devices) -> Starts:
    """`starts`, with notes on the parameters that are new to the run."""

    def with_new() -> Starts:
        def chosen(old: Start, new: Start) -> Start:
            return jax.tree.map(lambda a, b: jnp.where(old.origin == UNSEEN, a, b), new, old)

        return {i: chosen(starts[i], new) for i, new in measure(roles, params, devices).items()}

    return when(total(a.origin == UNSEEN for a in starts.values()) > 0, with_new, lambda: starts)


def relative_size(roles: Roles, starts: Starts, leaf: int) -> Array:
    """The leaf's first root mean square, over the one that is usual in its role."""
    return starts[leaf].rms / roles.of_leaves[leaf].usual_rms


def unit(roles: Roles, starts: Starts, leaf: int) -> Array:
    """The factor by which the leaf's steps exceed those that are usual in its role.

    Large weights take steps in proportion. Small ones take the usual step, so that they can grow,
    unless a gain makes up for their size. A gain below 1 counts only beside weights that are large
    enough to be meant for it: attention divides ordinary queries by the root of their width.
    """
    role = roles.of_leaves[leaf]
    weight_gain = roles.of_leaves[role.weight].gain
    is_meant = role.gain >= 1 or relative_size(roles, starts, role.weight) > weight_gain**-0.5
    return jnp.maximum(relative_size(roles, starts, leaf), jnp.where(is_meant, 1 / role.gain, 1))
