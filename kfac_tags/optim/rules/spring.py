"""SPRING (Goldshlager, Abrahamsen and Lin, 2024): the exact natural gradient, in sample space.

With the whitened Jacobian `O` and the gradient `g`, the direction is

    φ = (OᵀO + λ I)⁻¹ (g + λ μ φ_last)
      = u + Oᵀ (O Oᵀ + λ I)⁻¹ (ε - O u),    where g = Oᵀε + r and u = μ φ_last + r / λ.

The paper has `r = 0`. Where the losses' derivatives `ε` cannot be read, all of `g` is `r`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import describe
from kfac_tags._base.numerics import quotient, reciprocal
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.factors import centring
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.passes.forward import Forward, coloured
from kfac_tags.estimation.per_example.jacobian import Jacobian, check_cost
from kfac_tags.kernels import grams
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.observation import Observation, Request
from kfac_tags.optim.rules.base import Damping, RefreshDue, Rule
from kfac_tags.optim.schedules import Due, Setting, value_at
from kfac_tags.tags import families

MOMENTUM = 0.9
_ROUNDS, _PRECISION = 8, 1e-4  # the most of the refinement, and the correction at which it stops
# The roots of these are diagonal and far from singular, so that `ε` can be had by a division.
_INVERTIBLE = (families.Score, families.SquaredError, families.Normal)


class SpringState(NamedTuple):
    """The last direction. There are no factors."""

    steps: Array  # the steps that were not skipped
    sums: EstimatorState  # empty, but for the state's format
    direction: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Spring(Rule[SpringState]):
    """Solves the batch's own least-squares problem, starting from the last direction."""

    by_sample = True
    without_factors = "exact"

    momentum: Setting
    damping: Setting

    def measured(self, analysis: Analysis) -> Layout:
        return dataclasses.replace(analysis.layout, blocks=(), diagonals=())

    def init(self, analysis: Analysis, key: Array) -> SpringState:
        check_cost(analysis)
        layout = analysis.layout
        zeros = {i: jnp.zeros(layout.shapes[i], layout.dtype) for i in analysis.params}
        sums = statistics.empty_state(self.measured(analysis))
        return SpringState(jnp.zeros((), jnp.int32), sums, layout.named(zeros))

    def due(self, state: SpringState, early: Due = False) -> RefreshDue:
        return RefreshDue()

    def request(self, state: SpringState, batch: SplitBatch, due: RefreshDue) -> Request:
        return Request(state.sums, self.decay, state.steps, state.steps, False, measure)

    def size(self, gradient: Leaves, direction: Leaves) -> Array:
        return dot(direction, direction)

    def update(
        self,
        state: SpringState,
        observed: Observation,
        gradient: Leaves,
        damping: Damping,
        due: RefreshDue,
    ) -> tuple[Leaves, SpringState]:
        batch = (
            observed.batch if observed.batch.kept else observed.batch.keeping(with_effects=False)
        )
        assert batch.kept is not None
        layout, is_own = batch.analysis.layout, observed.evaluation.loss is not None
        momentum, ridge = value_at(self.momentum, state.steps, layout.dtype), damping.value
        system, last = _System(batch, batch.kept), layout.numbered(state.direction)
        if is_own and _can_read_derivatives(batch.analysis):
            derivatives, rest = system.derivatives()
            scale = reciprocal(ridge)
        else:
            self._check_damped(batch.analysis)
            derivatives, rest, scale = jnp.zeros_like(ridge), gradient, 1 / ridge
        start = {i: momentum * last[i] + scale * rest[i].astype(layout.dtype) for i in last}
        direction = system.solve(derivatives, start, ridge)

        healthy = observed.healthy & jnp.isfinite(dot(direction, direction))
        kept = {i: jnp.where(healthy, a, last[i]) for i, a in direction.items()}
        return direction, SpringState(state.steps + healthy, state.sums, layout.named(kept))

    def _check_damped(self, analysis: Analysis) -> None:
        if isinstance(self.damping, int | float) and self.damping == 0:
            raise ValueError(
                f'rule="spring" needs a positive `damping` for {describe(analysis.loss)}. It can '
                "do without only in `Optimizer`, on squared errors or densities with no other term."
            )


