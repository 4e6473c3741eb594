"""Weighs the values of a loss as the observations of a likelihood."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.graph_matcher.facts import is_inferred
from kfac_tags.graph_matcher.losses.reductions import Reductions
from kfac_tags.tags.families import Loss
from kfac_tags.tracer.graph import Node
from kfac_tags.tracer.products import read_loss
from kfac_tags.tracer.running.interpreter import zero_taps

Noises = Array | tuple[Array, ...] | None


class Tally(NamedTuple):
    """What is averaged over the batches, as their losses are."""

    weights: Array  # [loss]: the sum of the weights of its values
    totals: Array  # [loss]: the weighted sum of its values, in units of the noises


class Counts(NamedTuple):
    """What is added up over the batches."""

    observations: Array  # [loss]
    logs: Array  # the sum of the logarithms of their noises
    sizes: Any = None  # [loss]: the sum of the observations' weights, without any mean or ½


class Observations(NamedTuple):
    """Each loss value is one observation, with the weight that the loss gives it before any mean.

    Attributes:
        scales: [loss], which takes out of each loss what its own reduction has divided it by.
        noises: the standard deviation of each output if they differ, or a tuple of each loss's.
        shift: a move of the parameters. The losses are then those of the linearised model there.
    """

    scales: Array
    noises: Noises
    shift: Leaves | None = None

    def weigh(self, forward: Forward, unit: Any) -> tuple[Forward, Tally, Counts]:
        """`forward` with its loss values as observations, and their tally and their counts.

        `unit` is what the loss of `forward` weighs in its stream.
        """
        weights, relative, counts, totals, losses = [], [], [], [], list(forward.losses)
        logs = jnp.zeros_like(forward.count)
        for i, changes in enumerate(forward.push(self.shift) if self.shift else ()):
            moved = tuple(map(jnp.add, losses[i].inputs, changes))
            losses[i] = dataclasses.replace(losses[i], inputs=moved)
        for i, tag in enumerate(forward.analysis.tags):
            weight = losses[i].weight * self.scales[i]
            relative.append(unit * weight)
            weights.append(weight.sum())
            counts.append((weight != 0).sum(dtype=weight.dtype))
            noises = self.noises[i] if isinstance(self.noises, tuple) else self.noises
            if noises is not None:
                _check_outputs(noises.shape, weight.shape, tag.line)
                logs += jnp.where(weight == 0, 0, jnp.log(noises)).sum().astype(logs.dtype)
                weight /= noises.astype(weight.dtype) ** 2
            losses[i] = dataclasses.replace(losses[i], weight=weight)
            totals.append(jnp.where(weight == 0, 0, losses[i].evaluate()).sum())
        signed = [loss.weight for loss in losses]
        weighed = forward.replace(losses=losses, signed_weights=signed, relative_weights=relative)
        tally = Tally(jnp.stack(weights), jnp.stack(totals))
        return weighed, tally, Counts(jnp.stack(counts), logs)


def sizes(forward: Forward) -> Array:
    """For each loss, the sum of the weights of its values if they were simply added up."""
    analysis = forward.analysis
    found = Reductions(analysis.graph, analysis.tags, analysis.match.facts)
    ends = [tag.outputs[0] for tag in analysis.tags if is_inferred(tag)]

    def scalar(taps: list[Array]) -> Array:
        changes = {"operands": found.operands, "applies": found.applies}
        return forward.scalar(analysis.graph, forward.params, taps=dict(zip(ends, taps)), **changes)

    inferred = dict(zip(ends, jax.grad(scalar)(zero_taps(ends)) if ends else ()))

    def size(tag: Node, loss: Loss, is_halved: bool) -> Array:
        # A number that a tag is given as its weight scales the mean, and an array holds weights.
        given = read_loss(tag, forward.values).weight
        weight = inferred.get(tag.outputs[0], given if jnp.ndim(given) else 1)
        weight = jnp.where(loss.weight == 0, 0, jnp.abs(weight)).astype(loss.weight.dtype)
        return (1 + is_halved) * weight.sum()

    return jnp.stack(list(map(size, analysis.tags, forward.losses, found.halved)))


def _check_outputs(noises: tuple[int, ...], values: tuple[int, ...], line: str) -> None:
    last = zip(reversed(noises), reversed(values))
    if 0 < len(noises) >= len(values) or any(n not in (1, m) for n, m in last):
        raise ValueError(
            f"The noise at {here()} has the shape {noises}, and the squared errors at {line} have "
            f"{values}. Pass one noise for each output, which are the last axes of those."
        )
