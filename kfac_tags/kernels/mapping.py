"""Maps a function that runs the user's model, whose kernels need have no rule for `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def map_model(function: Callable[[Any], Any], stacks: Any, at_once: int | None = None) -> Any:
    """`function` along the leading axis of `stacks`: `at_once` or all together, if it allows."""
    if len(jax.tree.leaves(stacks)[0]) == 1:
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], stacks)))
    if at_once != 1:
        try:
            if at_once is None:
                return jax.vmap(function)(stacks)
            return lax.map(function, stacks, batch_size=at_once)
        except Exception:  # A fault that is not about `vmap` is raised by the next attempt.
            pass
    return lax.map(function, stacks)
