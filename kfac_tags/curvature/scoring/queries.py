"""The gradient of each query, in the eigenbasis of the curvature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.curvature.scoring.examples import Examples
from kfac_tags.estimation.analysis.analyser import Analyser
from kfac_tags.estimation.options import LossFunction
from kfac_tags.estimation.passes import by_example
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.example_rows import ExampleRows
from kfac_tags.estimation.per_example.squares import Bases, Parts, coordinates
from kfac_tags.estimation.splitting.splitter import Splitter
from kfac_tags.tracer.tracing import can_compile

Gradient = Callable[[Array], Parts]  # takes the number of a query


class Queries:
    """The examples of `batch`, under `loss`, or else under the training loss."""

    def __init__(
        self, analyser: Analyser, params: Any, batch: Any, loss: LossFunction | None
    ) -> None:
        self._analyser, self._params, self._batch, self._loss = analyser, params, batch, loss
        if loss is None:
            self._splitter = analyser.splitter(params, batch)
            self.count = analyser(params, batch).batch_axes.examples.count
        else:
            self._splitter = Splitter(loss, analyser.options, params, batch)
            self.count = max(self._splitter.examples.size, 1)

    def gradient(self, layout: Layout, bases: Bases, wanted: int) -> Gradient:
        """Gives the gradient of one query's loss as a batch of one. `wanted` are asked for."""
        if self._loss is not None:
            return lambda query: coordinates(layout, bases, self._of_scalar(layout, query))
        found, most = self._splitter.examples, self._analyser.options.micro_batch_size

        def alone(query: Array) -> Parts:
            return self._in_batch(layout, bases, found.take(self._batch, query, 1))(0 * query)

        spares_work = self.count > min(wanted, most or wanted) and found.size == self.count
        if spares_work and self._splitter.is_separable and can_compile(alone, jnp.array(0)):
            return alone
        return self._in_batch(layout, bases, self._batch)

    def _in_batch(self, layout: Layout, bases: Bases, batch: Any) -> Gradient:
        analyser, params = self._analyser, self._params
        forward = Forward(analyser(params, batch), params, batch, without_effects=True)
        examples, rows = Examples(forward), ExampleRows(forward, layout)
        sizes = examples.alone(analyser, params, batch) * examples.faults

        def by_own_pass(query: Array) -> Parts:
            found = forward.pull(by_example.only(forward, examples.cotangents, query))[0]
            return coordinates(layout, bases, {i: sizes[query] * a for i, a in found.items()})

        if not rows.is_complete:
            return by_own_pass
        sites = forward.pull(examples.cotangents)[1]
        every = {b.name: rows.read(b, sites) for b in layout.blocks}, rows.of_leaves(sites)

        def by_rows(query: Array) -> Parts:
            pairs, leaves = jax.tree.map(lambda a: a[query], every)
            parts = layout.named(leaves) | {
                b.name: rows.in_basis(b, pairs[b.name], Kronecker.of(bases[b.name]))
                for b in layout.blocks
            }
            return {name: sizes[query] * a for name, a in parts.items()}

        return by_rows

    def _of_scalar(self, layout: Layout, query: Array) -> Leaves:
        (leaves, tree), loss = jax.tree.flatten(self._params), self._loss
        one = self._splitter.examples.take(self._batch, query, 1)
        assert loss is not None

        def scalar(chosen: Leaves) -> Array:
            every = [chosen.get(*pair) for pair in enumerate(leaves)]
            result = loss(jax.tree.unflatten(tree, every), one)
            return result[0] if isinstance(result, tuple | list) else result

        value, grads = jax.value_and_grad(scalar)({i: leaves[i] for i in layout.trained})
        return {i: jnp.where(jnp.isfinite(value), a, jnp.nan) for i, a in grads.items()}
