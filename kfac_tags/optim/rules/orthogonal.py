"""The orthogonal update as a rule, which can also take K-FAC's factors from the layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
from jax import Array

from kfac_tags._base.errors import check_choice, here
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches import subsampling
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors.measure import measure, measure_gradient
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.observation import Objective, Observation, Request, observe
from kfac_tags.optim.orthogonal import defaults, starts
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import Roles, assign_roles
from kfac_tags.optim.orthogonal.update import OrthogonalState, OrthogonalUpdate
from kfac_tags.optim.rules.base import LAYERS_DECAY, Rates, RefreshDue, Rule
from kfac_tags.optim.schedules import Due, Setting, is_due, peaks, value_at
from kfac_tags.optim.settings import Recipe, Settings
from kfac_tags.optim.step import Damping, Move, OptimizerState, Outcome, commit

LAYERS_PERIOD = 4  # steps between passes that measure the layers
_OF_LAYERS = ("mode", "sharing", "keep_zero_rows")  # the options that say how to measure layers


@dataclasses.dataclass(frozen=True)
class Orthogonal(Rule[OrthogonalState]):
    """Orthogonalises the momentum of each hidden block between the roots of its factors.

    Attributes:
        momentum: None stands for the default, which is a fast and a slow one.
        factors: "gradient" or "layers".
        has_mode: whether the layers' output factors take the backward pass that `mode` names, and
            not the gradient's own.
        takes_steps: whether its state serves the steps too, and not only the directions.
    """

    needs_curvature = False
    finds_pretrained = True
    without_factors = "adam"

    total_steps: defaults.Length
    momentum: Setting | None
    damping: Setting
    factors: str
    has_mode: bool
    takes_steps: bool

    @classmethod
    def of(cls, recipe: Recipe, options: Mapping[str, Any]) -> Self:
        factors, length = _choose_factors(recipe.factors, options), recipe.total_steps
        usual = defaults.factor_decay(length) if factors == "gradient" else LAYERS_DECAY
        return cls(
            recipe.curvature_period,
            recipe.inverse_period,
            usual if recipe.decay is None else recipe.decay,
            length,
            recipe.momentum,
            defaults.DAMPING if recipe.damping is None else recipe.damping,
            factors,
            "mode" in options,
            recipe.takes_steps,
        )

    def complete(self, given: Settings) -> Settings:
        if given.norm_constraint is not None:
            raise ValueError(
                f"`norm_constraint` ({here()}) bounds a natural gradient, and the orthogonal "
                'rule\'s steps have a fixed size. Leave it out, or pass rule="natural".'
            )
        _pace(given).check()
        return given

    def analyser(self, loss: LossFunction, options: Options) -> Analyser:
        wide = options.wide_factors or "blocks"
        return super().analyser(loss, dataclasses.replace(options, wide_factors=wide))

    def rates(self, analysis: Analysis, settings: Settings, groups: Groups, params: Any) -> Rates:
        roles = self._update(analysis).roles
        found = starts.on_host(roles, jax.tree.leaves(params))
        of_step = functools.partial(
            _pace(settings).rates, roles, groups, found or starts.usual(roles)
        )
        rates = peaks(of_step, settings.total_steps)
        if groups.pretrained is not None:
            return rates, groups.pretrained.intersection(analysis.params)
        return rates, None if found is None else starts.pretrained(found)

    @property
    def reads_layers(self) -> bool:
        """Whether the rule measures the layers' inputs and cotangents."""
        return self.factors == "layers"

    def momenta(self, count: Array) -> defaults.Momenta:
        """The decays of the running averages at step `count`."""
        return defaults.momenta(self.total_steps, self.momentum, count)

    @property
    def _period(self) -> int:
        default = LAYERS_PERIOD if self.reads_layers else 1
        return default if self.curvature_period is None else self.curvature_period

    def updater(self, roles: Roles) -> OrthogonalUpdate:
        """What turns gradients into directions for parameters with these `roles`."""
        periods = self._period, self.inverse_period
        share = defaults.whitened_share(self.total_steps)
        return OrthogonalUpdate(roles, self.momenta, share, self.damping, self.decay, *periods)

    def _update(self, analysis: Analysis) -> OrthogonalUpdate:
        return self.updater(assign_roles(analysis.match, analysis.layout))

    def measured(self, analysis: Analysis) -> Layout:
        return self._update(analysis).roles.hidden

    def init(self, analysis: Analysis, key: Array) -> OrthogonalState:
        dtypes = [var.dtype for var in analysis.params.values() if self.takes_steps]
        return self._update(analysis).init(key, dtypes)

    def due(self, state: OrthogonalState, early: Due = False) -> RefreshDue:
        return RefreshDue(self.reads_layers and is_due(state.steps, self._period, 1))

    def request(self, state: OrthogonalState, batch: SplitBatch, due: RefreshDue) -> Request:
        def of_part(forward: Forward, key: Array) -> Measurement:
            layout = self.measured(forward.analysis)
            if self.has_mode or not forward.analysis.differentiates_scalar:
                return measure(forward, key, layout)
            return measure_gradient(forward, layout)

        request = Request(state.sums, self.decay, state.key, state.steps, due.factors, of_part)
        if not self.reads_layers:
            return request
        few = subsampling.few_examples(batch, self.measured(batch.analysis), state.steps)
        return request._replace(subsample=few)

    def update(
        self,
        state: OrthogonalState,
        observed: Observation,
        gradient: Leaves,
        damping: Damping,
        due: RefreshDue,
    ) -> tuple[Leaves, OrthogonalState]:
        batch, sums = observed.batch, observed.sums if self.reads_layers else None
        return self._update(batch.analysis).update(
            gradient, state, batch.params, batch.devices, sums, observed.healthy
        )

    def step(
        self, batch: SplitBatch, groups: Groups, settings: Settings, old: OptimizerState
    ) -> Outcome:
        batch, state, pace = batch.keeping(), old.preconditioner, _pace(settings)
        roles, due = self._update(batch.analysis).roles, self.due(state)
        rate, momentum, damping = (
            value_at(setting, state.steps, roles.layout.dtype)
            for setting in (pace.rate, self.momenta(state.steps).fast, self.damping)
        )
        observed = observe(Objective(batch, groups), self.request(state, batch, due), False)
        gradient = batch.like_parameters(observed.evaluation.gradient)
        direction, new = self.update(state, observed, gradient, Damping(damping, {}), due)
        direction = batch.like_parameters(direction)
        steps, new = pace.steps(roles, groups, direction, batch.params, state, new)
        params = {i: (a + steps[i]).astype(a.dtype) for i, a in batch.params.items()}
        move = Move(steps, params, rate, momentum, [rate, dot(steps, steps)])
        return commit(observed, old, old._replace(preconditioner=new), move, damping)


def _pace(settings: Settings) -> Pace:
    decays = settings.weight_decay, settings.decoupled_decay
    return Pace(settings.total_steps, settings.rate, *decays)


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
