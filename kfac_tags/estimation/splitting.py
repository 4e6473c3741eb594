"""Plans how a batch is split, and says what each of several batches weighs."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import paths
from kfac_tags._base.errors import FallbackWarning, describe, here, warn
from kfac_tags.estimation.examples import NO_EXAMPLES, Examples, by_size, find_examples
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.parts import PartProgram
from kfac_tags.estimation.pooling import Coupling, Pooling, find_pooling, uses_collectives
from kfac_tags.graph_matcher.facts import is_inferred, loss_inputs, loss_tags
from kfac_tags.graph_matcher.losses import tag_losses
from kfac_tags.tracer.dataflow import is_float
from kfac_tags.tracer.graph import Graph, Node
from kfac_tags.tracer.interpreter import run
from kfac_tags.tracer.rules import has_tags
from kfac_tags.tracer.tracing import Traced, trace

_FIXED_SIZE = Coupling("it works for only one number of examples")


@dataclasses.dataclass(frozen=True)
class Plan:
    """One device's batch as `whole` micro-batches of `size` examples, and `rest` more examples.

    Attributes:
        programs: by the size of a part. Without them, each part has the loss as it is written.
    """

    examples: Examples = NO_EXAMPLES
    size: int = 0
    whole: int = 1
    rest: int = 0
    programs: dict[int, PartProgram] | None = None

    @property
    def count(self) -> int:
        return self.whole + bool(self.rest)

    def part(self, batch: Any, index: Array | int, size: int) -> Any:
        """A micro-batch. It gets its own version of each PRNG key that is not cut."""
        if self.count == 1:
            return batch

        def own(a: Any) -> Any:
            is_key = jnp.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key) and not a.shape
            return jax.random.fold_in(a, index) if is_key else a

        return jax.tree.map(own, self.examples.take(batch, index * self.size, size))


class Weight(NamedTuple):
    """The loss of several batches is `Σ of_batch · loss / Σ of_total`."""

    of_batch: Any
    of_total: Any  # 0 for a loss that sums, which is not divided at all


SUM = Weight(1, 0)


class Splitter:
    """Knows how the loss pools the examples of batches of one shape."""

    def __init__(self, loss: LossFunction, options: Options, params: Any, batch: Any) -> None:
        self._loss, self._options, self._traces = loss, options, dict[int, Traced | None]()
        self._params, self._batch = jax.tree.map(jax.typeof, (params, batch))
        self._leaves, self._plans = len(jax.tree.leaves(params)), dict[int, Plan]()

    def _try(self, batch: Any) -> Traced | None:
        try:
            return trace(self._loss, (self._params, batch), self._options.axis_name)
        except Exception:  # A loss that holds a size of its own may fail in any way on another.
            return None

    def _traced(self, size: int) -> Traced | None:
        if size not in self._traces:
            self._traces[size] = self._try(self.examples.resized(self._batch, size))
        return self._traces[size]

    def accepts(self, size: int) -> bool:
        """Whether the loss also runs on `size` examples."""
        return self._traced(size) is not None

    def _with_tags(self, traced: Traced) -> Graph:
        """The graph of `traced`, with tags for the losses that are found if it has none."""
        graph, frozen = traced.graph(), paths.select("frozen", self._options.frozen, self._params)
        leaves = enumerate(graph.inputs[: self._leaves])
        params = [var for i, var in leaves if is_float(var) and i not in frozen]
        if graph.outputs and not graph.outputs[0].shape and not has_tags(graph, params):
            tag_losses(graph, params, graph.inputs[self._leaves :], with_unknown=True)
        return graph

    @functools.cached_property
    def _surveyed(self) -> tuple[Examples, list[Node]]:
        """The examples and the loss tags of this batch, from one search for its losses."""
        spared, traced = (
            paths.select("unsplit", self._options.unsplit, self._batch),
            self._try(self._batch),
        )
        if traced is None:
            return by_size(self._batch, spared), []
        graph = self._with_tags(traced)
        found = find_examples(graph, graph.inputs[self._leaves :], spared)
        self._traces[found.size] = traced
        return found, loss_tags(graph)

    @property
    def examples(self) -> Examples:
        return self._surveyed[0]

    def _pooling(self, size: int, twin_size: int) -> Pooling | Coupling:
        traced, twin = self._traced(size), self._traced(twin_size)
        if traced is None or twin is None:
            return _FIXED_SIZE
        graph = traced.graph()
        params = list(filter(is_float, graph.inputs[: self._leaves]))
        return find_pooling(graph, size, twin.graph(), twin_size, params)

    def micro_batches(self) -> Plan:
        """The micro-batches, with the loss as it is written."""
        most = self._options.micro_batch_size
        if most is None:
            return Plan()
        if not self.examples.leaves:
            raise ValueError(
                f"The batch at {here()} has no array to cut into micro-batches. Pass the data as "
                "`batch`, or leave out `micro_batch_size`."
            )
        size = max(min(int(most), self.examples.size), 1)
        return Plan(self.examples, size, *divmod(max(self.examples.size, 1), size))

    def plan(self, devices: int) -> Plan:
        """The parts of this batch on each of `devices`. Warns if they cannot stand for it."""
        if devices not in self._plans:
            self._plans[devices] = self._plan(devices)
        return self._plans[devices]

    def _plan(self, devices: int) -> Plan:
        plan = self.micro_batches()
        if plan.count * devices == 1 or not self.examples.size:
            return plan
        own = self.examples.size
        plan = plan if plan.size else Plan(self.examples, own)
        traced, total = self._traced(own), own * devices
        exchanges = traced is not None and uses_collectives(traced.graph())
        if exchanges and plan.count == 1:
            return plan
        pooling = self._pooling(total, plan.size if plan.size > 1 else 2 * total)
        if exchanges:
            pooling = Coupling("it pools the devices itself, and not the micro-batches")
        if isinstance(pooling, Pooling):
            # A size that is written out makes each device's own mean, and the devices are averaged.
            is_own = devices > 1 and not pooling.counts_examples and pooling.divides_by(own)
            share = {n: n / (own if is_own else total) for n in (plan.size, plan.rest) if n}
            programs = {n: p for n in share if (p := self._program(pooling, n, share[n]))}
            if len(programs) == len(share):
                return dataclasses.replace(plan, programs=programs)
        if pooling is not _FIXED_SIZE or plan.count > 1:
            reason = pooling.reason if isinstance(pooling, Coupling) else _FIXED_SIZE.reason
            warn(
                FallbackWarning(
                    f"Splitting the batch may change {describe(self._loss)}, because {reason}. "
                    "Each part gets the loss as it is written, and weighs as many as its loss "
                    "values. For the loss of the whole batch, shard it under `jit`, and leave out "
                    "`micro_batch_size`."
                )
            )
        return plan

    def _program(self, pooling: Pooling, size: int, share: float) -> PartProgram | None:
        if (traced := self._traced(size)) is None:
            return None
        graph = traced.graph()
        if (sums := pooling.locate(graph)) is None:
            return None
        return PartProgram(pooling, graph, jax.tree.structure(traced.result), sums, share)

    @functools.cached_property
    def _own(self) -> tuple[Pooling, Graph] | None:
        """The pooling of this very batch, and its graph."""
        size = self.examples.size
        pooling, traced = self._pooling(max(size, 2), 2 * max(size, 2)), self._traced(size)
        if not size or traced is None or isinstance(pooling, Coupling) or not any(pooling.trained):
            return None
        graph = traced.graph()
        return None if pooling.locate(graph) is None else (pooling, graph)

    @property
    def is_separable(self) -> bool:
        """Whether the graph shows that no example's loss values depend on another example."""
        return self._own is not None

    def weight(self, params: Any, batch: Any) -> Weight | None:
        """This batch's weight among others, if known: its loss's divisor, in loss values."""
        if self._own is None:
            return None
        (pooling, graph), (_, tags) = self._own, self._surveyed
        values = sum(_count_values(tag) for tag in tags) or self.examples.size
        if not all(is_inferred(t) or getattr(t.params["family"], "weighted", False) for t in tags):
            return Weight(values, values)
        if (which := pooling.denominator()) is not None:
            var = (pooling.locate(graph) or [])[which]
            terms = pooling.sums[which].inputs[0].size * self.examples.size / pooling.size
            total = run(graph, jax.tree.leaves((params, batch)), read=[var], quiet={})[1][var]
            return Weight(*[jnp.abs(total.sum()) * (values / terms)] * 2)
        if pooling.counts_examples or pooling.divides_by(self.examples.size):
            return Weight(values, values)
        return SUM

    def constant_term(self, params: Any, batch: Any) -> Array:
        """What a loss that sums adds to the sum of its examples, such as a penalty."""
        assert self._own is not None
        pooling = self._own[0]
        zeros = [jnp.zeros(n.outputs[0].shape, n.outputs[0].dtype) for n in pooling.sums]
        return run(pooling.head, [*jax.tree.leaves((params, batch)), *zeros])[0][0]


def _count_values(tag: Node) -> int:
    shape = loss_inputs([tag])[0].stacked_shape
    return math.prod(shape[: len(shape) - tag.params["family"].event_ndim])
