"""Brings a loss of any arguments to the form `loss(params, batch)`, of two pytrees of arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax

from kfac_tags._base import complex_leaves
from kfac_tags._base.devices import AxisName
from kfac_tags._base.errors import check_loss, describe
from kfac_tags._base.meshes import without_shardings
from kfac_tags.tracer.calls.explicit import ShardedLoss
from kfac_tags.tracer.tracing import trace


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Stands for a leaf that is no array. It is part of the tree's structure."""

    value: Any
    kind: type  # tells 1 from 1.0 and True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Call:
    """Takes the place of a batch, if the loss has anything but one further argument."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def unpack(tree: Any) -> Any:
    """`tree` with the leaves back in it that `Arguments.pack` took out or split."""
    tree = complex_leaves.join(tree)
    leaves, structure = jax.tree.flatten(tree, lambda a: isinstance(a, _Static))
    if not any(isinstance(a, _Static) for a in leaves):
        return tree
    return jax.tree.unflatten(structure, [a.value if isinstance(a, _Static) else a for a in leaves])


class Arguments:
    """Sorts the arguments of the user's loss into arrays and static values.

    Functions, strings and booleans are static. So are the Python numbers of a model that holds
    such leaves, or that is an equinox module and cannot be traced as it is. Any other number is
    traced, so that a step's number compiles nothing anew, unless the loss needs its value, as it
    does that of a shape.

    Args:
        runs_alone: whether the user does not call the function too, so that what it changes in
            its arguments would be lost.

    Attributes:
        loss: takes the two results of `pack`.
    """

    def __init__(
        self, function: Callable[..., Any], axis_name: AxisName, runs_alone: bool = False
    ) -> None:
        check_loss(function)

        def loss(params: Any, batch: Any) -> Any:
            params, batch = unpack(params), unpack(batch)
            call = batch if isinstance(batch, _Call) else _Call((batch,), {})
            before = _variables((params, batch)) if runs_alone else {}
            result = function(params, *call.args, **call.kwargs)
            if before:
                _check_kept(function, before, _variables((params, batch)), result)
            return result

        loss.__wrapped__ = function  # type: ignore[attr-defined]
        self.loss, self._axis_name = loss, axis_name
        self._needed: dict[Hashable, set[int]] = {}
        self._traceable: dict[Hashable, bool] = {}

    def pack(self, params: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The parameters and the batch for `function(params, *args, **kwargs)`."""
        if not args and list(kwargs) == ["batch"]:
            args, kwargs = (kwargs["batch"],), {}
        params = complex_leaves.split(params)
        both = params, (args[0] if len(args) == 1 and not kwargs else _Call(args, kwargs))
        leaves, tree = jax.tree.flatten(both)
        if all(hasattr(leaf, "shape") for leaf in leaves):
            return both
        numbers = {i for i, leaf in enumerate(leaves) if type(leaf) in (int, float)}
        static = {i for i, leaf in enumerate(leaves) if i not in numbers and _is_static(leaf)}
        own = range(len(jax.tree.leaves(params)))

        def packed(chosen: Collection[int]) -> tuple[Any, Any]:
            taken = {i: _Static(leaves[i], type(leaves[i])) for i in (*static, *chosen)}
            return jax.tree.unflatten(tree, [taken.get(*pair) for pair in enumerate(leaves)])

        if any(not isinstance(leaves[i], bool) for i in static.intersection(own)):
            static |= numbers.intersection(own)
        elif any(map(_is_equinox, jax.tree.leaves(params, _is_equinox))):
            if tree not in self._traceable:
                self._traceable[tree] = self._traces((params, packed(numbers)[1]))
            if not self._traceable[tree]:
                static |= numbers.intersection(own)

        if not (free := frozenset(numbers - static)):
            return packed(())
        key = jax.tree.structure(packed(())), free
        if key not in self._needed:
            self._needed[key] = self._find_needed(packed, free)
        return packed(self._needed[key])

    def _find_needed(self, packed: Callable[..., Any], numbers: frozenset[int]) -> set[int]:
        """The fewest of `numbers` that must be static for the loss to trace."""
        if self._traces(packed(())):
            return set()
        needed = set(numbers)
        for i in sorted(numbers):
            if self._traces(packed(needed - {i})):
                needed.remove(i)
        return needed

    def _traces(self, args: tuple[Any, Any]) -> bool:
        try:
            sharded = ShardedLoss(self.loss)
            sharded.expect(*args)
            trace(sharded, without_shardings(args), self._axis_name)
        except Exception:  # A tracer in the place of a number may fail in any way.
            return False
        return True


