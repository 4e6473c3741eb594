"""Adds up what the batches of a stream give, as the one batch that holds them all would."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.devices import Devices
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.splitting.divisors import Weight
from kfac_tags.estimation.splitting.parts import Parts, Whole
from kfac_tags.estimation.splitting.streams import Stream


class Weighted(NamedTuple):
    """The results of some batches. Those of more batches add up, field by field."""

    weight: Array  # what the means are still to be divided by; 0 if they are not
    means: Any  # times each batch's weight
    sums: Any

    @classmethod
    def of(cls, weight: Weight, means: Any, sums: Any, dtype: Any) -> "Weighted":
        """The results of one batch."""
        own, total = (jnp.asarray(a, dtype) for a in weight)
        scaled = jax.tree.map(lambda a: jnp.where(own == 0, 0, own * a.astype(dtype)), means)
        return cls(total, scaled, sums)

    @property
    def divisor(self) -> Array:
        return jnp.where(self.weight == 0, 1, self.weight)

    @jax.jit
    def mean(self) -> Any:
        """The means of all the batches as one."""
        return jax.tree.map(lambda a: a / self.divisor, self.means)


@functools.partial(jax.jit, donate_argnums=0)
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


class Joining:
    """Sums over streams for one loss.

    Args:
        with_penalty: whether the results include the terms that no example enters.
    """

    def __init__(self, analyser: Analyser, with_penalty: bool = False) -> None:
        self._analyser, self._with_penalty = analyser, with_penalty

        def of_round(params: Any, batch: Any, whole: Whole, number: int) -> Any:
            return Parts(analyser, params, batch, whole).round(number)

        self._of_round = meshes.compiled(of_round, static=(3,))

    def needs_totals(self, params: Any, batch: Any) -> bool:
        """Whether batches like this one can be weighed only after a pass over all of them."""
        divisor = self._analyser.splitter(params, batch).divisor
        if divisor is None:
            return False
        return divisor.kind == "several" or (self._with_penalty and divisor.scales_penalty)

    def whole(self, params: Any, stream: Stream) -> Whole:
        """What the batches need to know of each other."""
        if not self.needs_totals(params, stream.first):
            return Whole()
        stream.reads_again, splitter = True, functools.partial(self._analyser.splitter, params)
        shards = Devices.of(self._analyser.options.axis_name, params, stream.first).shards
        sizes = [splitter(batch).examples.size * shards for batch in stream]
        if len(sizes) == 1:
            return Whole()
        whole = Whole(sum(sizes))
        plan = splitter(stream.first).plan(shards, whole.examples)
        rounds = plan.programs[plan.size].scalar.separation.rounds if plan.programs else []

        def of_batch(known: Whole, round_: int, _: int, batch: Any) -> Any:
            return self._of_round(params, batch, known, round_)

        for number in range(len(rounds)):
            found = self._total(params, stream, functools.partial(of_batch, whole, number))
            whole = Whole(whole.examples, whole.totals | found)
        return whole

    def add_up(
        self, params: Any, stream: Stream, of_batch: Callable[[int, Any], Weighted]
    ) -> Weighted:
        """The sum of the results of the numbered batches, of which it holds one at a time."""
        found: Weighted = self._total(params, stream, of_batch)
        divisor = self._analyser.splitter(params, stream.first).divisor
        if divisor is None or divisor.kind != "total" or self.needs_totals(params, stream.first):
            return found
        return found._replace(weight=divisor.of_total(found.weight))

    def _total(self, params: Any, stream: Stream, of_batch: Callable[..., Any]) -> Any:
        total = None
        for number, batch in enumerate(stream):
            if number:
                own, first = (self._analyser.splitter(params, a) for a in (batch, stream.first))
                own.check_joins(first, self.needs_totals(params, batch))
            # This batch was loaded while the device worked. Waiting now keeps its queue short.
            jax.block_until_ready(total)
            total = _add(total, of_batch(number, batch)) if number else of_batch(number, batch)
        return total
