"""From the orthogonal rule's directions to its steps: the learning rate and the weight decay."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import total
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.orthogonal import defaults, rounding, starts
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.starts import Starts
from kfac_tags.optim.orthogonal.update import OrthogonalState
from kfac_tags.optim.schedules import value_at
from kfac_tags.optim.settings import Settings

_LEAST_SIZE = 0.05  # in units; a pretrained leaf that is smaller moves as if it were this large


class Pace(NamedTuple):
    """How far a step goes along the direction of each parameter."""

    roles: Roles
    settings: Settings
    groups: Groups

    def rate(self, count: Array) -> Any:
        """The learning rate after `count` steps. The user's own schedule is taken as it is."""
        given = self.settings.learning_rate
        if given is not None and (callable(given) or self.settings.total_steps is None):
            return given(count) if callable(given) else given
        peak = defaults.peak_rate(self.settings.total_steps) if given is None else given
        return peak * defaults.schedule(self.settings.total_steps, count)

    def rates(self, known: Starts, count: Array) -> Leaves:
        """The learning rate of each trained leaf, with its multipliers and its limit."""
        roles, groups, dtype = self.roles, self.groups, self.roles.layout.dtype
        rate = value_at(self.rate, count, dtype)

        def is_pretrained(i: int) -> Any:
            given = groups.pretrained
            return known[i].origin == starts.PRETRAINED if given is None else i in given

        heads = [i for i, role in roles.of_leaves.items() if role.name == "head"]
        is_new_task = total(jnp.logical_not(is_pretrained(i)) for i in heads) > 0

        def own_rate(i: int) -> Array:
            limit = self._fine_tuning_rate(known, i, count, is_new_task).astype(dtype)
            limited = jnp.where(is_pretrained(i), jnp.minimum(rate, limit), rate)
            return limited * groups.multiplier(i, count, dtype)

        return {i: own_rate(i) for i in known}

    def steps(
        self, direction: Leaves, params: Leaves, old: OrthogonalState, new: OrthogonalState
    ) -> tuple[Leaves, OrthogonalState]:
        """What to add to each of `params`: `-rate · (direction + decay · params)`, after rounding.

        Args:
            old, new: the states before and after the update that gave `direction`. The second is
                returned with the residuals of the rounding.
        """
        layout, settings, count = self.roles.layout, self.settings, old.steps
        only_hidden = settings.decoupled_decay is None
        given = settings.weight_decay if only_hidden else settings.decoupled_decay
        usual = defaults.weight_decay(settings.total_steps)
        decay = value_at(usual if given is None else given, count, layout.dtype)

        def with_decay(i: int) -> Array:
            if i in self.groups.without_decay or (only_hidden and i in self.roles.adam_sizes):
                return direction[i]
            whole = direction[i] + decay * params[i].astype(layout.dtype)
            # An idle layer would fade away, with no gradient to hold it up.
            return jnp.where(direction[i] == 0, 0, whole) if only_hidden else whole

        rates = self.rates(layout.numbered(new.starts), count)
        steps = {i: -rates[i] * with_decay(i) for i in direction}
        steps, residuals = rounding.compensated(params, steps, layout.numbered(old.residuals))
        is_taken = functools.partial(jnp.where, new.steps > count)
        residuals = jax.tree.map(is_taken, layout.named(residuals), old.residuals)
        return steps, new._replace(residuals=residuals)

    def _fine_tuning_rate(
        self, known: Starts, leaf: int, count: Array, is_new_task: Array
    ) -> Array:
        """The largest rate of a pretrained leaf, at which it moves by a small part of itself."""
        roles = self.roles
        part: Any = defaults.FINE_TUNING_HIDDEN
        if leaf in roles.normalised:
            part = jnp.where(is_new_task, defaults.FINE_TUNING_NORMALISED, part)
        if leaf in roles.adam_sizes:
            usual_step = roles.adam_sizes[leaf] / roles.of_leaves[leaf].usual_rms
            part = defaults.FINE_TUNING_OTHERS / usual_step
        in_units = starts.relative_size(roles, known, leaf) / starts.unit(roles, known, leaf)
        rate = defaults.peak_rate(self.settings.total_steps)
        if not callable(self.settings.learning_rate):
            rate *= defaults.schedule(self.settings.total_steps, count)
        return part * rate * jnp.maximum(in_units, _LEAST_SIZE)
