"""A part of a batch whose loss stands for that of the whole.

With the part's share `s` of the examples, its loss is the whole batch's `head`, at `1 / s` times
the part's own trained sums and at the whole batch's sums of data. The head is linear in the
former. So the mean of those losses by share is the whole loss, with all of its derivatives.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import manual_axes
from kfac_tags.estimation.splitting.growth import counterparts
from kfac_tags.estimation.splitting.separability import Separation
from kfac_tags.kernels.products import widened
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.running.interpreter import run

WholeSums = dict[int, Array]  # some sums of the whole batch, by their numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Located:
    """Where the sums, the feedback and the draws of a `separation` lie in the `graph` of a part."""

    separation: Separation
    graph: Graph
    sums: list[Var]
    feedback: list[tuple[Node, int]]
    draws: list[Node]

    @classmethod
    def of(cls, separation: Separation, graph: Graph) -> "Located | None":
        groups = (
            [own.node for own in separation.sums],
            [n for n, _ in separation.feedback],
            separation.draws,
        )
        sums, fed, draws = (counterparts(nodes, separation.growth.graph, graph) for nodes in groups)
        if sums is None or fed is None or draws is None:
            return None
        found = [node.outputs[own.position] for node, own in zip(sums, separation.sums)]
        if any(var.shape != own.var.shape for var, own in zip(found, separation.sums)):
            return None
        return cls(
            separation, graph, found, [(n, i) for n, (_, i) in zip(fed, separation.feedback)], draws
        )

    def head(self, args: Sequence[Any], sums: Mapping[int, Array], **options: Any) -> list[Any]:
        """The outputs of the head. Those that need a sum which is not among `sums` are void."""
        values = [
            manual_axes.vary(sums[i].astype(var.dtype), manual_axes.varying(var.aval))
            if i in sums
            else manual_axes.zeros(var.shape, var.aval)
            for i, var in enumerate(self.sums)
        ]
        return run(self.separation.head, [*args, *values], **options)[0]

    def changes(self, args: Sequence[Any], totals: WholeSums) -> dict[tuple[Node, int], Any]:
        """The whole batch's statistics, by the node and the operand that reads each in a part."""
        if not self.feedback:
            return {}
        return dict(
            zip(self.feedback, self.head(args, totals, without_effects={})[-len(self.feedback) :])
        )

    def combined(self, number: int, stacks: Sequence[Array], shares: Array | np.ndarray) -> Array:
        """A sum of the whole, from `stacks` of its values in the parts that have these `shares`."""
        kind, every = self.separation.sums[number].kind, jnp.concatenate(stacks)
        if kind in ("max", "min"):
            return getattr(every, kind)(0)
        every = widened(every) if jnp.issubdtype(every.dtype, jnp.floating) else every
        return every.sum(0) if kind == "sum" else jnp.tensordot(shares, every, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class PartProgram:
    """The loss on parts of one size.

    Attributes:
        aux: is there if the part is to give what the whole batch's `aux` is made from.
        result: the tree that the loss returns.
    """

    scalar: Located
    aux: Located | None
    result: Any
    share: float

    def run(
        self, args: Sequence[Any], changes: Mapping[Any, Any], index: Any, **options: Any
    ) -> tuple[list[Any], dict[Var, Any]]:
        """Runs the part's graph with `changes`, and with keys of its own if it has an `index`."""
        edits: dict[Node, dict[int, Callable[[Any], Any]]] = collections.defaultdict(dict)
        for (node, i), value in changes.items():
            edits[node][i] = functools.partial(_in_place_of, value)
        for located in filter(None, (self.scalar, self.aux)) if index is not None else ():
            for node in located.draws:
                edits[node][0] = functools.partial(_folded, index)
        return run(self.scalar.graph, args, operands=edits, **options)


def _in_place_of(value: Any, own: Any) -> Any:
    return (
        manual_axes.vary(value, manual_axes.varying(jax.typeof(own)))
        if isinstance(value, Array)
        else value
    )


def _folded(index: Array, key: Array) -> Array:
    return jnp.vectorize(lambda key: jax.random.fold_in(key, index))(key)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["batch", "totals", "aux_totals", "index"],
    meta_fields=["program"],
)
@dataclasses.dataclass(frozen=True)
class Part:
    """Takes the place of a batch. `index` is the number of a micro-batch."""

    program: PartProgram
    batch: Any
    totals: WholeSums
    aux_totals: WholeSums
    index: Array | None

    def loss(self, params: Any) -> Any:
        """What the user's loss returns, with the whole batch's scalar.

        Its `aux` is the part's own, or else its values for each example and its sums.
        """
        program, args = self.program, jax.tree.leaves((params, self.batch))
        scalar, aux = program.scalar, program.aux
        changes = aux.changes(args, self.aux_totals) if aux else {}
        changes |= scalar.changes(args, self.totals)
        read = scalar.sums + (aux.sums if aux else [])
        outputs, values = program.run(args, changes, self.index, read=read, keep_tags=True)
        own = {
            i: values[var] / program.share if summed.kind == "sum" else values[var]
            for i, (var, summed) in enumerate(zip(scalar.sums, scalar.separation.sums))
            if i not in self.totals
        }
        value = scalar.head(args, own | self.totals, keep_tags=True)[0]
        if aux is None:
            return program.result.unflatten([value, *outputs[1:]])
        growth = aux.separation.growth
        each = [a for a, var in zip(outputs[1:], aux.separation.results) if growth.axes[var]]
        return value, (each, [values[var] for var in aux.sums])


def own_batch(batch: Any) -> Any:
    """The examples that a loss runs on, whether it is given a `Part` or a batch."""
    return batch.batch if isinstance(batch, Part) else batch


def accepting_parts(loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`loss`, which also takes a `Part` as its batch."""

    @functools.wraps(loss, updated=())
    def of_part(params: Any, batch: Any) -> Any:
        return batch.loss(params) if isinstance(batch, Part) else loss(params, batch)

    return of_part
