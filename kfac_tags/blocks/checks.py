"""Refuses a state that was made for another model, or with other options."""

from typing import Any

import jax
import numpy as np

from kfac_tags._base.errors import here
from kfac_tags.blocks.layout import Layout
from kfac_tags.blocks.statistics import empty_state


def shapes_of(tree: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each array of `tree`, by its path."""
    return {jax.tree_util.keystr(path): np.shape(a) for path, a in jax.tree.leaves_with_path(tree)}


def sums_for(layout: Layout) -> Any:
    """The shapes of the running sums of `layout`."""
    return jax.eval_shape(lambda: empty_state(layout))


def check_shapes(state: Any, wanted: Any) -> None:
    """Raises unless `state` has the arrays of the `wanted` one, in their shapes."""
    ours, theirs = shapes_of(state), shapes_of(wanted)
    for name in sorted({*ours, *theirs}):
        if ours.get(name) != theirs.get(name):
            raise ValueError(
                f"The state at {here()} belongs to another model or other options: {name} has the "
                f"shape {ours.get(name)}, not {theirs.get(name)}. Make a new state with `init`. "
                "`adopt(old, new)` carries over what fits."
            )