def _variables(tree: Any) -> dict[Any, Any]:
    """The leaves that flax's nnx may change in place, by their paths."""
    value = (jax.tree_util.GetAttrKey("value"),)
    return {path: a for path, a in jax.tree.leaves_with_path(tree) if path[-1:] == value}


def _check_kept(function: Any, before: dict[Any, Any], after: dict[Any, Any], result: Any) -> None:
    returned = set(map(id, jax.tree.leaves(result)))
    for path, leaf in after.items():
        if leaf is not before.get(path, leaf) and id(leaf) not in returned:
            name = jax.tree_util.keystr(path[1:-1], simple=True, separator="/")
            raise ValueError(
                f"{describe(function)} changes the variable {name} of an argument, and a step "
                "would lose that. Return the model's state with `has_aux=True`, and pass "
                "`stats.aux` to the next step."
            )


def _is_static(leaf: Any) -> bool:
    """What looks like data is not compiled in. It gets an error that names it."""
    is_data = hasattr(leaf, "shape") or isinstance(leaf, Mapping | complex)
    return isinstance(leaf, Hashable) and not is_data


def _is_equinox(node: Any) -> bool:
    return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """A loss of several arguments as `loss(params, batch)`, where a batch is a tuple of them."""

    __wrapped__: Callable[..., Any]
    needed: int  # the arguments after the parameters that have no default

    def __call__(self, params: Any, batch: Any) -> Any:
        is_sequence = isinstance(batch, tuple | list)
        if not is_sequence or len(batch) < self.needed:
            found = f"has length {len(batch)}" if is_sequence else f"is a {type(batch).__name__}"
            raise TypeError(
                f"{describe(self.__wrapped__)} needs {self.needed} arguments after the "
                f"parameters, and a batch {found}. Make each batch a tuple of those arguments."
            )
        return self.__wrapped__(params, *batch)


def of_one_batch(loss: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """`loss` itself if it can be called with one batch, and else an `Unpacking` of it."""
    needed = _needed_arguments(loss)
    return Unpacking(loss, needed) if needed is not None and needed > 1 else loss


def _needed_arguments(function: Any) -> int | None:
    """How many arguments `function` needs after the parameters, if it shows that.

    A signature is not enough. `jit` and `partial` show that of the innermost wrapped function,
    although a decorator in between may have changed the arguments.
    """
    is_partial = isinstance(function, functools.partial)
    own = parameters(function, follow_wrapped=is_partial)
    count: int | None = None
    if own and all(p.kind != p.VAR_POSITIONAL for p in own):
        count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in own[1:])
        if not is_partial and not isinstance(function, jax.stages.Wrapped):
            return count
    inner = function.func if is_partial else getattr(function, "__wrapped__", None)
    counts = count, None if inner is None else _needed_arguments(inner)
    return min((n for n in counts if n is not None), default=None)


def parameters(
    function: Callable[..., Any], follow_wrapped: bool = True
) -> list[inspect.Parameter]:
    """The parameters in the signature of `function`, or none if it has no signature."""
    try:
        return list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())
    except (TypeError, ValueError):  # It is built in, or no function.
        return []


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` accepts the keyword `name`."""
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in parameters(function))


def lacks(function: Callable[..., Any], name: str, given: int) -> bool:
    """Whether `function` still needs the argument `name` after `given` positional ones."""
    return any(
        p.name == name and p.default is p.empty and (i >= given or p.kind == p.KEYWORD_ONLY)
        for i, p in enumerate(parameters(function))
    )
