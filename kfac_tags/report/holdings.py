"""The report of one optimizer: the factors, the roles, the rates and the memory that it has."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import roles_of
from kfac_tags.optim.rules.base import Rule
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.schedules import peaks, value_at
from kfac_tags.report.costs import Costs, count_step_costs
from kfac_tags.report.table import Entry, Report, describe_factors, format_flops


class Holdings(NamedTuple):
    """What an optimizer makes of an analysis.

    Attributes:
        layout: the blocks and the diagonals that it keeps sums for.
        otherwise: the name of the step that a trained leaf takes if it has neither.
        rates: the largest learning rate of each trained leaf, unless the rate tunes itself.
        pretrained: the leaves that it moves slowly, or None if their values would decide that.
        state: the shapes of its state.
        step: a function of the parameters, the state and the batch.
        fallbacks: those that matter to it.
    """

    layout: Layout
    otherwise: str
    rates: dict[int, float]
    pretrained: frozenset[int] | None
    state: Any
    step: Callable[[Any, Any, Any], Any]
    fallbacks: dict[str, str]


def reported_rates(
    rule: Rule, analysis: Analysis, groups: Groups, params: Any
) -> tuple[dict[int, float], frozenset[int] | None]:
    """The `rates` and the `pretrained` leaves of `Holdings`."""
    settings, dtype = rule.settings, analysis.layout.dtype
    if isinstance(rule, Orthogonal):
        return Pace(roles_of(analysis), settings, groups).reported(jax.tree.leaves(params))
    if settings.learning_rate is None:
        return {}, frozenset()

    def multiplied(count: Array) -> Leaves:
        common = value_at(settings.learning_rate, count, dtype)
        return {i: common * groups.multiplier(i, count, dtype) for i in analysis.params}

    return peaks(multiplied, settings.total_steps), frozenset()


class OptimizerReport(Report):
    """A `Report` whose entries have a `role` and a `rate`, and whose costs are an optimizer's."""

    _COLUMNS = ("path", "shape", "kind", "line", "role", "rate", "block", "factors", "note")

    def __init__(self, analysis: Analysis, params: Any, batch: Any, holdings: Holdings) -> None:
        super().__init__(analysis, params, batch, params)
        self._holdings, self.fallbacks = holdings, holdings.fallbacks

    @functools.cached_property
    def entries(self) -> tuple[Entry, ...]:
        """The rows of the table, one for each leaf."""
        held = self._holdings
        roles = roles_of(self._analysis).of_leaves
        blocks = {leaf: block for block in held.layout.blocks for leaf in block.source.leaves}

        def completed(leaf: int, entry: Entry) -> Entry:
            if leaf not in roles:
                return entry
            if leaf not in held.layout.trained:
                entry = entry._replace(block=held.otherwise, factors="")
            elif leaf in self._analysis.match.refused and leaf in blocks:
                entry = entry._replace(block="kronecker", factors=describe_factors(blocks[leaf]))
            return entry._replace(role=roles[leaf].name, rate=held.rates.get(leaf))

        return tuple(completed(*pair) for pair in enumerate(self._entries(held.layout)))

    @functools.cached_property
    def pretrained(self) -> tuple[str, ...] | None:
        """The paths that this optimizer moves at a rate that suits fine-tuning."""
        leaves = self._holdings.pretrained
        return None if leaves is None else tuple(self._analysis.names[i] for i in sorted(leaves))

    @functools.cached_property
    def costs(self) -> Costs:
        """The state's memory, and the FLOPs of a step in which all periodic work is due."""
        params, batch = self._args
        held = self._holdings
        return count_step_costs(self._analysis, held.step, params, held.state, batch)

    def _describe_flops(self) -> str:
        step, gradient = map(format_flops, (self.costs.step_flops, self.costs.gradient_flops))
        return f"a step with all periodic work takes {step}, and a plain gradient {gradient}"
