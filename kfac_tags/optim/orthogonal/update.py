"""Muon's update, in coordinates that two Kronecker factors have half whitened.

For each hidden block, with its gradient `G` and its factors `A` and `B`, which are scaled to a mean
eigenvalue of 1:

    M = β M + (1 - β) G          S = a S + (1 - a) G
    X = (1 - c) (β M + (1 - β) G) + c S
    L = (A + ρ I)^(-1/4)         R = (B + ρ I)^(-1/4)
    O = msign(L X R)             Z = w unit(L O R) + (1 - w) unit(O)
    direction = unit(Z) / √fan_in,    where unit(Z) = Z / rms(Z)

All other parameters take Adam's step. Each parameter is measured in its own unit (`starts.py`), and
the gradient in that of its usual norm. docs/tuning.md gives the reasons for the constants.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags._base.numerics import per_group
from kfac_tags.blocks import statistics
from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.kernels import polar
from kfac_tags.kernels.products import in_low_precision
from kfac_tags.kernels.stacks import Operands, map_stacked
from kfac_tags.optim.orthogonal import clipping, defaults, rounding, starts, whitening
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.starts import Start
from kfac_tags.optim.orthogonal.whitening import Pairs
from kfac_tags.optim.schedules import Due, is_due, when
from kfac_tags.optim.settings import Settings

ADAM_EPSILON = 1e-12  # beside a gradient whose norm is about 1
ROOT_PERIOD = 32


class OrthogonalState(NamedTuple):
    """Only hidden blocks have sums and roots. `adopt` migrates the states of format 1."""

    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    roots: Pairs  # `L` and `R`
    first_moments: dict[str, Array]  # `M`
    slow_moments: dict[str, Array]  # `S` in hidden blocks, and Adam's second moment elsewhere
    residuals: dict[str, Array]  # the steps that rounding still holds back, if any leaf has 16 bits
    starts: dict[str, Start]
    usual_norm: Array  # of the gradient; it is zero until a gradient has not been


MOMENTS = ("first_moments", "slow_moments", "residuals")  # the fields that are like the parameters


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
    settings: Settings  # with the rule's defaults

    def init(self, key: Array, dtypes: Sequence[Any]) -> OrthogonalState:
        """The state before the first step.

        Args:
            key: is kept for factors that need random signs.
            dtypes: those of the parameters that the steps will be added to.
        """
        layout = self.roles.layout

        def zeros(dtype: Any) -> dict[str, Array]:
            return layout.named({i: jnp.zeros(layout.shapes[i], dtype) for i in layout.trained})

        return OrthogonalState(
            jnp.zeros((), jnp.int32),
            jax.random.bits(key, (2,), jnp.uint32),
            statistics.empty_state(self.roles.hidden),
            whitening.identities(layout),
            zeros(layout.dtype),
            zeros(layout.dtype),
            zeros(rounding.RESIDUAL_DTYPE) if any(map(rounding.is_narrow, dtypes)) else {},
            layout.named(starts.unseen(self.roles)),
            jnp.zeros((), layout.dtype),
        )

    def update(
        self,
        gradient: Leaves,
        state: OrthogonalState,
        params: Leaves,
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
        roles, layout, count = self.roles, self.roles.layout, state.steps
        before = layout.numbered(state.starts)
        with jax.named_scope("starts"):
            known = starts.completed(roles, before, params, devices)
        units = {i: starts.unit(roles, known, i) for i in gradient}
        gradient = {i: a.astype(layout.dtype) * units[i] for i, a in gradient.items()}
        gradient, usual_norm = clipping.normalised(gradient, state.usual_norm, count)
        healthy = jnp.isfinite(usual_norm) & healthy
        gradient = {i: jnp.where(healthy, a, 0) for i, a in gradient.items()}

        sums, roots = self._whitening(gradient, state, devices, sums, healthy)
        momenta = defaults.momenta(self.settings.total_steps, self.settings.momentum, count)
        beta, slow_decay, share, adam_first, adam_second = (
            jnp.asarray(a, layout.dtype) for a in momenta
        )

        def averaged(old: Array, new: Array, decay: Any) -> Array:
            decay = jnp.where(healthy, decay, 1).astype(layout.dtype)
            return decay * old + (1 - decay) * new

        def by_role(i: int, in_blocks: Array, elsewhere: Array) -> Array:
            takes_adams_step = i in layout.diagonals and layout.outside_blocks(i)
            return jnp.where(takes_adams_step, elsewhere, in_blocks)

        def slow_moment(i: int, old: Array) -> Array:
            # As a running mean of its first values, the second moment has no bias to correct.
            seen = jnp.where(before[i].origin == starts.UNSEEN, 0, count).astype(layout.dtype)
            second = averaged(old, gradient[i] ** 2, jnp.minimum(adam_second, seen / (seen + 1)))
            return by_role(i, averaged(old, gradient[i], slow_decay), second)

        def first_moment(i: int, old: Array) -> Array:
            return averaged(old, gradient[i], by_role(i, beta, adam_first))

        first = {i: first_moment(i, a) for i, a in layout.numbered(state.first_moments).items()}
        slow = {i: slow_moment(i, a) for i, a in layout.numbered(state.slow_moments).items()}
        ahead = {i: beta * first[i] + (1 - beta) * g for i, g in gradient.items()}
        mixed = {i: (1 - share) * a + share * slow[i] for i, a in ahead.items()}
        orthogonal = self._orthogonalised(mixed, gradient, roots, devices)

        def adam(i: int) -> Array:
            size = roles.adam_sizes[i] / (1 - adam_first ** (count + 1).astype(layout.dtype))
            return size * first[i] / (jnp.sqrt(slow[i]) + ADAM_EPSILON)

        direction = layout.assemble(orthogonal.__getitem__, adam)
        known, usual_norm = jax.tree.map(
            functools.partial(jnp.where, healthy), (known, usual_norm), (before, state.usual_norm)
        )
        new = state._replace(
            steps=count + healthy,
            sums=sums,
            roots=roots,
            first_moments=layout.named(first),
            slow_moments=layout.named(slow),
            starts=layout.named(known),
            usual_norm=usual_norm,
        )
        return {i: a * units[i] for i, a in direction.items()}, new

    def _whitening(
        self,
        gradient: Leaves,
        state: OrthogonalState,
        devices: Devices,
        sums: EstimatorState | None,
        healthy: Array,
    ) -> tuple[EstimatorState, Pairs]:
        """The running sums and their roots, each renewed if that is due."""
        settings = self.settings

        def with_gradient() -> EstimatorState:
            new = whitening.gradient_sums(self.roles.layout, gradient, devices)
            return statistics.accumulate(state.sums, new, settings.decay, healthy)

        with jax.named_scope("factors"):
            if sums is None:
                due = is_due(state.steps, settings.curvature_period, 1)
                sums = when(due, with_gradient, lambda: state.sums)
        with jax.named_scope("roots"):
            renew = functools.partial(
                whitening.roots, sums, state.roots, settings.damping, state.steps
            )
            due = healthy & roots_due(state.steps, settings.inverse_period)
            return sums, when(due, lambda: renew(devices), lambda: state.roots)

    def _orthogonalised(
        self, momentum: Leaves, gradient: Leaves, roots: Pairs, devices: Devices
    ) -> Mapping[Block, Array]:
        """The direction of each hidden block.

        A row or a column without a gradient, such as those of an idle expert, stays where it is.
        Orthogonalising would bring its fading momentum back to full size at every step.
        """
        blocks, dtype = self.roles.layout.blocks, self.roles.layout.dtype
        operands = [(b.source.gather(momentum, dtype), *roots[b.name]) for b in blocks]

        def sized(block: Block, step: Array) -> Array:
            nonzero = block.source.gather(gradient, dtype) != 0
            is_active = nonzero.any(1, keepdims=True) & nonzero.any(2, keepdims=True)
            return jnp.where(is_active, self.roles.block_sizes[block] * step, 0)

        def of_blocks(operands: Sequence[Operands]) -> list[Array]:
            share = defaults.whitened_share(self.settings.total_steps)
            return map_stacked(functools.partial(_unit_step, share), operands, devices)

        steps = in_low_precision(of_blocks, operands)
        return dict(zip(blocks, map(sized, blocks, steps)))


def _unit_step(share: Any, momentum: Array, left: Array, right: Array) -> Array:
    """`unit(Z)` for a stack [group, in, out]. A group of zeros stays zero."""

    def unit(stack: Array) -> Array:
        return per_group(stack, stack[0].size ** 0.5 * polar.inverse_norms(stack))

    roots = Kronecker.of((left, right))
    plain = polar.msign(roots.multiply(momentum))
    return unit(share * unit(roots.multiply(plain)) + (1 - share) * unit(plain)).astype(plain.dtype)
