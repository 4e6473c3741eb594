"""Muon's update, in coordinates that two Kronecker factors have half whitened.

For each hidden block, with its factors `A` and `B` scaled to a mean eigenvalue of 1:

    M = β M + (1 - β) G          X = β M + (1 - β) G
    L = (A + ρ I)^(-1/4)         R = (B + ρ I)^(-1/4)
    Z = L msign(L X R) R         direction = Z / rms(Z) / √fan_in

All other parameters take Adam's step. docs/tuning.md gives the reasons for the constants.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags._base.numerics import per_group
from kfac_tags.blocks import formats, statistics
from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.kernels import polar
from kfac_tags.kernels.reductions import dot
from kfac_tags.kernels.stacks import Operands, map_stacked
from kfac_tags.optim.orthogonal import whitening
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.whitening import Pairs
from kfac_tags.optim.schedules import Due, Setting, is_due, value_at, when

ADAM_DECAY, ADAM_EPSILON = 0.95, 1e-8
DECAY, ROOT_PERIOD = 0.95, 32


class OrthogonalState(NamedTuple):
    """Only hidden blocks have sums and roots."""

    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    roots: Pairs  # `L` and `R`
    first_moments: dict[str, Array]  # `M`, for every trained leaf
    second_moments: dict[str, Array]  # for the leaves that take Adam's step


MOMENTS = ("first_moments",)  # the fields that hold an array for every trained leaf


def roots_due(count: Array, period: int | None) -> Due:
    """Whether step `count` renews the roots. By default, that is more often at the start."""
    if period is not None:
        return is_due(count, period, 1)
    is_power_of_two = (count & (count - 1) == 0) & (count % 4 == 0)
    return is_power_of_two | (count % ROOT_PERIOD == 0)


@dataclasses.dataclass(frozen=True)
class OrthogonalUpdate:
    """Turns gradients into directions, which keep their sign, for a rate of 1."""

    roles: Roles
    momentum: Setting
    damping: Setting
    decay: float = DECAY
    curvature_period: int = 1
    inverse_period: int | None = None

    def init(self, key: Array) -> OrthogonalState:
        """The state before the first step. `key` is kept for factors that need random signs."""
        layout = self.roles.layout

        def zeros(leaves: Iterable[int]) -> dict[str, Array]:
            return layout.named({i: jnp.zeros(layout.shapes[i], layout.dtype) for i in leaves})

        return OrthogonalState(
            jnp.zeros((), jnp.int32),
            jax.random.bits(key, (2,), jnp.uint32),
            statistics.empty_state(self.roles.hidden),
            whitening.identities(layout),
            zeros(sorted(layout.trained)),
            zeros(layout.diagonals),
        )

    def update(
        self,
        gradient: Leaves,
        state: OrthogonalState,
        devices: Devices = ONE,
        sums: EstimatorState | None = None,
        healthy: Due = True,
    ) -> tuple[Leaves, OrthogonalState]:
        """The direction and the next state. A step that is skipped returns the state unchanged.

        Args:
            devices: those that share the work. All hold the gradient of the whole batch.
            sums: this step's running sums, in place of those that the gradient gives.
            healthy: False skips the step, as does a gradient that is not finite.
        """
        layout, count = self.roles.layout, state.steps
        gradient = {i: a.astype(layout.dtype) for i, a in gradient.items()}
        healthy = jnp.isfinite(dot(gradient, gradient)) & formats.is_usable(state.sums) & healthy

        def with_gradient() -> EstimatorState:
            new = whitening.gradient_sums(layout, gradient, devices)
            return statistics.accumulate(state.sums, new, self.decay, healthy)

        with jax.named_scope("factors"):
            if sums is None:
                due = is_due(count, self.curvature_period, 1)
                sums = when(due, with_gradient, lambda: state.sums)
        with jax.named_scope("roots"):
            renew = functools.partial(whitening.roots, sums, state.roots, self.damping, count)
            due = healthy & roots_due(count, self.inverse_period)
            roots = when(due, lambda: renew(devices), lambda: state.roots)

        def averaged(old: dict[str, Array], new: Leaves, decay: Any) -> Leaves:
            decay = jnp.where(healthy, decay, 1).astype(layout.dtype)
            new = {i: jnp.where(healthy, a, 0) for i, a in new.items()}
            return {i: decay * old[layout.names[i]] + (1 - decay) * a for i, a in new.items()}

        beta = value_at(self.momentum, count, layout.dtype)
        first = averaged(state.first_moments, gradient, beta)
        squares = {i: gradient[i] ** 2 for i in layout.diagonals}
        second = averaged(state.second_moments, squares, ADAM_DECAY)

        ahead = {i: beta * first[i] + (1 - beta) * g for i, g in gradient.items()}
        operands = [(b.source.gather(ahead, layout.dtype), *roots[b.name]) for b in layout.blocks]
        unit = dict(zip(layout.blocks, polar.evaluate(_unit_steps(devices), operands)))

        def of_block(block: Block) -> Array:
            return self.roles.of_blocks[block] * unit[block]

        def adam(i: int) -> Array:
            taken = (count + 1).astype(layout.dtype)
            root = jnp.sqrt(second[i] / (1 - ADAM_DECAY**taken))
            return self.roles.of_leaves[i] / (1 - beta**taken) * first[i] / (root + ADAM_EPSILON)

        moments = layout.named(first), layout.named(second)
        new = OrthogonalState(count + healthy, state.key, sums, roots, *moments)
        return layout.assemble(of_block, adam), new


def _unit_steps(devices: Devices) -> polar.Formula:
    def of_blocks(msign: polar.Sign, blocks: Sequence[Operands]) -> list[Array]:
        return map_stacked(functools.partial(_unit_step, msign), blocks, devices)

    return of_blocks


def _unit_step(msign: polar.Sign, momentum: Array, left: Array, right: Array) -> Array:
    """`Z / rms(Z)` for a stack [group, in, out]. A group of zeros stays zero."""
    roots = Kronecker.of((left, right))
    step = roots.multiply(msign(roots.multiply(momentum)))
    return per_group(step, step[0].size ** 0.5 * polar.inverse_norms(step)).astype(step.dtype)
