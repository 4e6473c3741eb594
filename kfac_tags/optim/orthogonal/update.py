"""Muon's update, in coordinates that two Kronecker factors have partly whitened.

It is a chain of parts, each with a module and with fields of the state of its own:

    starts           notes each parameter's size and origin at its first step
    clipping         measures the gradient against its usual norm
    moments          averages it, to a momentum in hidden matrices and to Adam's direction elsewhere
    whitening        sums the factors of the hidden matrices, and takes their roots
    orthogonalising  takes the sign of each momentum between those roots

`pace` then turns the directions into steps. docs/mathematics.md gives the whole formula.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.devices import ONE, Devices
from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Block, Leaves
from kfac_tags.optim.orthogonal import (
    clipping,
    defaults,
    moments,
    orthogonalising,
    starts,
    whitening,
)
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.state import OrthogonalState
from kfac_tags.optim.orthogonal.whitening import Pairs
from kfac_tags.optim.schedules import Due, is_due, renewed
from kfac_tags.optim.settings import Settings

_SMALLEST_INPUTS = 0.25  # smaller ones lengthen a head's step no further


@dataclasses.dataclass(frozen=True)
class OrthogonalUpdate:
    """Turns gradients into directions, which keep their sign, for a rate of 1."""

    roles: Roles
    settings: Settings  # with the rule's defaults
    devices: Devices = ONE  # those that share the work. All hold the gradient of the whole batch.

    def __call__(
        self,
        gradient: Leaves,
        old: OrthogonalState,
        params: Leaves,
        factors: Pairs | None = None,
        healthy: Due = True,
    ) -> tuple[Leaves, OrthogonalState]:
        """The direction and the next state. A step that is skipped returns the state unchanged.

        Args:
            factors: those to add to the sums if that is due, in place of the gradient's.
            healthy: False skips the step, as does a gradient that is not finite.
        """
        roles, layout, count = self.roles, self.roles.layout, old.count
        total_steps = self.settings.total_steps

        with jax.named_scope("starts"):
            known = starts.update(roles, old.starts, params, count, self.devices)
        units = starts.units(roles, known)
        scales, norms = clipping.update(roles, gradient, units, old.norms, count)
        healthy = jnp.isfinite(norms.usual) & healthy

        before = layout.numbered(old.first_moments), layout.numbered(old.slow_moments)
        momenta = defaults.momenta(total_steps, self.settings.momentum, count)
        means = moments.update(
            roles, gradient, scales, before, momenta, count - known.step, healthy
        )
        sums, roots = self._whitening(gradient, old, factors, healthy & scales.any())
        share = defaults.whitened_share(total_steps)
        hidden = orthogonalising.directions(layout, means.result, roots, share, self.devices)
        direction = self._sized(hidden, means.result, gradient, units / _head_inputs(roles, norms))

        known, norms = jax.tree.map(
            functools.partial(jnp.where, healthy), (known, norms), (old.starts, old.norms)
        )
        return direction, old._replace(
            count=count + healthy,
            starts=known,
            norms=norms,
            first_moments=layout.named(means.first),
            slow_moments=layout.named(means.slow),
            sums=old.sums._replace(blocks=sums),
            roots=roots,
        )

    def _whitening(
        self,
        gradient: Leaves,
        old: OrthogonalState,
        factors: Pairs | None,
        healthy: Array,
    ) -> tuple[Pairs, Pairs]:
        """The running sums and their roots, each renewed if that is due."""
        settings, count = self.settings, old.count

        def added() -> Pairs:
            new = whitening.of_gradient(self.roles.layout, gradient, self.devices) | (factors or {})
            return jax.tree.map(lambda a, b: settings.decay * a + b, old.sums.blocks, new)

        with jax.named_scope("factors"):
            due = healthy & is_due(count, settings.curvature_period, 1)
            sums = renewed(due, added, old.sums.blocks)
        with jax.named_scope("roots"):
            due = healthy & whitening.roots_due(count, settings.inverse_period)
            operands = sums, old.roots, settings.damping, count, self.devices
            return sums, renewed(due, lambda: whitening.roots(*operands), old.roots)

    def _sized(
        self, hidden: dict[Block, Array], adams: Leaves, gradient: Leaves, factors: Array
    ) -> Leaves:
        """The directions of all leaves, at the sizes of their roles times `factors`.

        An element of a hidden matrix without a gradient, such as an idle expert's, stays where it
        is. Orthogonalising would bring its fading momentum back to full size at every step.
        """
        roles, own = self.roles, self.roles.order.rows(factors)
        whole = roles.layout.assemble(
            lambda block: roles.block_sizes[block] * hidden[block],
            lambda i: roles.adam_sizes[i] * adams[i],
        )
        whole |= {i: jnp.where(gradient[i] == 0, 0, whole[i]) for i in roles.hidden.trained}
        return {i: own[i][0, 0] * a for i, a in whole.items()}


def _head_inputs(roles: Roles, norms: clipping.Norms) -> Array:
    """The root mean square of the inputs of each head, if it is below 1. Other leaves get 1.

    A weight's gradient is that of its bias times the inputs, so a head without a bias gets 1 too.
    """
    order, heads = roles.order, roles.named("head")
    biases = {roles.of_leaves[i].weight: i for i in heads if roles.of_leaves[i].weight != i}
    each = norms.squares / order.constants(lambda i: roles.size(i) * roles.of_leaves[i].gain ** 2)
    squares = ratio(each, each[order.places(lambda i: biases.get(i, i))], 1)
    return jnp.clip(jnp.sqrt(squares), _SMALLEST_INPUTS, 1)
