"""Runs a model on every part of a batch, in micro-batches and on devices, and adds up."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import devices
from kfac_tags.blocks.factors import reciprocal
from kfac_tags.estimation import micro_batches
from kfac_tags.estimation.analyser import Models
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.tracer.interpreter import run


class Found(NamedTuple):
    """What one part gives, or all of them."""

    means: Any = None  # a part weighs as many as it has loss values of non-zero weight
    sums: Any = None
    aux: Any = None  # it stays on its device


class Passes:
    """One batch at one value of the parameters.

    Attributes:
        params: the trained leaves, which are the same on all devices.
    """

    def __init__(self, models: Models, params: Any, batch: Any) -> None:
        options, self._models = models.options, models
        self.devices = devices.Devices.of(options.axis_name, params, batch)
        self._params = self.devices.local(params)
        self._split = micro_batches.Split(batch, options.micro_batch_size, options.unsplit)
        first = batch if self._split.count == 1 else self._split.part(0, self._split.size)
        self.model, leaves = models(self._params, first), jax.tree.leaves(params)
        self.params: Leaves = {i: jnp.asarray(leaves[i]) for i in self.model.params}
        self.kept: Forward | None = None

    def keeping(self) -> "Passes":
        """The same, with the forward pass run now and kept. Micro-batches cannot keep theirs."""
        passes = copy.copy(self)
        passes.kept = self._forward(self._split.batch) if self._split.count == 1 else None
        return passes

    @property
    def count(self) -> int:
        """The number of parts."""
        return self._split.count * (self.devices.count if self.devices.axes else 1)

    def _forward(self, batch: Any) -> Forward:
        if self.kept is not None:
            return self.kept
        forward = Forward(self._models(self._params, batch), self._params, batch)
        if self.devices.axes and self.model.pools_devices:
            # The loss has weighed the devices already.
            forward.count = self.devices.sum(forward.count) / self.devices.count
        return forward

    def over(self, look: Callable[[Forward, Array | int], Found]) -> Found:
        """Calls `look` with the forward pass and the number of each part."""
        split, dtype = self._split, self.model.layout.dtype
        if self.count == 1 and not self.devices.axes:
            return look(self._forward(split.batch), 0)

        def part(index: Array | int, size: int) -> tuple[Any, Any]:
            batch = split.part(index, size) if split.count > 1 else split.batch
            forward = self._forward(batch)
            found, n = look(forward, self.devices.index * split.count + index), forward.count
            means = jax.tree.map(lambda a: jnp.where(n > 0, n * a.astype(dtype), 0), found.means)
            return self.devices.local((n, means, found.sums)), (n, found.aux)

        if split.count > 1:
            totals, aux = self._in_turn(part)
        else:
            totals, (_, aux) = part(0, 0)
        count, means, sums = self.devices.sum(totals)
        return Found(jax.tree.map(lambda a: a * reciprocal(count), means), sums, aux)

    def _in_turn(self, part: Callable[[Array | int, int], tuple[Any, Any]]) -> tuple[Any, Any]:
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
        like = jax.eval_shape(self.model.loss, self._params, split.batch)[1]
        shares = jnp.concatenate(counts) * reciprocal(totals[0])
        return totals, micro_batches.merge(like, list(auxes), shares)

    def loss(self, params: Leaves) -> Array:
        """The returned scalar at other values of the trained leaves."""
        if self.count == 1 and not self.devices.axes:
            args = enumerate(jax.tree.leaves((self._params, self._split.batch)))
            return run(self.model.original, [params.get(i, arg) for i, arg in args])[0][0]
        return self.over(lambda f, _: Found(f.run(f.model.original, params)[0][0])).means
