"""Runs the model on every part of a batch, in micro-batches and on devices, and adds up."""

import copy
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import devices
from kfac_tags._base.numerics import reciprocal
from kfac_tags.estimation import micro_batches
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.tracer.interpreter import run

Means = TypeVar("Means")
Sums = TypeVar("Sums")
Index = Array | int  # the number of a part among those of all devices


class Totals(NamedTuple, Generic[Means, Sums]):
    """What one part of a batch gives, or all of them. Each field is a pytree of arrays."""

    means: Means  # averaged; a part weighs as many as it has loss values of non-zero weight
    sums: Sums  # added
    aux: chex.ArrayTree | None = None  # put together from micro-batches; it stays on its device


class SplitBatch:
    """One batch at one value of the parameters, split over devices and into micro-batches.

    Attributes:
        params: the trained leaves, which are the same on all devices.
        kept: the forward pass, if `keeping` could run it ahead.
    """

    def __init__(self, analyser: Analyser, params: chex.ArrayTree, batch: chex.ArrayTree) -> None:
        options, self._analyser = analyser.options, analyser
        self.devices = devices.Devices.of(options.axis_name, params, batch)
        self._params = self.devices.local(params)
        self._split = micro_batches.Split(batch, options.micro_batch_size, options.unsplit)
        first = batch if self._split.count == 1 else self._split.part(0, self._split.size)
        self.analysis, leaves = analyser(self._params, first), jax.tree.leaves(params)
        self.params: Leaves = {i: jnp.asarray(leaves[i]) for i in self.analysis.params}
        self.kept: Forward | None = None

    def keeping(self) -> "SplitBatch":
        """The same, with the forward pass run now and kept. Micro-batches cannot keep theirs."""
        batch = copy.copy(self)
        batch.kept = self._forward(self._split.batch) if self._split.count == 1 else None
        return batch

    @property
    def count(self) -> int:
        """The number of parts."""
        return self._split.count * (self.devices.count if self.devices.axes else 1)

    def mean(self, of_part: Callable[[Forward], Means]) -> Means:
        """The weighted mean of a function of each part's forward pass."""
        return self.reduce(lambda forward, _: Totals(of_part(forward), None)).means

    def sum(self, of_part: Callable[[Forward, Index], Sums]) -> Sums:
        """The sum of a function of each part's forward pass and number."""
        return self.reduce(lambda forward, index: Totals(None, of_part(forward, index))).sums

    def reduce(
        self, of_part: Callable[[Forward, Index], Totals[Means, Sums]]
    ) -> Totals[Means, Sums]:
        """Means, sums and aux from one forward pass over each part."""
        split, dtype = self._split, self.analysis.layout.dtype
        if self.count == 1 and not self.devices.axes:
            return of_part(self._forward(split.batch), 0)

        def part(index: Index, size: int) -> tuple[Any, Any]:
            batch = split.part(index, size) if split.count > 1 else split.batch
            forward = self._forward(batch)
            found, n = of_part(forward, self.devices.index * split.count + index), forward.count
            means = jax.tree.map(lambda a: jnp.where(n > 0, n * a.astype(dtype), 0), found.means)
            return self.devices.local((n, means, found.sums)), (n, found.aux)

        if split.count > 1:
            totals, aux = self._in_turn(part)
        else:
            totals, (_, aux) = part(0, 0)
        count, means, sums = self.devices.sum(totals)
        return Totals(jax.tree.map(lambda a: a * reciprocal(count), means), sums, aux)

    def loss(self, params: Leaves) -> Array:
        """The returned scalar at other values of the trained leaves."""
        if self.count == 1 and not self.devices.axes:
            args = enumerate(jax.tree.leaves((self._params, self._split.batch)))
            return run(self.analysis.program.original, [params.get(*arg) for arg in args])[0][0]
        return self.mean(lambda f: f.run(f.analysis.program.original, params)[0][0])

    def _forward(self, batch: chex.ArrayTree) -> Forward:
        if self.kept is not None:
            return self.kept
        forward = Forward(self._analyser(self._params, batch), self._params, batch)
        if self.devices.axes and self.analysis.pools_devices:
            # The loss has weighed the devices already.
            forward.count = self.devices.sum(forward.count) / self.devices.count
        return forward

    def _in_turn(self, part: Callable[[Index, int], tuple[Any, Any]]) -> tuple[Any, Any]:
        """Adds up the first results of `part` over the micro-batches, and merges their aux."""
        split = self._split
        whole = jax.jit(lambda index: part(index, split.size))
        indices = jnp.arange(split.whole)

        def add(totals: Any, index: Array) -> tuple[Any, Any]:
            new, each = whole(index)
            return jax.tree.map(jnp.add, totals, new), each

        shapes = jax.eval_shape(whole, indices[0])[0]
        zeros = self.devices.local(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes))
        totals, each = lax.scan(add, zeros, indices)
        stacks = [each]
        if split.rest:
            new, each = part(split.whole, split.rest)
            totals = jax.tree.map(jnp.add, totals, new)
            stacks.append(jax.tree.map(lambda a: jnp.asarray(a)[None], each))
        counts, auxes = zip(*stacks)
        if auxes[0] is None:
            return totals, None
        like = jax.eval_shape(self.analysis.loss, self._params, split.batch)[1]
        shares = jnp.concatenate(counts) * reciprocal(totals[0])
        return totals, micro_batches.merge(like, list(auxes), shares)
