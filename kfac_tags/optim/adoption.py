"""Carries an optimizer's state over to other settings, other frozen parameters or a new format."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags._base import paths
from kfac_tags._base.errors import here
from kfac_tags._base.paths import Arrays, Keys, below
from kfac_tags.optim.rules import RULES

State = TypeVar("State")
_FORMAT = ("sums", "format")  # where the state of every rule holds its format
# Where the states of the rules hold arrays by the names of parameters, in the parameters' shapes.
_LIKE_PARAMETERS = (("first_moments",), ("direction",), ("sums", "diagonals"))


def adopt(old: Any, fresh: State) -> State:
    """The state `fresh`, filled with the step count and all else of `old` that fits.

    A parameter that both states train keeps its momentum and its factors. One that only `fresh`
    trains starts anew, at the rate that the run has reached. The arrays are copies, with the types
    and shardings of those in `fresh`.

    Args:
        old: a state of the same rule with other `frozen` parameters or settings, or the plain tree
            that orbax restores without a target. It may be in an earlier format.
        fresh: the result of `init` of an `Optimizer`, or of an optax transformation that holds
            `orthogonal` or `scale_by_kfac`.

    Raises:
        ValueError: if the states share no parameter, if one has changed its shape, if `old` is of
            a layout that this version does not know, or if `fresh` holds more than a state.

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
    if not all(map(_is_state, jax.tree.leaves(fresh, _is_state))):
        raise ValueError(
            f"`fresh` ({here()}) holds arrays beside the optimizer's state. Weights would be left "
            "untrained where they do not fit, so restore them by themselves, and adopt the state."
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
        if _rule(own := below(place, wanted)) == "unknown":
            continue  # A mask hides all parameters from it.
        carried = _carried(below(source, stored), own)
        found |= {place + keys: a for keys, a in carried.items()}

    def filled(path: Any, new: Any) -> Any:
        keys = _keys(path)
        is_setting = "hyperparams" in keys  # as `inject_hyperparams` holds them
        if keys not in found or keys[-2:] == _FORMAT or is_setting:
            return new
        _check_shape(keys, found[keys], new)
        return _like(found[keys], new)

    return jax.tree.map_with_path(filled, fresh)


def _keys(path: Any) -> Keys:
    """The keys of a leaf, whether a state holds its parameters in a tree or by their names."""
    return tuple(part for key in paths.keys_of(path) for part in paths.spelled_out(key))


def _is_state(node: Any) -> bool:
    """Our states and all of optax's are named tuples."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _arrays(state: Any) -> Arrays:
    return {_keys(path): a for path, a in jax.tree.leaves_with_path(state)}


def _check_formats(stored: Arrays) -> None:
    numbers = (a for keys, a in stored.items() if keys[-2:] == _FORMAT)
    known = (int(np.max(np.asarray(a))) for a in numbers if not isinstance(a, jax.core.Tracer))
    if (newest := max(known, default=0)) > max(rule.storage.format for rule in RULES.values()):
        raise ValueError(
            f"`old` ({here()}) was stored by a later version of kfac_tags, in format {newest}. "
            "Install the version that wrote it. Nothing was changed."
        )


def _rule_places(arrays: Arrays) -> list[Keys]:
    places = (keys[:-2] for keys in arrays if keys[-2:] == _FORMAT)
    return [place for place in places if (*place, "steps") in arrays or (*place, "count") in arrays]


def _carried(old: Arrays, fresh: Arrays) -> Arrays:
    """The arrays of one rule's `old` state that go on in a `fresh` one."""
    if _rule(old) != _rule(fresh):
        raise ValueError(
            f"The state at {here()} is one of the {_rule(old)} rule, which the {_rule(fresh)} rule "
            "cannot go on from. Use the fresh state as it is."
        )
    storage = RULES[_rule(fresh)].storage
    old = storage.migrated(old)
    if unknown := {keys[0] for keys in old}.difference(storage.fields):
        raise ValueError(
            f"`old` ({here()}) has the field {unknown.pop()!r}, which this version of kfac_tags "
            "does not know. Install the version that wrote it. Nothing was changed."
        )
    before, now = _parameters(old), _parameters(fresh)
    if now and not before.keys() & now.keys():
        raise ValueError(
            f"The two states at {here()} share no parameter: `old` has none such as "
            f"{'/'.join(min(now))}. Give the layers their earlier names, or use the fresh state."
        )
    for keys in before.keys() & now.keys():
        if before[keys][0] == now[keys][0]:
            _check_shape(keys, before[keys][1], now[keys][1])
    return storage.carried(old, fresh)


def _parameters(state: Arrays) -> dict[Keys, tuple[Keys, Any]]:
    """For each parameter that `state` knows: the field that tells its shape, and that array."""
    found: dict[Keys, tuple[Keys, Any]] = {}
    for field in _LIKE_PARAMETERS:
        found |= {keys: (field, a) for keys, a in below(field, state).items()}
    for keys, a in below(("sums", "blocks"), state).items():
        if keys[-2:] == ("0", "outputs"):  # A block tells only its groups and its outputs.
            found.setdefault(keys[:-2], (("blocks",), np.broadcast_to(0, np.shape(a)[:2])))
    return found


def _check_shape(keys: Keys, old: Any, new: Any) -> None:
    if np.shape(old) != np.shape(new):
        raise ValueError(
            f"The states at {here()} belong to different models: {'/'.join(keys)} had the shape "
            f"{np.shape(old)}, and has {np.shape(new)}. Use the earlier model, or the fresh state."
        )


def _rule(arrays: Arrays) -> str:
    fields = {keys[0] for keys in arrays}
    known = (name for name, rule in RULES.items() if rule.storage.own_field in fields)
    return next(known, "unknown")


def _like(old: Any, new: Any) -> Any:
    """A copy of `old`, so that a step which donates it leaves the user's own array alone."""
    if isinstance(new, jax.core.Tracer) or not getattr(new, "committed", False):
        return jnp.array(old, jnp.result_type(new))
    return jax.device_put(old.astype(new.dtype), new.sharding, may_alias=False)
