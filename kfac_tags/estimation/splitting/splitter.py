"""Plans how a batch is split, or joined with others, and refuses where that changes its loss."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import describe, here
from kfac_tags.estimation.analysis.losses import Program
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.splitting import separability
from kfac_tags.estimation.splitting.divisors import Divisor, find_divisor
from kfac_tags.estimation.splitting.growth import Coupling, Growth, find_growth, number
from kfac_tags.estimation.splitting.part import Located, PartProgram
from kfac_tags.estimation.splitting.separability import Separation, uses_collectives
from kfac_tags.graph_matcher.batch.examples import Examples
from kfac_tags.graph_matcher.batch.segments import as_graphs
from kfac_tags.graph_matcher.facts import is_inferred, loss_inputs, loss_tags, value_shape
from kfac_tags.tracer.tracing import Traced, trace

_FIXED_SIZE = Coupling("it works for only one number of examples")
_OWN_STATISTICS = Coupling("each part is to have statistics of its own")
_OTHER_PROGRAM = Coupling("its program changes for a part of one example")


@dataclasses.dataclass(frozen=True)
class Split:
    """One device's batch as `whole` micro-batches of `size` examples, and `rest` more examples.

    Attributes:
        keys: the leaves of the batch that are raw PRNG keys.
        programs: by the size of a part. Without them, each part has the loss as it is written.
    """

    examples: Examples = dataclasses.field(default_factory=Examples)
    size: int = 0
    whole: int = 1
    rest: int = 0
    keys: frozenset[int] = frozenset()
    programs: dict[int, PartProgram] | None = None

    @property
    def count(self) -> int:
        return self.whole + bool(self.rest)

    @property
    def sizes(self) -> list[int]:
        """The number of examples in each part."""
        return [self.size] * self.whole + [self.rest] * bool(self.rest)

    def part(self, batch: Any, index: Array | int, size: int) -> Any:
        """The micro-batch of that `index`.

        With `programs`, those give each part random numbers of its own. Without them, the index is
        folded into each PRNG key of the batch here.
        """
        if self.count == 1:
            return batch
        leaves, tree = jax.tree.flatten(self.examples.take(batch, index * self.size, size))
        for i, a in enumerate(leaves if self.programs is None else ()):
            is_typed = jnp.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key) and not a.shape
            leaves[i] = jax.random.fold_in(a, index) if is_typed or i in self.keys else a
        return jax.tree.unflatten(tree, leaves)


class Splitter:
    """Knows how the loss adds up the examples of batches of one shape.

    Args:
        params, batch: their types.
        program: the loss on this batch, unless it cannot be traced on all of it.
    """

    def __init__(
        self,
        loss: LossFunction,
        options: Options,
        params: Any,
        batch: Any,
        program: Program | None,
        examples: Examples,
    ) -> None:
        self._loss, self._options, self._params, self._batch = loss, options, params, batch
        self._program, self.examples = program, examples
        self._traces: dict[int, Traced | None] = {examples.size: program.traced} if program else {}
        self._plans: dict[tuple[int, int | None], Split] = {}
        self._growths: dict[int, Growth | Coupling] = {}

    def _traced(self, size: int) -> Traced | None:
        if size not in self._traces:
            args = self._params, self.examples.resized(self._batch, size)
            try:
                self._traces[size] = trace(self._loss, args, self._options.axis_name)
            except Exception:  # A loss that holds a size of its own may fail in any way on another.
                self._traces[size] = None
        return self._traces[size]

    def accepts(self, size: int) -> bool:
        """Whether the loss also runs on `size` of the examples."""
        return not self.examples.linked and self._traced(size) is not None

    def _growth(self, size: int) -> Growth | Coupling:
        """How the graph on `size` examples differs from one on another number of them.

        If possible, that other number is one for which the loss has to be traced anyway.
        """
        if size not in self._growths:
            known = (n for n in (self._options.micro_batch_size, self.examples.size) if n)
            twin_size = int(next((n for n in known if 1 < n < size), 2 * size))
            traced, twin = self._traced(size), self._traced(twin_size)
            self._growths[size] = (
                find_growth(traced.graph(), size, twin.graph(), twin_size)
                if traced and twin
                else _FIXED_SIZE
            )
            if self.examples.linked and isinstance(growth := self._growths[size], Growth):
                growth.take_as_graphs(growth.graph.inputs[: len(jax.tree.leaves(self._params))])
        return self._growths[size]

    def _separation(self, size: int) -> Separation | Coupling:
        growth = self._growth(max(size, 2))
        if isinstance(growth, Coupling):
            return growth
        trained = [growth.graph.inputs[i] for i in self._options.trained(self._params)]
        found = separability.of_scalar(growth, trained)
        has_statistics = isinstance(found, Separation) and found.feedback
        return _OWN_STATISTICS if has_statistics and self._options.independent_parts else found

    def micro_batches(self) -> Split:
        """The micro-batches, with the loss as it is written."""
        most = self._options.micro_batch_size
        if most is None:
            return Split()
        if not self.examples.axes:
            raise ValueError(
                f"The batch at {here()} has no array to split into micro-batches. Pass the data as "
                "`batch`, or leave out `micro_batch_size`."
            )
        size = max(min(int(most), self.examples.size), 1)
        whole, rest = divmod(max(self.examples.size, 1), size)
        keys = self._program.keys if self._program else frozenset()
        return Split(self.examples, size, whole, rest, keys)

    def plan(self, devices: int, total: int | None = None) -> Split:
        """The parts of this batch on each of `devices`, which stand for one batch of `total`.

        Without `total`, they stand for the batches of those devices together.
        """
        if (devices, total) not in self._plans:
            self._plans[devices, total] = self._plan(devices, total)
        return self._plans[devices, total]

    @functools.cached_property
    def exchanges(self) -> bool:
        """Whether the loss sums over the devices itself."""
        traced = self._traced(self.examples.size)
        return traced is not None and uses_collectives(traced.graph())

    def _plan(self, devices: int, total: int | None) -> Split:
        plan, own = self.micro_batches(), self.examples.size
        if (plan.count * devices == 1 and total is None) or not own:
            return plan
        plan = plan if plan.size else Split(self.examples, own)
        if self.exchanges and plan.count == 1:
            return plan
        found: dict[int, PartProgram] | Coupling
        if self.exchanges:
            found = Coupling("it sums over the devices itself, and not the micro-batches")
        else:
            found = self._programs(plan, devices, total or own * devices)
        if not isinstance(found, Coupling):
            return dataclasses.replace(plan, programs=found)
        # A loss of one size can only be meant for each device's own examples.
        if found is not _FIXED_SIZE or plan.count > 1:
            self._refuse(found, "shard the batch under `jit`, and leave out `micro_batch_size`")
        return plan

    def _programs(self, plan: Split, devices: int, total: int) -> dict[int, PartProgram] | Coupling:
        own, separation = self.examples.size, self._separation(total)
        aux: Separation | None = None
        if isinstance(separation, Coupling):
            return separation
        if self._options.has_aux and plan.count > 1:
            growth = self._growth(own)
            found = growth if isinstance(growth, Coupling) else separability.of_aux(growth)
            if isinstance(found, Coupling):
                return Coupling(f"in its `aux`, {found.reason}")
            aux = found
        # A size that is written out makes each device's own mean, and the devices are averaged.
        whole = total / devices if devices > 1 and separation.divides_by(own) else total
        programs = {}
        for size in set(plan.sizes):
            if (traced := self._traced(size)) is None:
                return _FIXED_SIZE
            graph = traced.graph()
            scalar, of_aux = Located.of(separation, graph), Located.of(aux, graph) if aux else None
            if scalar is None or (aux and of_aux is None):
                return _OTHER_PROGRAM
            result = jax.tree.structure(traced.result)
            programs[size] = PartProgram(scalar, of_aux, result, size / whole)
        return programs

    def _refuse(self, coupling: Coupling, remedy: str) -> None:
        if not self._options.independent_parts:
            raise ValueError(
                f"The parts of a batch cannot stand for the whole in {describe(self._loss)}, "
                f"because {coupling.reason}. For the loss of the whole, {remedy}. To give each "
                "part the loss as it is written, with statistics of its own as in batch norm, pass "
                f"`independent_parts=True` ({here()})."
            )

    @functools.cached_property
    def _own(self) -> Separation | Coupling:
        return self._separation(self.examples.size) if self.examples.size else _FIXED_SIZE

    def or_as_graphs(self) -> "Splitter":
        """The splitter that takes the batch for one of graphs, if only that one can join it."""
        if (program := self._program) is None:
            return self
        excluded = program.unsplit | program.keys
        linked = as_graphs(program.graph, program.batch, self.examples, excluded)
        if linked is None or isinstance(self._own, Separation):
            return self
        other = Splitter(self._loss, self._options, self._params, self._batch, program, linked)
        return other if isinstance(other._own, Separation) else self

    @property
    def is_separable(self) -> bool:
        """Whether the graph shows that no example's loss values depend on another example."""
        return isinstance(self._own, Separation) and not (
            self._own.feedback or self.examples.linked
        )

    @property
    def weighs_by_tags(self) -> bool:
        """Whether tags give the losses their weights, and not the scalar that is returned."""
        if self._program is None:
            return False
        explicit = (tag.params["family"] for tag in self._program.tags if not is_inferred(tag))
        return self._program.from_rule or not all(getattr(f, "weighted", False) for f in explicit)

    @functools.cached_property
    def divisor(self) -> Divisor | None:
        """What the loss's sums are divided by, or None if the loss values are to be counted."""
        program, size = self._program, self.examples.size
        if program is None or program.from_rule or not size:
            return None
        values = sum(math.prod(value_shape(tag)) for tag in program.tags) / size or 1
        if self.weighs_by_tags:
            return Divisor("examples", values, False)
        return None if isinstance(self._own, Coupling) else find_divisor(self._own, values)

    @property
    def located(self) -> Located:
        """Where the sums over the examples lie in the graph of this batch, taken whole."""
        traced = self._traced(self.examples.size)
        assert traced is not None and isinstance(self._own, Separation)
        found = Located.of(self._own, traced.graph())
        assert found is not None
        return found

    def _counts_per_example(self) -> list[float]:
        """The lengths that the loss divides its sums by, over the number of examples."""
        if not isinstance(self._own, Separation):
            return []
        growth, read = self._own.growth, (v for n in self._own.head.nodes for v in n.inputs)
        counts = ((number(var), growth.powers[var]) for var in read if var in growth.powers)
        return [round((a or 0) / growth.size ** (power or 0), 6) for a, power in counts]

    def check_joins(self, first: "Splitter", needs_totals: bool) -> None:
        """Raises unless this batch and others, like the `first`, can stand for one that holds all.

        Args:
            needs_totals: whether the batches can be weighed only after a pass over all of them.
        """
        found: Separation | Coupling | None = self._own
        divisor = self.divisor
        has_own_total = divisor and divisor.kind == "total" and not divisor.spans_devices
        if (needs_totals or has_own_total) and self.exchanges:
            found = Coupling("it sums over the devices itself, and not over the batches")
        if found is not _FIXED_SIZE and self.weighs_by_tags:
            growth = self._growth(max(self.examples.size, 2))
            tags = [] if isinstance(growth, Coupling) else loss_tags(growth.graph)
            read = loss_inputs(tags)
            found = growth if isinstance(growth, Coupling) else separability.mixing(growth, read)
        if self.examples.linked and self._counts_per_example() != first._counts_per_example():
            raise ValueError(
                f"{describe(self._loss)} takes a mean over nodes or edges, and the batches at "
                f"{here()} have other numbers of those for each graph. Take sums, or pad the "
                "batches to one shape and divide by the sum of a mask."
            )
        # No batch holds them all if the loss has one size, so it can only be meant for each.
        if isinstance(found, Coupling) and found is not _FIXED_SIZE:
            self._refuse(found, "pass the examples as one batch")
