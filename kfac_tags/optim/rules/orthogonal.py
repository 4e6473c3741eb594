"""The orthogonal update as a rule, which can also take K-FAC's factors from the layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import check_choice, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting import subsampling
from kfac_tags.estimation.splitting.split_batch import SplitBatch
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
from kfac_tags.optim.orthogonal import arguments, defaults, migration, whitening
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import roles_of
from kfac_tags.optim.orthogonal.state import OrthogonalState, init
from kfac_tags.optim.orthogonal.update import OrthogonalUpdate
from kfac_tags.optim.rules.base import LAYERS_DECAY, Needs, Rule, Storage
from kfac_tags.optim.schedules import is_due, value_at
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import Move, OptimizerState, Outcome, commit

_OF_LAYERS = ("mode", "sharing", "keep_zero_rows")  # the options that say how to measure layers


@dataclasses.dataclass(frozen=True)
class Orthogonal(Rule[OrthogonalState]):
    """Orthogonalises the momentum of each hidden block between the roots of its factors."""

    needs = Needs(arguments.analyser_for, lambda a: roles_of(a).hidden, "adam", curvature=False)
    storage = Storage(
        OrthogonalState._fields,
        "first_moments",
        whitening.FORMAT,
        migration.migrated,
        migration.carried,
    )

    mode: str  # in which the layers are measured, if their losses have targets

    @classmethod
    def of(cls, settings: Settings, options: Mapping[str, Any]) -> Self:
        factors = _choose_factors(settings.factors, options)
        decay = LAYERS_DECAY if factors == "layers" else None
        settings = arguments.completed(settings.with_defaults(factors=factors, decay=decay))
        return cls(settings, options.get("mode", "empirical"))

    def init(self, analysis: Analysis, key: Array) -> OrthogonalState:
        dtypes = [var.dtype for var in analysis.params.values() if self.settings.takes_steps]
        return init(roles_of(analysis), jax.random.bits(key, (2,), jnp.uint32), dtypes)

    def precondition(
        self, state: OrthogonalState, batch: SplitBatch, gradient: Leaves
    ) -> tuple[Leaves, OrthogonalState]:
        observed = observe_factors(batch, self._request(state, batch), Evaluation(gradient))
        return self._direction(state, observed)

    def update(self, batch: SplitBatch, groups: Groups, old: OptimizerState) -> Outcome:
        batch, state, settings = batch.keeping(), old.preconditioner, self.settings
        observed = observe(Objective(batch, groups), self._request(state, batch), False)
        direction, new = self._direction(state, observed)

        pace = Pace(roles_of(batch.analysis), settings, groups)
        direction, gradient = map(batch.like_parameters, (direction, observed.evaluation.gradient))
        steps, new = pace.steps(direction, gradient, batch.params, state, new)
        params = {i: (a + steps[i]).astype(a.dtype) for i, a in batch.params.items()}

        fast = defaults.momenta(settings.total_steps, settings.momentum, state.steps).fast
        momentum, damping = (
            value_at(setting, state.steps, batch.analysis.layout.dtype)
            for setting in (fast, settings.damping)
        )
        rate = new.norms.brake * pace.rate(state.steps)
        move = Move(steps, params, rate, momentum, [rate, dot(steps, steps)])
        return commit(observed, old, old._replace(preconditioner=new), move, damping)

    def _request(self, state: OrthogonalState, batch: SplitBatch) -> Request | None:
        """What to measure on the layers, if the factors come from them."""
        if self.settings.factors != "layers":
            return None

        def of_part(forward: Forward, key: Array) -> Measurement:
            mode = self.mode if forward.has_targets else None
            return measure(forward, key, roles_of(forward.analysis).layers, mode)

        due = is_due(state.steps, self.settings.curvature_period, 1)
        layers = roles_of(batch.analysis).layers
        few = subsampling.few_examples(batch, layers, state.steps)
        # The update keeps the running sums itself, so it asks for this step's alone.
        return Request(statistics.empty_state(layers), 0, state.key, state.steps, due, of_part, few)

    def _direction(
        self, state: OrthogonalState, observed: Observation
    ) -> tuple[Leaves, OrthogonalState]:
        batch, roles, factors = observed.batch, roles_of(observed.batch.analysis), None
        if observed.sums is not None:
            factors = whitening.without_bias(roles.layout, statistics.unscaled(observed.sums))
        gradient = batch.like_parameters(observed.evaluation.gradient)
        update = OrthogonalUpdate(roles, self.settings, batch.devices)
        return update(gradient, state, batch.params, factors, observed.healthy)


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
