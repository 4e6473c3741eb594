"""The examples of one batch, each with the gradient of its own loss."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import reciprocal
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.passes import by_example, probes
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import times_weight
from kfac_tags.estimation.splitting.part import own_batch
from kfac_tags.kernels.reductions import total
from kfac_tags.tracer.tracing import can_compile


class ExampleLosses:
    """The examples of a forward pass.

    Attributes:
        cotangents: those of the batch's loss.
        faults: NaN for an example whose loss is not finite, and else 1.
    """

    def __init__(self, forward: Forward) -> None:
        self.forward, rows = forward, forward.analysis.examples
        for tag, subaxis, owner in zip(
            forward.analysis.tags, rows.of_loss, forward.analysis.owners
        ):
            if subaxis is None and owner is None and rows.count > 1:
                raise ValueError(
                    f"The values of the loss at {tag.line} belong to no example, so they have no "
                    "influence. Give them the batch axis, or write that term without a tag."
                )
        weights = forward.signed_weights
        self.cotangents = list(map(times_weight, weights, probes.gradients(forward)))
        values = (loss.family.values(loss.inputs, loss.targets) for loss in forward.losses)
        faults = [(weight != 0) & ~jnp.isfinite(a) for weight, a in zip(weights, values)]
        self.faults = jnp.where(by_example.totals(forward, faults) > 0, jnp.nan, 1)

    def alone(self, analyser: Analyser, params: Any) -> Array:
        """For each example, the factor from its share of this batch's loss to its loss alone.

        For a mean over `n` examples, that is `n`. With masks it differs from example to example.
        A graph keeps its share, so one with more nodes counts for more, as it does in training.
        """
        forward = self.forward
        batch = own_batch(forward.batch)
        splitter = analyser.splitter(params, batch)
        found, divisor = splitter.examples, splitter.divisor
        within = by_example.totals(forward, list(map(jnp.abs, forward.signed_weights)))
        if found.linked or any(forward.analysis.owners):
            is_sum = divisor is not None and divisor.kind == "nothing"
            return jnp.full_like(within, 1 if is_sum else (within > 0).sum())

        def weight(example: Array) -> Array:
            one = found.take(batch, example, 1)
            alone = Forward(analyser(params, one), params, one, without_effects=True)
            return total(map(jnp.abs, alone.signed_weights))

        if found.size == len(within) and can_compile(weight, jnp.zeros((), int)):
            weights = lax.map(weight, jnp.arange(found.size))
            return jnp.where(within > 0, weights * reciprocal(within), 0)
        # Examples that are no rows of the batch's arrays get the mean of their values.
        values = by_example.totals(forward, [a != 0 for a in forward.signed_weights])
        return forward.count * reciprocal(values)
