"""Runs the model on every part of a batch, in micro-batches and on devices, and adds up."""

import copy
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import devices, propagation
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.merging import merge
from kfac_tags.estimation.moments import Measurement
from kfac_tags.estimation.parts import Part
from kfac_tags.estimation.pooling import uses_collectives
from kfac_tags.estimation.splitting import SUM, Splitter, Weight
from kfac_tags.tracer import effects
from kfac_tags.tracer.interpreter import run

Means = TypeVar("Means")
Sums = TypeVar("Sums")
Index = Array | int  # the number of a part among those of all devices
_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio, whose multiples are evenly spread


class Totals(NamedTuple, Generic[Means, Sums]):
    """What one part of a batch gives, or all of them. Each field is a pytree of arrays."""

    means: Means  # averaged, so that the mean of the parts' losses is the batch's
    sums: Sums  # added
    aux: chex.ArrayTree | None = None  # put together from micro-batches; it stays on its device


class SplitBatch:
    """One batch at one value of the parameters, split over devices and into micro-batches.

    Args:
        as_written: give each part the user's loss as it is, and weigh it by its loss values. That
            also happens where the loss cannot be shown to split.

    Attributes:
        params: the trained leaves, which are the same on all devices.
        kept: the forward pass, if `keeping` could run it ahead.
    """

    def __init__(
        self,
        analyser: Analyser,
        params: chex.ArrayTree,
        batch: chex.ArrayTree,
        as_written: bool = False,
    ) -> None:
        self.devices = devices.Devices.of(analyser.options.axis_name, params, batch)
        self._analyser, self._params, self._batch = analyser, self.devices.local(params), batch
        self._plan = analyser.micro_batches(self._params, batch)
        if self._is_split and not as_written:
            count = self.devices.count if self.devices.axes else 1
            self._plan = analyser.splitter(self._params, batch).plan(count)
        self._totals = self._sum_data()
        self.analysis, leaves = (
            analyser(self._params, self._part(0, self._plan.size)),
            jax.tree.leaves(params),
        )
        self.params: Leaves = {i: jnp.asarray(leaves[i]) for i in self.analysis.params}
        self.kept: Forward | None = None
        self._whole_params, self._quiet, self._copies = params, True, 1
        self._before = effects.snapshot(
            self.analysis.program.original, jax.tree.leaves((params, batch))
        )

    def heard(self) -> "SplitBatch":
        """The same, but with forward passes that have the loss's effects. A step has only one."""
        batch = copy.copy(self)
        batch._quiet = False
        return batch

    def keeping(self, heard: bool = True) -> "SplitBatch":
        """The same, with the forward pass run now and kept. Micro-batches cannot keep theirs."""
        batch = copy.copy(self)
        if self._plan.count == 1:
            batch.kept = (self.heard() if heard else self)._forward(0, self._plan.size)
        return batch

    @property
    def count(self) -> int:
        """The number of parts."""
        return self._plan.count * (self.devices.count if self.devices.axes else 1)

    @property
    def _is_split(self) -> bool:
        return self._plan.count > 1 or bool(self.devices.axes)

    @property
    def part_size(self) -> int:
        """The examples that `analysis` is of."""
        return self._plan.size or self._splitter.examples.size

    @property
    def _splitter(self) -> Splitter:
        return self._analyser.splitter(self._params, self._batch)

    def subsample(self, count: int, turn: Array) -> "SplitBatch | None":
        """`count` evenly spaced examples of all devices, which move on at each `turn`.

        It is None if that is no less than the batch, or if the loss fits only the whole batch.
        """
        examples, shards = self._splitter.examples, self.devices.count if self.devices.axes else 1
        total, batch, copies = examples.size * shards, self._batch, 1
        if count % shards:
            # The examples do not lie evenly on the devices, so each device takes them all.
            batch, copies, shards = examples.map(self.devices.gather, batch), shards, 1
        if count >= total or not self._splitter.accepts(count // shards):
            return None
        # With `turn` itself, measuring at every fourth step could meet only one offset.
        offset = (turn.astype(jnp.uint32) * np.uint32(_GOLDEN) >> 16) % (total // count)
        starts = np.arange(count // shards, dtype=np.int64) * total // count
        places = starts.astype(np.int32) + offset.astype(jnp.int32)
        batch = examples.map(lambda a: self.devices.by_rows(jnp.asarray(a)[places]), batch)
        few = SplitBatch(self._analyser, self._whole_params, batch)
        few._copies = copies
        return few

    def like_parameters(self, leaves: Leaves) -> Leaves:
        """`leaves`, sharded like their parameters, and not like the factors that they meet."""
        if self.devices.mesh is None:
            return leaves
        return propagation.sharded_like(leaves, {i: self.params[i] for i in leaves})

    def share(self, forward: Forward) -> Array:
        """What this device's one part weighs in the means."""
        own = jnp.ones_like(forward.count) if self._plan.programs else forward.count
        return own * reciprocal(self.devices.sum(own)) if self._is_split else jnp.ones_like(own)

    def mean(self, of_part: Callable[[Forward], Means]) -> Means:
        """The weighted mean of a function of each part's forward pass."""
        return self.reduce(lambda forward, _: Totals(of_part(forward), None)).means

    def measure(self, of_part: Callable[[Forward, Index], Measurement]) -> EstimatorState:
        """The sums of the whole batch, from a measurement of each part and its number."""
        means, sums, _ = self.reduce(lambda *args: Totals(*of_part(*args)))
        if self._copies > 1:
            sums = jax.tree.map(lambda a: a / self._copies, sums)
        return Measurement(means, sums).state()

    def reduce(
        self, of_part: Callable[[Forward, Index], Totals[Means, Sums]]
    ) -> Totals[Means, Sums]:
        """Means, sums and aux from one forward pass over each part."""
        plan, dtype = self._plan, self.analysis.layout.dtype
        if not self._is_split:
            return of_part(self._forward(0, plan.size), 0)

        def part(index: Index, size: int) -> tuple[Any, Any]:
            forward = self._forward(index, size)
            found = of_part(forward, self.devices.index * plan.count + index)
            n = jnp.asarray(size, dtype) if plan.programs else forward.count
            means = jax.tree.map(lambda a: jnp.where(n > 0, n * a.astype(dtype), 0), found.means)
            return (n, means, found.sums), (forward.count, found.aux)

        totals, stacks = self._in_turn(part)
        count, means, sums = self.devices.sum(totals)
        return Totals(jax.tree.map(lambda a: a * reciprocal(count), means), sums, self._aux(stacks))

    def each(self, of_part: Callable[[Forward, Any], Array]) -> tuple[Array, Array]:
        """Joins one device's arrays [example, ...], and counts the loss values.

        `of_part` takes a forward pass and its part of the batch, and is linear in the loss.
        """
        plan = self._plan

        def part(index: Index, size: int) -> tuple[Any, Array]:
            forward = self._forward(index, size)
            found = of_part(forward, plan.part(self._batch, index, size))
            n = jnp.full_like(forward.count, size) if plan.programs else forward.count
            return (n, forward.count), found if plan.count == 1 else n * found

        (total, count), stacks = self._in_turn(part)
        if plan.count == 1:
            return stacks[0], count
        return jnp.concatenate([lax.collapse(a, 0, 2) for a in stacks]) * reciprocal(total), count

    def loss(self, params: Leaves) -> Array:
        """The returned scalar at other values of the trained leaves."""
        if not self._is_split:
            args = [
                params.get(*arg) for arg in enumerate(jax.tree.leaves((self._params, self._batch)))
            ]
            return run(self.analysis.program.original, args, quiet=self._before)[0][0]
        return self.mean(lambda f: f.run(f.analysis.program.original, params)[0][0])

    def weight(self, count: Array) -> Weight:
        """What this batch weighs among others. `count` is that of its loss values."""
        own = self._splitter.weight(self._params, self._batch)
        if own is None:
            return Weight(count, count)
        if not self.devices.axes or own is SUM:
            return own
        return Weight(*self.devices.sum(tuple(jnp.asarray(a, count.dtype) for a in own)))

    def _sum_data(self) -> dict[int, Array]:
        """The whole batch's sums that carry no derivative, such as that of a mask."""
        plan, programs = self._plan, self._plan.programs
        if not programs or all(programs[plan.size].pooling.trained):
            return {}

        def part(index: Index, size: int) -> tuple[Any, None]:
            return programs[size].data_sums(self._params, plan.part(self._batch, index, size)), None

        return self.devices.sum(self._in_turn(part)[0])

    def _part(self, index: Index, size: int) -> Any:
        batch, programs = self._plan.part(self._batch, index, size), self._plan.programs
        return Part(programs[size], batch, self._totals) if programs else batch

    def _forward(self, index: Index, size: int) -> Forward:
        if self.kept is not None:
            return self.kept
        batch = self._part(index, size)
        analysis, parts = self._analyser(self._params, batch), 1.0
        if self._plan.programs:
            parts = 1 / self._plan.programs[size].share
        elif self.devices.axes and uses_collectives(analysis.program.original):
            parts = self.devices.count
        forward = Forward(analysis, self._params, batch, self._quiet, parts)
        if self.devices.axes and self.analysis.pools_devices:
            # The loss has weighed the devices already.
            forward.count = self.devices.sum(forward.count) / self.devices.count
        return forward

    def _in_turn(self, part: Callable[[Index, int], tuple[Any, Any]]) -> tuple[Any, list[Any]]:
        """Adds up the first results of `part` over the micro-batches, and stacks the second."""
        plan, local = self._plan, self.devices.local
        if plan.count == 1:
            totals, each = part(0, plan.size)
            return totals, [each]
        whole, indices = jax.jit(lambda index: part(index, plan.size)), jnp.arange(plan.whole)

        def add(totals: Any, index: Array) -> tuple[Any, Any]:
            new, each = whole(index)
            return jax.tree.map(jnp.add, totals, local(new)), each

        shapes = jax.eval_shape(whole, indices[0])[0]
        zeros = local(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes))
        totals, each = lax.scan(add, zeros, indices)
        if not plan.rest:
            return totals, [each]
        new, last = part(plan.whole, plan.rest)
        stacks = [each, jax.tree.map(lambda a: jnp.asarray(a)[None], last)]
        return jax.tree.map(jnp.add, totals, local(new)), stacks

    def _aux(self, stacks: list[tuple[Array, Any]]) -> Any:
        counts, auxes = zip(*stacks)
        if self._plan.count == 1 or auxes[0] is None:
            return auxes[0]
        like, every = (
            jax.eval_shape(self.analysis.loss, self._params, self._batch)[1],
            jnp.concatenate(counts),
        )
        return merge(like, list(auxes), every * reciprocal(every.sum()))
