"""Finds the parameters that optax hands to a transformation among those that were traced.

They are often only a part. `masked` and `multi_transform` hide some leaves, flax keeps batch
statistics beside `variables["params"]`, and `nnx.Optimizer` shows the state that `wrt` chooses.
Frameworks also put boxes around arrays, and take them off again. So leaves are matched by the keys
of their paths, whatever the types of the containers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_tags._base import complex_leaves, paths
from kfac_tags._base.errors import here


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def has_masked(params: Any) -> bool:
    """Whether `masked` or `multi_transform` has taken some of `params` out."""
    return any(map(_is_masked, jax.tree.leaves(params, _is_masked)))


def locate(part: Any, whole: Any) -> list[int | None]:
    """For each leaf of `part`, its number in `whole`. It is None for a leaf that is no array."""
    given = [(paths.keys_of(path), a) for path, a in jax.tree.leaves_with_path(part)]
    shapes = {keys: a.shape for keys, a in given if hasattr(a, "shape")}
    traced = {paths.keys_of(path): a.shape for path, a in jax.tree.leaves_with_path(whole)}
    numbers = {keys: i for i, keys in enumerate(traced)}
    roots = dict.fromkeys([(), *(keys[:n] for keys in traced for n in range(1, len(keys) + 1))])
    fitting = [r for r in roots if all(traced.get(r + keys) == shapes[keys] for keys in shapes)]
    if not fitting:
        raise _misfit(shapes, traced)
    if fitting[0] and len(fitting) > 1:
        places = " and ".join("/".join(root) for root in fitting[:2])
        raise ValueError(
            f"The parameters at {here()} fit both {places} of those that the transformation was "
            "made for. Make it with a function of just the parameters that it trains."
        )
    return [numbers.get(fitting[0] + keys) for keys, _ in given]


def _misfit(given: dict[paths.Keys, Any], traced: dict[paths.Keys, Any]) -> ValueError:
    keys = next(keys for keys in given if traced.get(keys) != given[keys])
    known = ", ".join("/".join(keys) for keys in list(traced)[:3])
    found = (
        f"has the shape {given[keys]}, and was traced with {traced[keys]}. Pass the same shapes to "
        "both. Inside `shard_map` or `pmap`, each device must hold whole parameters"
        if keys in traced
        else f"is not among those that were traced, which are {known} and so on. Pass the same "
        "parameters to both"
    )
    return ValueError(f"The parameter {'/'.join(keys) or 'array'} at {here()} {found}.")


def is_real(update: Any) -> bool:
    """Whether `update` is a gradient. That of an integer is None, or has the type `float0`."""
    return update is not None and jnp.issubdtype(jax.typeof(update).dtype, jnp.floating)


def updates_like(params: Any, given: Any, numbers: list[int | None], new: dict[int, Any]) -> Any:
    """The tree of the `given` updates, with the `new` ones in it and zeros for frozen leaves."""
    tree: Any
    leaves, tree = jax.tree.flatten(params)

    def result(i: int | None, update: Any, param: Any) -> Any:
        if i is None or update is None:
            return update
        return new[i] if i in new else jnp.zeros_like(update if is_real(update) else param)

    return tree.unflatten(map(result, numbers, tree.flatten_up_to(given), leaves))


def on_real_parts(
    init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]
) -> tuple[Callable[[Any], Any], Callable[..., tuple[Any, Any]]]:
    """The functions of a transformation of real leaves, made to take complex ones too.

    As in all of optax, a complex gradient must be the conjugate of what `jax.grad` gives.
    """

    def of_whole(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        params = complex_leaves.split(params)
        found, state = update(complex_leaves.split_like(updates, params), state, params, **extra)
        return complex_leaves.join(found), state

    return lambda params: init(complex_leaves.split(params)), of_whole