def _can_read_derivatives(analysis: Analysis) -> bool:
    """Whether the gradient is `Oᵀε`, for an `ε` that the backward pass holds."""
    fits = all(isinstance(tag.params["family"], _INVERTIBLE) for tag in analysis.tags)
    return fits and analysis.passes_through_losses


class _Round(NamedTuple):
    """The state of the iterative refinement."""

    number: Array | int
    goes_on: Array | bool
    size: Array  # the square of the last correction
    solved: Array  # in the space of the samples
    direction: Leaves


class _System:
    """`O` on the batches of all devices, each of which holds its own rows."""

    def __init__(self, batch: SplitBatch, forward: Forward) -> None:
        self._devices, self._forward, self._jacobian = batch.devices, forward, Jacobian(forward)
        self._share = batch.share(forward)
        self._root = jnp.sqrt(self._share)
        self._gather = batch.devices.gather if batch.devices.axes else None

    def _of_all(self, rows: Array) -> Array:
        """This device's `rows` at their share, joined with those of the others."""
        return self._gather(self._root * rows) if self._gather else rows

    def derivatives(self) -> tuple[Array, Leaves]:
        """This device's `ε`, and `r`: the gradient of the values that have no curvature."""
        forward, found, left = self._forward, [], []
        for loss, tag in zip(forward.losses, forward.analysis.tags):
            cotangents = forward.input_cotangents(tag)
            roots = coloured(loss, [jnp.ones_like(a) for a in loss.inputs])
            found.append(list(map(quotient, cotangents, roots)))
            left.append([jnp.where(root == 0, a, 0) for a, root in zip(cotangents, roots)])
        rest = {i: self._share * a for i, a in forward.pull(left)[0].items()}
        return self._jacobian.flat(found), self._devices.sum(rest)

    def _solver(self, damping: Array) -> Callable[[Array], Array]:
        """Applies `(O Oᵀ + damping · I)⁻¹`, with `O` centred as tagged."""
        jacobian, ones = self._jacobian, jnp.ones(self._jacobian.size, damping.dtype)
        gram = self._of_all(jacobian.gram(self._gather) * self._of_all(ones))
        units = [_unit(self._of_all(jacobian.flat(a))) for a in centring.roots(self._forward)]
        for unit in units:
            # The direction that centring removes gets an eigenvalue of the usual size.
            mean = matmul(gram, unit)
            mean -= (matmul(mean, unit) + jnp.trace(gram) / len(gram)) / 2 * unit
            gram -= jnp.outer(mean, unit) + jnp.outer(unit, mean)
        solve = grams.damped_solver(gram, damping)
        return lambda vector: _centred(solve(_centred(vector, units)), units)

    def solve(self, derivatives: Array, start: Leaves, damping: Array) -> Leaves:
        """`start + Oᵀ (O Oᵀ + damping · I)⁻¹ (derivatives - O start)`.

        What a fit cannot reach is divided by the damping, and rounding lets some of that through.
        Iterative refinement takes it out again. A density's sampling noise is far larger.
        """
        jacobian, solve = self._jacobian, self._solver(damping)

        def improve(old: _Round) -> _Round:
            residual = self._of_all(derivatives - jacobian.times(old.direction))
            change = solve(residual - damping * old.solved)
            own = change.reshape(-1, jacobian.size)[self._devices.index]
            step = self._devices.sum(jacobian.transposed_times(self._root * own))
            size = dot(step, step)
            direction = {
                i: jnp.where(size > old.size, a, a + step[i]) for i, a in old.direction.items()
            }
            goes_on = (size < old.size / 4) & (size > _PRECISION**2 * dot(direction, direction))
            return _Round(old.number + 1, goes_on, size, old.solved + change, direction)

        zeros = self._of_all(jnp.zeros(jacobian.size, damping.dtype))
        first = _Round(0, True, jnp.full_like(damping, jnp.inf), zeros, start)
        if not self._forward.analysis.has_objective:
            return improve(first).direction
        return lax.while_loop(lambda r: r.goes_on & (r.number < _ROUNDS), improve, first).direction


def _unit(vector: Array) -> Array:
    return vector * reciprocal(jnp.linalg.norm(vector))


def _centred(vector: Array, units: list[Array]) -> Array:
    return functools.reduce(lambda a, unit: a - matmul(a, unit) * unit, units, vector)
