"""Choosing parameters by their paths."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kfac_tags._base.errors import here

Paths = str | Sequence[str] | Callable[[str], bool] | Any  # or a pytree of booleans


def others(chosen: Collection[int], params: Any) -> Callable[[str], bool]:
    """Names the leaves of `params` whose numbers are not `chosen`."""
    every = enumerate(jax.tree.leaves_with_path(params))
    return {jax.tree_util.keystr(path) for i, (path, _) in every if i not in chosen}.__contains__


def select(argument: str, paths: Paths, params: Any) -> set[int]:
    """The numbers of the leaves of `params` that `paths` names.

    A string names the leaves whose path holds it as a run of whole keys, as in "bias" or
    "encoder/layer_*", or whose `keystr` starts with it. A function is called with the `keystr`. A
    pytree of booleans, as optax takes for a mask, names the leaves at or below each true one.
    """
    flags = jax.tree.leaves(paths)
    if flags and all(isinstance(flag, bool | np.bool_ | jax.Array) for flag in flags):
        return _masked(argument, paths, params)
    keys = [path for path, _ in jax.tree.leaves_with_path(params)]
    full = [jax.tree_util.keystr(path) for path in keys]
    if callable(paths):
        return {i for i, name in enumerate(full) if paths(name)}
    if (isinstance(paths, Mapping) and paths) or not isinstance(paths, Iterable):
        paths = [paths]
    short = [jax.tree_util.keystr(path, simple=True, separator="/") for path in keys]
    chosen = set()
    for pattern in [paths] if isinstance(paths, str) else paths:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{argument} ({here()}) holds {pattern!r}, which is no path. Pass strings, a "
                "function of a path, or a pytree of booleans."
            )
        found = {
            i
            for i, path in enumerate(keys)
            if fnmatch.fnmatchcase(f"/{short[i]}/", f"*/{pattern}/*")
            or any(jax.tree_util.keystr(path[: n + 1]) == pattern for n in range(len(path)))
        }
        if not found:
            raise ValueError(
                f"{argument}={pattern!r} ({here()}) names no parameter. Use keys from paths such "
                f"as {', '.join(map(repr, short[:6]))}."
            )
        chosen |= found
    return chosen


def _masked(argument: str, mask: Any, params: Any) -> set[int]:
    try:
        spread = jax.tree.map(lambda flag, part: [flag] * len(jax.tree.leaves(part)), mask, params)
    except ValueError as error:
        raise ValueError(
            f"The mask `{argument}` ({here()}) does not fit the tree that it chooses from. Build "
            "it with `jax.tree.map` over that tree."
        ) from error
    return {i for i, flag in enumerate(jax.tree.leaves(spread)) if flag}
