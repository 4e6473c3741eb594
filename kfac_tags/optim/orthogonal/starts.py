"""What the orthogonal rule notes of each parameter at its first step, and the unit that follows.

The note is taken at the first step and not in `init`, since people often load weights in between.
The rule works on each parameter divided by its unit. So it makes no difference whether a layer's
gain stands in its weights or beside them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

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
