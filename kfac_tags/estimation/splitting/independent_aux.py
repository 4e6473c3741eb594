"""Puts the `aux` of independent micro-batches together."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import here


def merge(like: Any, parts: list[Any], shares: Array) -> Any:
    """The `aux` of the whole batch, with the shapes `like`, from stacks of the parts' `aux`.

    Values of each example are joined. Of the others, floats are averaged, and the rest are the
    last micro-batch's.
    """

    def leaf(path: Any, whole: Any, *stacks: Array) -> Array:
        if stacks[0].shape[1:] != whole.shape:
            joined = [a.reshape(-1, *a.shape[2:]) for a in stacks]
            if any(a.shape[1:] != whole.shape[1:] for a in joined):
                raise ValueError(
                    f"aux{jax.tree_util.keystr(path)} ({here()}) cannot be put together from "
                    "micro-batches. Make the examples its leading axis."
                )
            return jnp.concatenate(joined)
        if not jnp.issubdtype(whole.dtype, jnp.floating):
            return stacks[-1][-1]
        weights = shares.reshape(-1, *[1] * whole.ndim)
        weighted = jnp.where(weights == 0, 0, weights * jnp.concatenate(stacks))
        return weighted.sum(0).astype(whole.dtype)

    return jax.tree.map_with_path(leaf, like, *parts)
