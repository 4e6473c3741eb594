"""A part of a batch whose loss stands for that of the whole.

With the part's share `s` of the examples, its loss is the whole batch's `head`, at `1 / s` times
the part's own trained sums and at the whole batch's sums of data. The head is linear in the
former. So the mean of those losses by share is the whole loss, with all of its derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from kfac_tags._base import devices
from kfac_tags.estimation.pooling import Pooling
from kfac_tags.tracer.graph import Graph, Var
from kfac_tags.tracer.interpreter import run


@dataclasses.dataclass(frozen=True, eq=False)
class PartProgram:
    """The loss on parts of one size."""

    pooling: Pooling
    graph: Graph
    result: Any  # the tree that the loss returns
    sums: list[Var]  # in `graph`
    share: float

    def data_sums(self, params: Any, batch: Any) -> dict[int, Array]:
        """The part's own sums that carry no derivative. The compiler drops all other work."""
        wanted = {i: var for i, var in enumerate(self.sums) if not self.pooling.trained[i]}
        values = run(self.graph, jax.tree.leaves((params, batch)), read=wanted.values(), quiet={})[
            1
        ]
        return {i: values[var] for i, var in wanted.items()}


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["batch", "totals"], meta_fields=["program"]
)
@dataclasses.dataclass(frozen=True)
class Part:
    """Takes the place of a batch. `totals` are the whole batch's sums of data."""

    program: PartProgram
    batch: Any
    totals: dict[int, Array]

    def loss(self, params: Any) -> Any:
        """What the user's loss returns, with the whole batch's scalar and the part's own aux."""
        program, args = self.program, jax.tree.leaves((params, self.batch))
        outputs, values = run(program.graph, args, read=program.sums, keep_tags=True)
        sums = [
            devices.vary(self.totals[i], devices.varying(var.aval))
            if i in self.totals
            else values[var] / program.share
            for i, var in enumerate(program.sums)
        ]
        scalar = run(program.pooling.head, [*args, *sums], keep_tags=True)[0]
        return program.result.unflatten([*scalar, *outputs[1:]])


def accepting_parts(loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`loss`, which also takes a `Part` as its batch."""
    return lambda params, batch: (
        batch.loss(params) if isinstance(batch, Part) else loss(params, batch)
    )
