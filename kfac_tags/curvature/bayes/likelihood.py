"""Reads a loss on a data set as the negative log-likelihood of its observations."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import reciprocal
from kfac_tags.curvature.bayes.linearised import BY_BLOCKS, Linearised
from kfac_tags.curvature.fitting import Fitting
from kfac_tags.curvature.observations import Noises, Observations
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import Options, Purpose
from kfac_tags.estimation.splitting.streams import Stream


@dataclasses.dataclass(frozen=True, eq=False)
class Likelihood:
    """The loss of a posterior, with the options of its fit.

    It is part of the posterior's structure, so one that is restored into a target has it too.
    """

    loss: Callable[..., Any]
    options: Options
    by_term: bool = False  # whether each of its squared errors has a noise of its own

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Likelihood) and other.loss is self.loss
        return is_alike and repr(other) == repr(self)  # An option may hold arrays.

    def __hash__(self) -> int:
        return id(self.loss)

    def __repr__(self) -> str:
        return f"Likelihood({self.options}, by_term={self.by_term})"

    def analyser(self, method: str | None = None) -> Analyser:
        """One that reports fallbacks if `method` has blocks."""
        return Analyser(self.loss, self.options, method in BY_BLOCKS, Purpose.LIKELIHOOD)

    def observed(self, noises: Array | None) -> Noises:
        """A posterior's `noises`, in the form that `Observations` takes."""
        return tuple(noises) if self.by_term and noises is not None else noises

    def on(
        self, caller: str, params: Any, batches: Iterable[Any], noises: Array | None
    ) -> Linearised:
        """The model that is linearised at `params`, on `batches`."""
        stream = Stream(caller, analyser := self.analyser(), params, batches, False)
        return linearise(analyser, params, stream, self.observed(noises), "kfac", None)


def linearise(
    analyser: Analyser,
    params: Any,
    stream: Stream,
    noises: Noises,
    method: str | None,
    key: Array | None,
) -> Linearised:
    """Reads `stream` for the weights of its observations, and for the blocks of a `method`."""
    analysis, stream.reads_again = analyser.for_batch(params, stream.first), True
    fitting = Fitting(analyser, params, stream, key)
    observations = Observations(jnp.ones(len(analysis.tags), analysis.layout.dtype), noises)
    if len(analysis.tags) > 1:
        found, counts = fitting.tally(observations)
        # A term's own noise takes the place of the factor that the loss has given it.
        sizes = counts.observations if isinstance(noises, tuple) else counts.sizes
        scales = sizes * reciprocal(found.weights * sizes.sum())
        observations = observations._replace(scales=scales)
    first = fitting("ekfac" if method == "ekfac" else "kfac", observations)
    return Linearised(fitting, observations, first, jax.random.key(0) if key is None else key)
