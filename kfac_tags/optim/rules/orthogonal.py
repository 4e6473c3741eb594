"""The orthogonal update as a rule, which can also take K-FAC's factors from the layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import Array

from kfac_tags._base.errors import check_choice, here
from kfac_tags._base.paths import Arrays
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches import subsampling
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.observation import (
    Evaluation,
    Objective,
    Observation,
    Request,
    observe,
    observe_factors,
)
from kfac_tags.optim.orthogonal import defaults, starts
from kfac_tags.optim.orthogonal.migration import from_format_1
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import roles_of
from kfac_tags.optim.orthogonal.update import OrthogonalState, OrthogonalUpdate
from kfac_tags.optim.rules.base import LAYERS_DECAY, Rates, Rule
from kfac_tags.optim.schedules import is_due, peaks, value_at
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import Move, OptimizerState, Outcome, commit

LAYERS_PERIOD = 4  # steps between passes that measure the layers
_OF_LAYERS = ("mode", "sharing", "keep_zero_rows")  # the options that say how to measure layers


@dataclasses.dataclass(frozen=True)
class Orthogonal(Rule[OrthogonalState]):
    """Orthogonalises the momentum of each hidden block between the roots of its factors."""

    own_field = "first_moments"
    needs_curvature = False
    finds_pretrained = True
    without_factors = "adam"

    mode: str  # in which the layers are measured, if their losses have targets

    @classmethod
    def of(cls, settings: Settings, options: Mapping[str, Any]) -> Self:
        if settings.norm_constraint is not None:
            raise ValueError(
                f"`norm_constraint` ({here()}) bounds a natural gradient, and the orthogonal "
                'rule\'s steps have a fixed size. Leave it out, or pass rule="natural".'
            )
        if settings.weight_decay is not None and settings.decoupled_decay is not None:
            raise ValueError(
                f"The orthogonal rule ({here()}) has one weight decay, which is decoupled. Pass "
                "`weight_decay` for the hidden layers, or `decoupled_decay` for all parameters."
            )
        factors = _choose_factors(settings.factors, options)
        usual = (defaults.factor_decay(settings.total_steps), 1)
        decay, period = (LAYERS_DECAY, LAYERS_PERIOD) if factors == "layers" else usual
        settings = settings.with_defaults(
            factors=factors, decay=decay, curvature_period=period, damping=defaults.DAMPING
        )
        return cls(settings, options.get("mode", "empirical"))

    @staticmethod
    def carried(old: Arrays, fresh: Arrays) -> Arrays:
        return old if ("usual_norm",) in old else from_format_1(old)

    def measured(self, analysis: Analysis) -> Layout:
        return roles_of(analysis).hidden

    def rates(self, analysis: Analysis, groups: Groups, params: Any) -> Rates:
        roles = roles_of(analysis)
        pace = Pace(roles, self.settings, groups)
        found = starts.on_host(roles, jax.tree.leaves(params))
        of_step = functools.partial(pace.rates, found or starts.usual(roles))
        rates = peaks(of_step, self.settings.total_steps)
        if groups.pretrained is not None:
            return rates, groups.pretrained.intersection(analysis.params)
        return rates, None if found is None else starts.pretrained(found)

    def init(self, analysis: Analysis, key: Array) -> OrthogonalState:
        dtypes = [var.dtype for var in analysis.params.values() if self.settings.takes_steps]
        return OrthogonalUpdate(roles_of(analysis), self.settings).init(key, dtypes)

    def precondition(
        self, state: OrthogonalState, batch: SplitBatch, gradient: Leaves
    ) -> tuple[Leaves, OrthogonalState]:
        observed = observe_factors(batch, self._request(state, batch), Evaluation(gradient))
        return self._direction(state, observed)

    def step(self, batch: SplitBatch, groups: Groups, old: OptimizerState) -> Outcome:
        batch, state, settings = batch.keeping(), old.preconditioner, self.settings
        observed = observe(Objective(batch, groups), self._request(state, batch), False)
        direction, new = self._direction(state, observed)

        pace = Pace(roles_of(batch.analysis), settings, groups)
        steps, new = pace.steps(batch.like_parameters(direction), batch.params, state, new)
        params = {i: (a + steps[i]).astype(a.dtype) for i, a in batch.params.items()}

        fast = defaults.momenta(settings.total_steps, settings.momentum, state.steps).fast
        rate, momentum, damping = (
            value_at(setting, state.steps, batch.analysis.layout.dtype)
            for setting in (pace.rate, fast, settings.damping)
        )
        move = Move(steps, params, rate, momentum, [rate, dot(steps, steps)])
        return commit(observed, old, old._replace(preconditioner=new), move, damping)

    def _request(self, state: OrthogonalState, batch: SplitBatch) -> Request | None:
        """What to measure on the layers, if the factors come from them."""
        if self.settings.factors != "layers":
            return None

        def of_part(forward: Forward, key: Array) -> Measurement:
            mode = self.mode if forward.has_targets else None
            return measure(forward, key, self.measured(forward.analysis), mode)

        due = is_due(state.steps, self.settings.curvature_period, 1)
        few = subsampling.few_examples(batch, self.measured(batch.analysis), state.steps)
        return Request(state.sums, self.settings.decay, state.key, state.steps, due, of_part, few)

    def _direction(
        self, state: OrthogonalState, observed: Observation
    ) -> tuple[Leaves, OrthogonalState]:
        batch = observed.batch
        gradient = batch.like_parameters(observed.evaluation.gradient)
        return OrthogonalUpdate(roles_of(batch.analysis), self.settings).update(
            gradient, state, batch.params, batch.devices, observed.sums, observed.healthy
        )


def _choose_factors(factors: str | None, options: Mapping[str, Any]) -> str:
    given = [name for name in _OF_LAYERS if name in options]
    if factors is None:
        return "layers" if given else "gradient"
    check_choice("factors", factors, ("gradient", "layers"))
    if given and factors == "gradient":
        raise ValueError(
            f'factors="gradient" ({here()}) measures no layers, so `{given[0]}` would do '
            'nothing. Leave it out, or pass factors="layers".'
        )
    return factors
