"""Weighs the values of a loss as the observations of a likelihood."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward


class Tally(NamedTuple):
    """What is averaged over the batches, as their losses are."""

    weights: Array  # [loss]: the sum of the weights of its values
    total: Array  # the weighted sum of all values, in units of the noises


class Counts(NamedTuple):
    """What is added up over the batches."""

    observations: Array  # [loss]
    logs: Array  # the sum of the logarithms of their noises


class Observations(NamedTuple):
    """Each loss value is one observation, and the weights of each loss have a mean of 1.

    Attributes:
        scales: [loss], which brings the losses' weights to a common mean over the whole stream.
        noises: the standard deviation of each output, if they differ.
        shift: a move of the parameters. The losses are then those of the linearised model there.
    """

    scales: Array
    noises: Array | None
    shift: Leaves | None = None

    def weigh(self, forward: Forward, unit: Any) -> tuple[Forward, Tally, Counts]:
        """`forward` with its loss values as observations, and their tally and their counts.

        `unit` is what the loss of `forward` weighs in its stream.
        """
        weights, relative, counts, losses = [], [], [], list(forward.losses)
        total = logs = jnp.zeros_like(forward.count)
        for i, changes in enumerate(forward.push(self.shift) if self.shift else ()):
            moved = tuple(map(jnp.add, losses[i].inputs, changes))
            losses[i] = dataclasses.replace(losses[i], inputs=moved)
        for i, tag in enumerate(forward.analysis.tags):
            # A likelihood has no negative weight.
            weight = jnp.where(forward.signed_weights[i] < 0, jnp.nan, losses[i].weight)
            weight *= self.scales[i]
            relative.append(unit * weight)
            weights.append(weight.sum())
            counts.append((weight != 0).sum(dtype=weight.dtype))
            if self.noises is not None:
                _check_outputs(self.noises.shape, weight.shape, tag.line)
                logs += jnp.where(weight == 0, 0, jnp.log(self.noises)).sum().astype(logs.dtype)
                weight /= self.noises.astype(weight.dtype) ** 2
            losses[i] = dataclasses.replace(losses[i], weight=weight)
            total += jnp.where(weight == 0, 0, losses[i].evaluate()).sum()
        signed = [loss.weight for loss in losses]
        weighed = forward.replace(losses=losses, signed_weights=signed, relative_weights=relative)
        return weighed, Tally(jnp.stack(weights), total), Counts(jnp.stack(counts), logs)


def _check_outputs(noises: tuple[int, ...], values: tuple[int, ...], line: str) -> None:
    last = zip(reversed(noises), reversed(values))
    if len(noises) >= len(values) or any(n not in (1, m) for n, m in last):
        raise ValueError(
            f"The noise at {here()} has the shape {noises}, and the squared errors at {line} have "
            f"{values}. Pass one noise for each output, which are the last axes of those."
        )
