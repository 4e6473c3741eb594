"""Runs the model on every part of a batch, in micro-batches and on devices, and adds up."""

import copy
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import propagation
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting.divisors import Weight
from kfac_tags.estimation.splitting.independent_aux import merge
from kfac_tags.estimation.splitting.parts import Index, Parts, Whole
from kfac_tags.estimation.splitting.separability import uses_collectives
from kfac_tags.tracer.running import effects
from kfac_tags.tracer.running.interpreter import run

Means = TypeVar("Means")
Sums = TypeVar("Sums")
_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio, whose multiples are evenly spread


class Totals(NamedTuple, Generic[Means, Sums]):
    """What one part of a batch gives, or all of them. Each field is a pytree of arrays."""

    means: Means  # averaged, so that the mean of the parts' losses is the batch's
    sums: Sums  # added
    aux: chex.ArrayTree | None = None  # put together from micro-batches; it stays on its device


class SplitBatch:
    """One batch at one value of the parameters, split over devices and into micro-batches.

    Args:
        whole, as_written: as in `Parts`. A part that has the loss as it is written weighs as
            many as its loss values.

    Attributes:
        params: the trained leaves, which are the same on all devices.
        kept: the forward pass, if `keeping` could run it ahead.
    """

    def __init__(
        self,
        analyser: Analyser,
        params: chex.ArrayTree,
        batch: chex.ArrayTree,
        whole: Whole | None = None,
        as_written: bool = False,
    ) -> None:
        self._parts = parts = Parts(analyser, params, batch, whole, as_written)
        self._analyser, self.devices, self._plan = analyser, parts.devices, parts.plan
        first, leaves = parts.part(0, self._plan.size), jax.tree.leaves(params)
        self.analysis = analyser(parts.params, first)
        self.params: Leaves = {i: jnp.asarray(leaves[i]) for i in self.analysis.params}
        self.kept: Forward | None = None
        self._whole_params, self._without_effects, self._copies = params, True, 1
        self._before = effects.snapshot(self.analysis.original, jax.tree.leaves((params, batch)))

    def with_effects(self) -> "SplitBatch":
        """A copy whose forward passes run the loss's side effects. A step uses it only once."""
        batch = copy.copy(self)
        batch._without_effects = False
        return batch

    def keeping(self, with_effects: bool = True) -> "SplitBatch":
        """A copy that runs its forward pass now, so that all later passes share it.

        With micro-batches, nothing can be kept, and each later pass runs the model again.
        """
        batch = copy.copy(self)
        if self._plan.count == 1:
            batch.kept = (self.with_effects() if with_effects else self).first()
        return batch

    @property
    def is_separable(self) -> bool:
        """Whether some of the examples can stand for all of them."""
        splitter = self._parts.splitter
        return splitter.is_separable and not splitter.exchanges

    def in_micro_batches(self, count: int) -> "SplitBatch":
        """The batch in `count` micro-batches, if it is whole so far and its loss allows that."""
        parts = self._parts
        if parts.is_split or self.devices.mesh is not None or not self.is_separable:
            return self
        analyser = self._analyser.with_micro_batches(math.ceil(parts.examples / count))
        try:
            return SplitBatch(analyser, self._whole_params, parts.batch)
        except ValueError:  # Its `aux` may not split.
            return self

    def sketch(self, share: float, key: Array, params: Leaves) -> "SplitBatch":
        """A random `share` of the examples at other `params`, whose loss stands for the batch's."""
        parts, size = self._parts, self._plan.size
        examples = parts.splitter.examples
        count = max(math.ceil(share * examples.size), 2)
        count -= count % size if 0 < size < count else 0
        # One from each of equal strata. Evenly spaced ones could fall into step with a grid.
        edges = np.arange(count + 1) * examples.size // count
        chosen = jax.random.randint(key, (count,), edges[:-1], edges[1:])
        leaves, tree = jax.tree.flatten(self._whole_params)
        moved = jax.tree.unflatten(tree, [params.get(*pair) for pair in enumerate(leaves)])
        batch = examples.map(lambda a: a[chosen], parts.batch)
        return SplitBatch(self._analyser, moved, batch, parts.as_whole())

    @property
    def count(self) -> int:
        """The number of parts."""
        return self._plan.count * self._parts.shards

    @property
    def part_size(self) -> int:
        """The examples that `analysis` is of."""
        return self._plan.size or self._parts.splitter.examples.size

    def subsample(self, count: int, turn: Array) -> "SplitBatch | None":
        """`count` evenly spaced examples of all devices, which move on at each `turn`.

        It is None if that is no less than the batch, or if the loss fits only the whole batch.
        """
        splitter, shards, total = self._parts.splitter, self._parts.shards, self._parts.examples
        examples, batch, copies = splitter.examples, self._parts.batch, 1
        if count % shards:
            # The examples do not lie evenly on the devices, so each device takes them all.
            batch, copies, shards = examples.map(self.devices.gather, batch), shards, 1
        if count >= total or not splitter.accepts(count // shards):
            return None
        # With `turn` itself, measuring at every fourth step could meet only one offset.
        offset = (turn.astype(jnp.uint32) * np.uint32(_GOLDEN) >> 16) % (total // count)
        starts = np.arange(count // shards, dtype=np.int64) * total // count
        places = starts.astype(np.int32) + offset.astype(jnp.int32)
        batch = examples.map(lambda a: self.devices.by_rows(a[places]), batch)
        few = SplitBatch(self._analyser, self._whole_params, batch)
        few._copies = copies
        return few

    def like_parameters(self, leaves: Leaves) -> Leaves:
        """`leaves`, sharded like their parameters, and not like the factors that they meet."""
        if self.devices.mesh is None:
            return leaves
        return propagation.sharded_like(leaves, {i: self.params[i] for i in leaves})

    def mass(self, forward: Forward) -> Array:
        """What a part weighs in the means, before they are divided by the sum over all parts."""
        if not self._parts.is_split:
            return jnp.ones_like(forward.count)
        return jnp.full_like(forward.count, forward.share) if self._plan.programs else forward.count

    def first(self) -> Forward:
        """The forward pass of this device's first part."""
        return self._forward(0, self._plan.size)

    def in_turn(self, of_part: Callable[[Forward, Index], tuple[Sums, Any]]) -> tuple[Sums, Any]:
        """Adds up the first results of this device's parts, and concatenates the second."""
        sums, stacks = self._parts.in_turn(lambda i, size: of_part(self._forward(i, size), i))
        if self._plan.count == 1:
            return sums, stacks[0]
        return sums, jax.tree.map(
            lambda *runs: jnp.concatenate([lax.collapse(a, 0, 2) for a in runs]), *stacks
        )

    @property
    def has_equal_parts(self) -> bool:
        """Whether the last micro-batch is as large as the others."""
        return self._plan.count == 1 or not self._plan.rest

    def weight(self, count: Array) -> Weight:
        """What this batch weighs in a stream. `count` is that of its loss values."""
        return self._parts.weight(count, self.analysis.layout.dtype)

    def unit(self, forward: Forward) -> Any:
        """The weight of a part's loss in its stream, before the division by all weights."""
        if self._parts.is_split and not self._plan.programs:
            return forward.count
        return self.weight(forward.count).of_batch * forward.share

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
        if not self._parts.is_split:
            return of_part(self._forward(0, plan.size), 0)

        def part(index: Index, size: int) -> tuple[Any, Any]:
            forward = self._forward(index, size)
            found = of_part(forward, self.devices.index * plan.count + index)
            n = self.mass(forward)
            means = jax.tree.map(lambda a: jnp.where(n > 0, n * a.astype(dtype), 0), found.means)
            return (n, means, found.sums), (forward.count, found.aux)

        totals, stacks = self._parts.in_turn(part)
        count, means, sums = self.devices.sum(totals)
        return Totals(jax.tree.map(lambda a: a * reciprocal(count), means), sums, self._aux(stacks))

    def each(self, of_part: Callable[[Forward], Array]) -> tuple[Array, Array]:
        """Joins one device's arrays [example, ...], and counts the loss values.

        `of_part` must be linear in the loss.
        """

        def part(forward: Forward, _: Index) -> tuple[Any, Array]:
            mass = self.mass(forward)
            return (mass, forward.count), mass * of_part(forward)

        (total, count), found = self.in_turn(part)
        return found * reciprocal(total), count

    def loss(self, params: Leaves) -> Array:
        """The returned scalar at other values of the trained leaves."""
        if not self._parts.is_split:
            given = jax.tree.leaves((self._parts.params, self._parts.part(0, self._plan.size)))
            args = [params.get(*arg) for arg in enumerate(given)]
            return run(self.analysis.original, args, without_effects=self._before)[0][0]
        return self.mean(lambda f: f.run(f.analysis.original, params)[0][0])

    def _forward(self, index: Index, size: int) -> Forward:
        if self.kept is not None:
            return self.kept
        params, batch = self._parts.params, self._parts.part(index, size)
        analysis, parts, share = self._analyser(params, batch), 1.0, 1.0
        if self._plan.programs:
            parts, share = 1 / self._plan.programs[size].share, size / self._parts.examples
        elif self.devices.axes and uses_collectives(analysis.original):
            parts = self.devices.count
        forward = Forward(analysis, params, batch, self._without_effects, parts, share)
        if not (self.devices.axes and self.analysis.sums_over_devices):
            return forward
        # The loss has weighed the devices already.
        return forward.replace(count=self.devices.sum(forward.count) / self.devices.count)

    def _aux(self, stacks: list[tuple[Array, Any]]) -> Any:
        counts, auxes = zip(*stacks)
        if self._plan.count == 1 or auxes[0] is None:
            return auxes[0]
        if self._plan.programs:
            return self._parts.whole_aux(list(auxes))
        like = jax.eval_shape(self.analysis.loss, self._parts.params, self._parts.batch)[1]
        every = jnp.concatenate(counts)
        return merge(like, list(auxes), every * reciprocal(every.sum()))
