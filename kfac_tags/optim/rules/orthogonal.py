"""The orthogonal update as a rule, which can also take K-FAC's factors from the layers."""

import dataclasses

from jax import Array

from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches import subsampling
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors.measure import measure, measure_gradient
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.optim.observation import Observation, Request
from kfac_tags.optim.orthogonal import defaults
from kfac_tags.optim.orthogonal.roles import Roles, assign_roles
from kfac_tags.optim.orthogonal.update import OrthogonalState, OrthogonalUpdate
from kfac_tags.optim.rules.base import Damping, RefreshDue, Rule
from kfac_tags.optim.schedules import Due, Setting, is_due

LAYERS_PERIOD = 4  # steps between passes that measure the layers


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

    wide_factors = "blocks"
    without_factors = "adam"

    total_steps: defaults.Length
    momentum: Setting | None
    damping: Setting
    factors: str
    has_mode: bool
    takes_steps: bool

    @property
    def reads_layers(self) -> bool:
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
