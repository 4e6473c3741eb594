"""The natural gradient `P⁻¹g`, where `P` is the damped K-FAC matrix (Martens and Grosse, 2015)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks import statistics
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import Curvature, EstimatorState
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.optim.observation import Observation, Request
from kfac_tags.optim.rules.base import Damping, RefreshDue, Rule
from kfac_tags.optim.schedules import Due, is_due, when

_LONGEST_CURVATURE_PERIOD, _LONGEST_INVERSE_PERIOD = 8, 16


class PreconditionerState(NamedTuple):
    """The factors of `P`, and their damped inverses."""

    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    inverse: Curvature


class Natural(Rule[PreconditionerState]):
    """Multiplies the gradient by the inverse of the damped K-FAC matrix."""

    separates_idle_steps = True
    damps_scalars_exactly = False

    def init(self, analysis: Analysis, key: Array) -> PreconditionerState:
        sums = statistics.empty_state(analysis.layout)
        shapes = jax.eval_shape(statistics.estimate, sums)
        inverse = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        return PreconditionerState(jnp.zeros((), jnp.int32), seed, sums, inverse)

    def due(self, state: PreconditionerState, early: Due = False) -> RefreshDue:
        # A state that `adopt` has left without factors is refreshed as at the first step.
        count = jnp.where(state.sums.weight == 0, 0, state.steps)
        factors = is_due(count, self.curvature_period, _LONGEST_CURVATURE_PERIOD)
        inverses = is_due(count, self.inverse_period, _LONGEST_INVERSE_PERIOD)
        return RefreshDue(factors, inverses | early if self.inverse_period is None else inverses)

    def request(self, state: PreconditionerState, batch: SplitBatch, due: RefreshDue) -> Request:
        return Request(state.sums, self.decay, state.key, state.steps, due.factors, measure)

    def update(
        self,
        state: PreconditionerState,
        observed: Observation,
        gradient: Leaves,
        damping: Damping,
        due: RefreshDue,
    ) -> tuple[Leaves, PreconditionerState]:
        devices = observed.batch.devices
        inverse = when(
            due.inverses is not False and observed.healthy & due.inverses,
            lambda: damped_inverse(
                statistics.estimate(observed.sums),
                damping.of_blocks,
                devices,
                self.damps_scalars_exactly,
            ),
            lambda: state.inverse,
        )
        steps = state.steps + observed.healthy
        direction = statistics.multiply(observed.batch.analysis.layout, inverse, gradient)
        return direction, PreconditionerState(steps, state.key, observed.sums, inverse)
