"""Cutting a batch into micro-batches, and putting their `aux` together again."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import paths
from kfac_tags._base.errors import here


class Split:
    """A batch as `whole` micro-batches of `size` examples, and `rest` more examples.

    The largest array's leading axis counts the examples. Each leaf with that leading axis is cut,
    unless `unsplit` names it.
    """

    def __init__(self, batch: Any, size: int | None, unsplit: paths.Paths) -> None:
        self.batch, self.size, self.whole, self.rest = batch, 0, 1, 0
        self._cut: set[int] = set()
        if size is None:
            return
        spared = paths.select("unsplit", unsplit, batch)
        shapes = {i: np.shape(a) for i, a in enumerate(jax.tree.leaves(batch)) if i not in spared}
        if not any(shapes.values()):
            raise ValueError(
                f"The batch at {here()} has no array to cut into micro-batches. Pass the data as "
                "`batch`, or leave out `micro_batch_size`."
            )
        examples = max(filter(None, shapes.values()), key=math.prod)[0]
        if examples > size:
            self._cut = {i for i, shape in shapes.items() if shape[:1] == (examples,)}
            self.size, (self.whole, self.rest) = int(size), divmod(examples, int(size))

    @property
    def count(self) -> int:
        return self.whole + bool(self.rest)

    def part(self, index: Array | int, size: int) -> Any:
        """A micro-batch. It gets its own version of each PRNG key that is not cut."""

        def cut(i: int, a: Any) -> Any:
            if i in self._cut:
                return lax.dynamic_slice_in_dim(a, index * self.size, size)
            is_key = jnp.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key) and not a.shape
            return jax.random.fold_in(a, index) if is_key else a

        leaves, tree = jax.tree.flatten(self.batch)
        return jax.tree.unflatten(tree, [cut(i, a) for i, a in enumerate(leaves)])

    def example(self) -> Any:
        """The shapes that the loss is called with."""
        if not self._cut:
            return self.batch
        leaves, tree = jax.tree.flatten(self.batch)
        for i in self._cut:
            aval = jax.typeof(leaves[i])
            leaves[i] = jax.ShapeDtypeStruct((self.size, *aval.shape[1:]), aval.dtype)
        return jax.tree.unflatten(tree, leaves)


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
        terms = jnp.where(weights == 0, 0, weights * jnp.concatenate(stacks))
        return terms.sum(0).astype(whole.dtype)

    return jax.tree.map_with_path(leaf, like, *parts)
