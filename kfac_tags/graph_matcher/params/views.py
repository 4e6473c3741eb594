"""Follows a parameter through the operations that only rearrange, scale or offset it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import COPIES, LAYOUT, RESHAPES, SUMS


@dataclasses.dataclass(frozen=True)
class View:
    """A variable of `shape` that is a broadcast of `core`.

    `core` has one leading axis for each scan around the variable, then one for each of the
    variable's axes. Those along which the parameter is repeated have size 1.
    """

    core: Source
    shape: Shape

    @property
    def depth(self) -> int:
        return len(self.core.shape) - len(self.shape)

    @property
    def stack(self) -> Shape:
        return self.core.shape[: self.depth]

    @property
    def inner(self) -> Shape:
        return self.core.shape[self.depth :]

    @property
    def repeats(self) -> bool:
        return self.inner != self.shape

    def _with(self, inner: Sequence[int], shape: Shape) -> "View":
        return View(self.core.reshape(self.stack + tuple(inner)), shape)

    def times(self, factor: float | np.ndarray) -> "View":
        return View(self.core.times(factor), self.shape)

    def broadcast(self, shape: Shape) -> "View":
        """As an elementwise operation broadcasts: a scalar, or axes of size 1."""
        return self._with(self.inner or (1,) * len(shape), shape)

    def transpose(self, order: Sequence[int]) -> "View":
        axes = (*range(self.depth), *(self.depth + int(i) for i in order))
        if axes == tuple(sorted(axes)):
            return self
        core = self.core.then(lambda a: a.transpose(axes), tuple(self.core.shape[i] for i in axes))
        return View(core, tuple(self.shape[i] for i in order))

    def reshape(self, shape: Shape) -> "View | None":
        """The view after a reshape, or None if a new axis mixes repeats with distinct elements."""
        axes = [(n, kept == n) for n, kept in zip(self.shape, self.inner) if n != 1]
        runs = [
            (math.prod(n for n, _ in run), real)
            for real, run in itertools.groupby(axes, lambda axis: axis[1])
        ]
        inner, left, real = [], 1, True
        for n in shape:
            if left == 1 and n != 1:
                left, real = runs.pop(0)
            if left % n:
                return None
            left //= n
            inner.append(n if real else 1)
        return self._with(inner, shape)

    def index(self, slices: dict[int, slice], shape: Shape) -> "View | None":
        """A slice of some axes, reshaped to `shape`."""
        key = [slice(None)] * len(self.core.shape)
        sliced = list(self.shape)
        for axis, part in slices.items():
            sliced[axis] = len(range(self.shape[axis])[part])
            if self.inner[axis] == self.shape[axis]:
                key[self.depth + axis] = part
        return View(self.core.then(lambda a: a[tuple(key)]), tuple(sliced)).reshape(shape)

    def into_scan(self, *, scanned: bool) -> "View":
        """The view that the body of a scan has of this operand."""
        if scanned:
            return View(self.core, self.shape[1:])
        return View(self.core.reshape((*self.stack, 1, *self.inner)), self.shape)


Views = dict[Var, list[View]]  # a variable is the sum of its views and of an offset


def _rearranged(node: Node, view: View, output: int, facts: Facts) -> View | None:
    """One output of a node that rearranges its first operand."""
    params, shape = node.params, node.outputs[output].shape
    if node.name in RESHAPES:
        if node.name == "reshape" and params["dimensions"]:
            view = view.transpose(params["dimensions"])
        return view.reshape(shape)
    if node.name == "transpose":
        return view.transpose(params["permutation"])
    if node.name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        view = view.transpose(np.argsort(axes).tolist())
        sizes = dict(zip(sorted(axes), view.inner))
        return view._with([sizes.get(i, 1) for i in range(len(shape))], shape)
    if node.name == "neg":
        return view.times(-1.0)
    if node.name == "rev":
        return view.index(dict.fromkeys(params["dimensions"], slice(None, None, -1)), shape)
    if node.name == "slice":
        strides = params["strides"] or [None] * len(shape)
        parts = map(slice, params["start_indices"], params["limit_indices"], strides)
        return view.index(dict(enumerate(parts)), shape)
    if node.name == "dynamic_slice":
        return _dynamic_slice(node, view, facts)
    sizes = params.get("sizes", [1] * len(node.outputs))  # split and unstack
    start = int(sum(sizes[:output]))
    return view.index({params["axis"]: slice(start, start + int(sizes[output]))}, shape)


def _dynamic_slice(node: Node, view: View, facts: Facts) -> View | None:
    """A slice at fixed indices, or at the counter of the scan around it."""
    shape, slices = node.outputs[0].shape, {}
    walked: list[tuple[int, np.ndarray]] = []
    for axis, (index, size) in enumerate(zip(node.inputs[1:], shape)):
        last = view.shape[axis] - size
        if last and facts.is_fixed(index):
            start = int(np.clip(facts.value(index), 0, last))
            slices[axis] = slice(start, start + size)
        elif last:
            starts = facts.sequence(index) if size == 1 and not view.repeats else None
            if starts is None or view.stack[-1] != 1 or walked:
                return None
            walked.append((view.depth + axis, np.clip(starts, 0, last)))
    for axis, starts in walked:
        if len(set(starts.tolist())) < len(starts):
            return None
        whole = np.array_equal(starts, np.arange(view.core.shape[axis]))
        key = (slice(None),) * axis + (slice(None) if whole else starts,)
        stack = view.depth - 1
        core = view.core.then(lambda a, k=key, i=axis, j=stack: a[k].swapaxes(i, j))  # type: ignore[misc]
        core = dataclasses.replace(core, whole=view.core.whole and whole)
        view = View(core, core.shape[view.depth :])
    return view.index(slices, shape)


def _rearrange(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    results: Any = [
        [_rearranged(node, view, i, facts) for view in views[node.inputs[0]]] if var.size else []
        for i, var in enumerate(node.outputs)
    ]
    return None if any(view is None for result in results for view in result) else results


def _copy(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    if any(np.dtype(var.dtype).kind == "c" for var in node.outputs if var in facts.trained):
        return None
    return [views.get(var, []) for var in node.inputs]


def _sum(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    if not all(var in views or facts.is_static(var) for var in node.inputs):
        return None
    left, right = (views.get(var, []) for var in node.inputs)
    if node.name == "sub":
        right = [view.times(-1.0) for view in right]
    # JAX computes the real part of `a + 1j * b` as `a + 0 * b`.
    summands = [view for view in left + right if view.core.gain != 0] or left + right
    return [[view.broadcast(node.outputs[0].shape) for view in summands]]


def _product(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    var, other = node.inputs if node.inputs[0] in views else reversed(node.inputs)
    if not facts.is_fixed(other) or (node.name == "div" and other is node.inputs[0]):
        return None
    summands = [view.broadcast(node.outputs[0].shape) for view in views[var]]
    factor: Any = facts.scalar(other)
    if factor is None:
        if any(n > kept for view in summands for n, kept in zip(other.shape, view.inner)):
            return None
        factor = facts.value(other).astype(float)
    if node.name == "div" and not np.all(factor):
        return None
    return [[view.times(1 / factor if node.name == "div" else factor) for view in summands]]


def _join(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    known = [view for var in node.inputs for view in views.get(var, ())]
    if any(view.repeats or view.stack != known[0].stack for view in known):
        return None
    stack, axis = known[0].stack, node.params["axis" if node.name == "stack" else "dimension"]
    parts = []
    for var in node.inputs:
        if len(views.get(var, ())) == 1:
            part = views[var][0].core
        elif facts.is_static(var):
            part = Source.hole(stack + var.shape)
        else:
            return None
        if node.name == "stack":
            part = part.reshape((*stack, *var.shape[:axis], 1, *var.shape[axis:]))
        parts.append(part)
    return [[View(Source.join(parts, len(stack) + axis), node.outputs[0].shape)]]


def _select(node: Node, views: Views, facts: Facts) -> list[list[View]] | None:
    """A choice between an operand and its `stop_gradient`.

    A fixed choice is a slope of 0 or 1. `vmap` of `cond` makes such a choice for each row, and
    then drops the result of the rows that chose the latter, so that it is the operand.
    """
    which, *cases = node.inputs
    origins = {facts.origin(var, {"stop_gradient"})[0] for var in cases}
    if len(origins) > 1 or not origins <= views.keys():
        return None
    summands = views[origins.pop()]
    if facts.is_fixed(which) and not any(view.repeats for view in summands):
        passes = np.array([var in views for var in cases], float)[facts.value(which).astype(int)]
        return [[view.times(passes if passes.ndim else float(passes)) for view in summands]]
    return [summands] if _is_mapped_branch(node, facts) else None


def _is_mapped_branch(node: Node, facts: Facts) -> bool:
    """Whether a later select on the same predicate decides what becomes of `node`'s result."""
    decided = facts.origin(node.inputs[0], LAYOUT | {"eq"})[0]
    later = (facts.producer.get(var) for var in facts.flow.downstream(node.outputs))
    return any(
        other is not None
        and other is not node
        and other.name == "select_n"
        and facts.origin(other.inputs[0], LAYOUT | {"eq"})[0] is decided
        and not any(facts.origin(var, {"stop_gradient"})[1] for var in other.inputs[1:])
        for other in later
    )


_REARRANGING = RESHAPES | {
    *("transpose", "broadcast_in_dim", "neg", "rev"),
    *("slice", "dynamic_slice", "split", "unstack"),
}
# Each rule gives the views of each output, or None if the node consumes the parameter.
RULES: dict[str, Callable[[Node, Views, Facts], list[list[View]] | None]] = {
    **dict.fromkeys(_REARRANGING, _rearrange),
    **dict.fromkeys(COPIES, _copy),
    **dict.fromkeys(SUMS, _sum),
    **dict.fromkeys(("mul", "div"), _product),
    **dict.fromkeys(("concatenate", "stack"), _join),
    "select_n": _select,
}
