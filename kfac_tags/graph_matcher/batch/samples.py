"""Where the samples of each loss lie in the layers, so that one pass gives each one's gradient."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from kfac_tags.graph_matcher.batch.axes import Subaxis
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tracer.graph import Var

SINGLE = Subaxis(0, 1, 1)  # all is one sample
# For each use that a loss's input depends on: where a subaxis of that input lies in its rows.
Places = dict[Use, Subaxis | None]


@dataclasses.dataclass(frozen=True)
class Samples:
    """Unlike the examples of a batch, these are each loss's own, as a PINN has two sets of points.

    Attributes:
        of_input: for each input of a loss, the subaxis that counts its samples.
        reached: the uses that each input depends on.
        of_use: where the samples lie in the rows of each use in which no row mixes them.
    """

    of_input: dict[Var, Subaxis]
    reached: dict[Var, set[Use]]
    of_use: dict[Use, Subaxis]

    def are_apart(self, uses: Iterable[Use]) -> bool:
        """Whether each row of these `uses` belongs to one sample."""
        return all(use in self.of_use for use in uses)


def find_samples(
    candidates: dict[Var, Sequence[Subaxis]], locate: Callable[[Var, Subaxis], Places]
) -> Samples:
    """Takes for each input the one of its `candidates` that keeps the most parameters apart."""
    of_input, places = {}, {}
    for var, subaxes in candidates.items():
        found = {subaxis: locate(var, subaxis) for subaxis in subaxes or [SINGLE]}
        of_input[var] = max(found, key=lambda subaxis: (_kept(found[subaxis]), subaxis.size))
        places[var] = found[of_input[var]]
    return Samples(of_input, {var: set(at) for var, at in places.items()}, agreed(places.values()))


def agreed(every: Iterable[Places]) -> dict[Use, Subaxis]:
    """The place in each use that all the losses which reach it agree on."""
    found = collections.defaultdict(set)
    for use, place in (pair for places in every for pair in places.items()):
        found[use].add(place)
    return {use: place for use, own in found.items() if len(own) == 1 and (place := own.pop())}


def _kept(places: Places) -> int:
    return sum(math.prod(use.source.shape) for use, place in places.items() if place)
