"""The gradient of each query, in the eigenbasis of the curvature."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.curvature.scoring.examples import ExampleLosses
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import LossFunction
from kfac_tags.estimation.passes import by_example
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.example_rows import ExampleRows
from kfac_tags.estimation.per_example.squares import Bases, Parts, coordinates
from kfac_tags.tracer.tracing import can_compile

Gradient = Callable[[Array], Parts]  # takes the number of a query


class Queries:
    """The examples of `batch`, under `loss`, or else under the training loss."""

    def __init__(
        self, analyser: Analyser, params: Any, batch: Any, loss: LossFunction | None
    ) -> None:
        self._params, self._batch, self._has_own_loss = params, batch, loss is not None
        if loss is not None:
            options = dataclasses.replace(analyser.options, has_aux=False)
            analyser = Analyser(_as_scalar(loss), options)
        self._analyser, self._splitter = analyser, analyser.splitter(params, batch)
        if loss is None:
            self.count = analyser(params, batch).examples.count
        else:
            self.count = max(self._splitter.examples.size, 1)

    def gradient(self, layout: Layout, bases: Bases, wanted: int) -> Gradient:
        """Gives the gradient of one query's loss as a batch of one. `wanted` are asked for."""
        if self._has_own_loss:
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
        examples, rows = ExampleLosses(forward), ExampleRows(forward, layout)
        sizes = examples.alone(analyser, params) * examples.faults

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
        leaves, tree = jax.tree.flatten(self._params)
        one = self._splitter.examples.take(self._batch, query, 1)

        def scalar(chosen: Leaves) -> Array:
            every = [chosen.get(*pair) for pair in enumerate(leaves)]
            return self._analyser.loss(jax.tree.unflatten(tree, every), one)

        value, grads = jax.value_and_grad(scalar)({i: leaves[i] for i in layout.trained})
        return {i: jnp.where(jnp.isfinite(value), a, jnp.nan) for i, a in grads.items()}


def _as_scalar(loss: Callable[..., Any]) -> Callable[..., Array]:
    """`loss` without any `aux`."""

    @functools.wraps(loss)
    def scalar(*args: Any) -> Array:
        result = loss(*args)
        return jnp.sum(result[0] if isinstance(result, tuple | list) else result)

    return scalar
