"""Carries an optimizer's state over to other settings, other frozen parameters or a new format."""

import re
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags._base import paths
from kfac_tags._base.errors import here
from kfac_tags._base.paths import Arrays, Keys, below
from kfac_tags.blocks.factors import embedded
from kfac_tags.blocks.statistics import FORMAT
from kfac_tags.optim.rules import RULES

State = TypeVar("State")
_FORMAT = ("sums", "format")  # where the state of every rule holds its format
_KEY = re.compile(r"\['(.*?)'\]|\[(.*?)\]|\.(\w+)|(#\d+)")  # in the name of a leaf or a block


def adopt(old: Any, fresh: State) -> State:
    """The state `fresh`, filled with the step count and all else of `old` that fits.

    Arrays are matched by their paths and shapes, so a parameter that both states train keeps its
    momentum and its factors. One that only `fresh` trains starts anew, at the rate that the run has
    reached. The arrays are copies, with the types and shardings of those in `fresh`.

    Args:
        old: a state of the same rule with other `frozen` parameters or settings, or the plain tree
            that orbax restores without a target. It may be in an earlier format.
        fresh: the result of `init` of an `Optimizer`, or of an optax transformation that holds
            `orthogonal` or `scale_by_kfac`.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda p, x: ((jnp.tanh(x @ p["w"]) @ p["head"] - x) ** 2).mean()
        >>> params, x = {"w": jnp.eye(2), "head": jnp.zeros((2, 2))}, jnp.eye(2)
        >>> tx = kt.orthogonal(loss, params, x, total_steps=100, frozen="w")
        >>> _, state = tx.update(jax.grad(loss)(params, x), tx.init(params), params)
        >>> tx = kt.orthogonal(loss, params, x, total_steps=100)
        >>> state = kt.adopt(state, tx.init(params))
        >>> print(state.steps)
        1
    """
    stored, wanted = _arrays(old), _arrays(fresh)
    _check_formats(stored)
    old_places, places = _rule_places(stored), _rule_places(wanted)
    if not old_places or not places:
        name = "fresh" if old_places else "old"
        raise ValueError(
            f"`{name}` ({here()}) holds no state of this library's optimizers. Call "
            "`adopt(old_state, optimizer.init(...))`, without the parameters beside either."
        )
    # The only rule of a state may have moved into a wrapper, or out of one.
    sources = {places[0]: old_places[0]} if len(places) == len(old_places) == 1 else {}
    sources |= {place: place for place in places if place in old_places}
    if not sources:
        raise ValueError(
            f"The two states at {here()} hold their optimizers in different wrappers, so it is not "
            "clear which goes on from which. Adopt the state of each transformation by itself."
        )
    of_rules = {place + keys for place in old_places for keys in below(place, stored)}
    found = {keys: a for keys, a in stored.items() if keys not in of_rules}
    for place, source in sources.items():
        carried = _carried(below(source, stored), below(place, wanted))
        found |= {place + keys: a for keys, a in carried.items()}

    def filled(path: Any, new: Any) -> Any:
        keys = _keys(path)
        is_setting = "hyperparams" in keys  # as `inject_hyperparams` holds them
        fits = keys in found and np.shape(found[keys]) == np.shape(new)
        return _like(found[keys], new) if fits and not is_setting else new

    return jax.tree.map_with_path(filled, fresh)


def _keys(path: Any) -> Keys:
    """The keys of a leaf, whether a state holds its parameters in a tree or by their names."""

    def spelled_out(key: str) -> list[str]:
        if not key.startswith(("params[", "params.")):
            return [key]
        return ["".join(found) for found in _KEY.findall(key.removesuffix(".value"))]

    return tuple(part for key in paths.keys_of(path) for part in spelled_out(key))


def _arrays(state: Any) -> Arrays:
    return {_keys(path): a for path, a in jax.tree.leaves_with_path(state)}


def _check_formats(stored: Arrays) -> None:
    numbers = (a for keys, a in stored.items() if keys[-2:] == _FORMAT)
    known = (int(np.max(np.asarray(a))) for a in numbers if not isinstance(a, jax.core.Tracer))
    if (newest := max(known, default=FORMAT)) > FORMAT:
        raise ValueError(
            f"`old` ({here()}) was stored by a later version of kfac_tags, in format {newest}. "
            "Install the version that wrote it. Nothing was changed."
        )


def _rule_places(arrays: Arrays) -> list[Keys]:
    return [
        keys[:-2] for keys in arrays if keys[-2:] == _FORMAT and (*keys[:-2], "steps") in arrays
    ]


def _carried(old: Arrays, fresh: Arrays) -> Arrays:
    """The arrays of one rule's `old` state that go on in a `fresh` one."""
    if _rule(old) != _rule(fresh):
        raise ValueError(
            f"The state at {here()} is one of the {_rule(old)} rule, which the {_rule(fresh)} rule "
            "cannot go on from. Use the fresh state as it is."
        )
    factors = (keys for keys in old.keys() & fresh.keys() if "blocks" in keys[1:2])
    old = old | {keys: embedded(old[keys], np.shape(fresh[keys])) for keys in factors}
    return RULES[_rule(old)].carried(old, fresh)


def _rule(arrays: Arrays) -> str:
    fields = {keys[0] for keys in arrays}
    return next(name for name, rule in RULES.items() if rule.own_field in fields)


def _like(old: Any, new: Any) -> Any:
    """A copy of `old`, so that a step which donates it leaves the user's own array alone."""
    if isinstance(new, jax.core.Tracer) or not getattr(new, "committed", False):
        return jnp.array(old, jnp.result_type(new))
    return jax.device_put(old.astype(new.dtype), new.sharding, may_alias=False)
