"""One batch as parts: its micro-batches on each device. It may itself be a part of a stream."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.splitting.divisors import SUM, Weight
from kfac_tags.estimation.splitting.part import Located, Part, PartProgram, WholeSums
from kfac_tags.estimation.splitting.splitter import Splitter
from kfac_tags.tracer.running.interpreter import run

Index = Array | int  # the number of a part


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["totals"], meta_fields=["examples"]
)
@dataclasses.dataclass(frozen=True)
class Whole:
    """What is known of the one batch that would hold all those of a stream.

    It is empty if one reading of the stream is enough. Otherwise a first reading has found the
    number of `examples`, and the `totals` that the loss divides by.
    """

    examples: int | None = None
    totals: WholeSums = dataclasses.field(default_factory=dict)


class Parts:
    """The parts of `batch`, with the totals that they need of each other.

    Args:
        whole: is given for a batch of a stream.
        as_written: give each part the user's loss as it is.

    Attributes:
        params: each device's own copy.
    """

    def __init__(
        self,
        analyser: Analyser,
        params: Any,
        batch: Any,
        whole: Whole | None = None,
        as_written: bool = False,
    ) -> None:
        self.devices = Devices.of(analyser.options.axis_name, params, batch)
        self.params, self.batch = self.devices.local(params), batch
        self._analyser, self._whole = analyser, whole or Whole()
        self.shards = self.devices.shards
        self.plan = analyser.micro_batches(self.params, batch)
        self._divisor = divisor = self.splitter.divisor if whole else None
        total = self._whole.examples
        if divisor and divisor.kind == "total" and total is None:
            total = self.examples
        if (self.is_split or total) and not as_written:
            self.plan = self.splitter.plan(self.shards, total)
        self._totals, self._aux_totals, self._own_total = self._whole.totals, WholeSums(), None
        if self.plan.programs and self._whole.examples is None:
            self._totals = self._find_totals(lambda p: p.scalar, self.devices.sum, self.shards)
            if divisor and divisor.totals:
                self._own_total = own = self._totals[divisor.totals[0]]
                self._totals |= dict.fromkeys(divisor.totals, divisor.stand_in(own, self.examples))
        if self.plan.programs and self._program.aux:
            self._aux_totals = self._find_totals(lambda p: p.aux, lambda totals: totals, 1)

    @property
    def splitter(self) -> Splitter:
        return self._analyser.splitter(self.params, self.batch)

    @property
    def examples(self) -> int:
        """The number of examples on all devices together."""
        return self.splitter.examples.size * self.shards

    @property
    def is_split(self) -> bool:
        return self.plan.count > 1 or bool(self.devices.axes)

    @property
    def _program(self) -> PartProgram:
        assert self.plan.programs
        return self.plan.programs[self.plan.size]

    def part(self, index: Index, size: int) -> Any:
        """What the loss takes as its batch."""
        batch, programs = self.plan.part(self.batch, index, size), self.plan.programs
        if not programs:
            return batch
        return Part(programs[size], batch, self._totals, self._aux_totals, self._number(index))

    def _number(self, index: Index) -> Array | None:
        return jnp.asarray(index, jnp.int32) if self.plan.count > 1 else None

    def _find_totals(
        self, choose: Callable[[PartProgram], Any], across: Callable[[Any], Any], shards: int
    ) -> WholeSums:
        totals = WholeSums()
        for numbers in choose(self._program).separation.rounds:
            totals |= across(
                self._sums(choose, numbers, totals, self.splitter.examples.size * shards)
            )
        return totals

    def _sums(
        self, choose: Callable[[PartProgram], Any], numbers: list[int], known: WholeSums, total: int
    ) -> WholeSums:
        """This device's share of the sums with these `numbers`, in a batch of `total` examples.

        It runs the whole loss, and the compiler drops all that those sums do not need.
        """

        def of_part(index: Index, size: int) -> tuple[None, WholeSums]:
            assert self.plan.programs
            program = self.plan.programs[size]
            located: Located = choose(program)
            args = jax.tree.leaves((self.params, self.plan.part(self.batch, index, size)))
            wanted, changes = [located.sums[i] for i in numbers], located.changes(args, known)
            values = program.run(
                args, changes, self._number(index), read=wanted, without_effects={}
            )[1]
            return None, {i: values[var] for i, var in zip(numbers, wanted)}

        stacks, shares = self.stacked(self.in_turn(of_part)[1]), np.array(self.plan.sizes) / total
        combined = choose(self._program).combined
        return {i: combined(i, [stack[i] for stack in stacks], shares) for i in numbers}

    def as_whole(self) -> Whole:
        """What some of the examples need to know, to stand for this batch."""
        plan = self.splitter.plan(self.shards, self.examples)
        other = copy.copy(self)
        other.plan = plan
        totals = other._find_totals(lambda p: p.scalar, self.devices.sum, self.shards)
        return Whole(self.examples, totals)

    def round(self, number: int) -> WholeSums:
        """This batch's share of the totals that a stream finds in its pass of that `number`."""
        numbers, total = self._program.scalar.separation.rounds[number], self._whole.examples
        assert total is not None
        return self.devices.sum(self._sums(lambda p: p.scalar, numbers, self._totals, total))

    def stacked(self, results: list[Any]) -> list[Any]:
        """The stacked results of `in_turn`, with a leading axis even for a single part."""
        if self.plan.count > 1:
            return results
        return jax.tree.map(lambda a: jnp.asarray(a)[None], results)

    def in_turn(self, of_part: Callable[[Index, int], tuple[Any, Any]]) -> tuple[Any, list[Any]]:
        """Adds up the first results of `of_part` over the micro-batches, and stacks the second."""
        plan, local = self.plan, self.devices.local
        if plan.count == 1:
            totals, each = of_part(0, plan.size)
            return totals, [each]
        whole, indices = jax.jit(lambda index: of_part(index, plan.size)), jnp.arange(plan.whole)

        def add(totals: Any, index: Array) -> tuple[Any, Any]:
            new, each = whole(index)
            return jax.tree.map(jnp.add, totals, local(new)), each

        shapes = jax.eval_shape(whole, indices[0])[0]
        zeros = local(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes))
        totals, each = lax.scan(add, zeros, indices)
        if not plan.rest:
            return totals, [each]
        new, last = of_part(plan.whole, plan.rest)
        stacks = [each, jax.tree.map(lambda a: jnp.asarray(a)[None], last)]
        return jax.tree.map(jnp.add, totals, local(new)), stacks

    def whole_aux(self, stacks: list[Any]) -> Any:
        """The `aux` of this device's batch, from stacks of what its micro-batches gave."""
        aux, (each, sums) = self._program.aux, zip(*stacks)
        assert aux is not None
        separation, shares = aux.separation, np.array(self.plan.sizes) / self.splitter.examples.size
        totals = {i: aux.combined(i, own, shares) for i, own in enumerate(zip(*sums))}
        summed = iter(
            aux.head(jax.tree.leaves((self.params, self.batch)), totals, without_effects={})
        )
        columns = zip(*each)

        def joined(axis: int) -> Array:
            moved = (jnp.moveaxis(a, 0, axis) for a in next(columns))
            return jnp.concatenate([lax.collapse(a, axis, axis + 2) for a in moved], axis)

        axes = (separation.growth.axes[var] for var in separation.results)
        leaves = [joined(own[0]) if own else next(summed) for own in axes]
        return self._program.result.unflatten([None, *leaves])[1]

    def weight(self, count: Any, dtype: Any) -> Weight:
        """What this batch weighs in a stream. `count` is that of its loss values."""
        divisor = self._divisor
        if self._whole.examples is not None:
            return Weight(self.examples, self.examples)
        if divisor is None or divisor.kind == "several":
            return Weight(count, count)
        if divisor.kind == "nothing":
            return SUM
        if divisor.kind == "examples":
            return Weight(*[divisor.values * self.examples] * 2)
        if self._own_total is None:
            own = divisor.in_values(self._total_as_written().astype(dtype))
            return Weight(divisor.of_total(own), own)
        used, own = (a.astype(dtype) for a in (self._totals[divisor.totals[0]], self._own_total))
        return Weight(divisor.of_total(divisor.in_values(used)), divisor.in_values(own))

    def _total_as_written(self) -> Array:
        """The divisor's total in a loss that sums over the devices itself."""
        assert self._divisor is not None
        located = self.splitter.located
        var = located.sums[self._divisor.totals[0]]
        args = jax.tree.leaves((self.params, self.batch))
        return self.devices.sum(run(located.graph, args, read=[var], without_effects={})[1][var])
