"""From the orthogonal rule's directions to its steps: the learning rate and the weight decay."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import check_count, here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import total
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.orthogonal import defaults, rounding, starts
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.starts import Starts
from kfac_tags.optim.orthogonal.update import OrthogonalState
from kfac_tags.optim.schedules import Setting, check_setting, value_at

_LEAST_SIZE = 0.05  # in units; a pretrained leaf that is smaller moves as if it were this large


class Pace(NamedTuple):
    """The user's arguments that say how far a step goes. None stands for the default."""

    total_steps: defaults.Length
    learning_rate: Setting | None
    weight_decay: Setting | None  # of the hidden blocks
    decoupled_decay: Setting | None  # of all parameters

    def check(self) -> None:
        """Raises unless the arguments are valid."""
        if self.total_steps is not None:
            check_count("total_steps", self.total_steps)
        for name in ("learning_rate", "weight_decay", "decoupled_decay"):
            check_setting(name, getattr(self, name))
        if self.weight_decay is not None and self.decoupled_decay is not None:
            raise ValueError(
                f"The orthogonal rule ({here()}) has one weight decay, which is decoupled. Pass "
                "`weight_decay` for the hidden layers, or `decoupled_decay` for all parameters."
            )

    def rate(self, count: Array) -> Any:
        """The learning rate after `count` steps. The user's own schedule is taken as it is."""
        given = self.learning_rate
        if given is not None and (callable(given) or self.total_steps is None):
            return given(count) if callable(given) else given
        peak = defaults.peak_rate(self.total_steps) if given is None else given
        return peak * defaults.schedule(self.total_steps, count)

    def rates(self, roles: Roles, groups: Groups, known: Starts, count: Array) -> Leaves:
        """The learning rate of each trained leaf, with its multipliers and its limit."""
        dtype = roles.layout.dtype
        rate = value_at(self.rate, count, dtype)

        def is_pretrained(i: int) -> Any:
            given = groups.pretrained
            return known[i].origin == starts.PRETRAINED if given is None else i in given

        heads = [i for i, role in roles.of_leaves.items() if role.name == "head"]
        is_new_task = total(jnp.logical_not(is_pretrained(i)) for i in heads) > 0

        def own_rate(i: int) -> Array:
            limit = self._fine_tuning_rate(roles, known, i, count, is_new_task).astype(dtype)
            limited = jnp.where(is_pretrained(i), jnp.minimum(rate, limit), rate)
            return limited * groups.multiplier(i, count, dtype)

        return {i: own_rate(i) for i in known}

    def steps(
        self,
        roles: Roles,
        groups: Groups,
        direction: Leaves,
        params: Leaves,
        old: OrthogonalState,
        new: OrthogonalState,
    ) -> tuple[Leaves, OrthogonalState]:
        """What to add to each of `params`: `-rate · (direction + decay · params)`, after rounding.

        Args:
            old, new: the states before and after the update that gave `direction`. The second is
                returned with the residuals of the rounding.
        """
        layout, count, known = roles.layout, old.steps, roles.layout.numbered(new.starts)
        usual = defaults.weight_decay(self.total_steps)
        given = self.weight_decay if self.decoupled_decay is None else self.decoupled_decay
        decay = value_at(usual if given is None else given, count, layout.dtype)

        def with_decay(i: int) -> Array:
            only_hidden = self.decoupled_decay is None
            if i in groups.without_decay or (only_hidden and i in roles.adam_sizes):
                return direction[i]
            whole = direction[i] + decay * params[i].astype(layout.dtype)
            # An idle layer would fade away, with no gradient to hold it up.
            return jnp.where(direction[i] == 0, 0, whole) if only_hidden else whole

        rates = self.rates(roles, groups, known, count)
        steps = {i: -rates[i] * with_decay(i) for i in direction}
        steps, residuals = rounding.compensated(params, steps, layout.numbered(old.residuals))
        is_taken = functools.partial(jnp.where, new.steps > count)
        residuals = jax.tree.map(is_taken, layout.named(residuals), old.residuals)
        return steps, new._replace(residuals=residuals)

    def _fine_tuning_rate(
        self, roles: Roles, known: Starts, leaf: int, count: Array, is_new_task: Array
    ) -> Array:
        """The largest rate of a pretrained leaf, at which it moves by a small part of itself."""
        part: Any = defaults.FINE_TUNING_HIDDEN
        if leaf in roles.normalised:
            part = jnp.where(is_new_task, defaults.FINE_TUNING_NORMALISED, part)
        if leaf in roles.adam_sizes:
            usual_step = roles.adam_sizes[leaf] / roles.of_leaves[leaf].usual_rms
            part = defaults.FINE_TUNING_OTHERS / usual_step
        in_units = starts.relative_size(roles, known, leaf) / starts.unit(roles, known, leaf)
        rate = defaults.peak_rate(self.total_steps)
        if not callable(self.learning_rate):
            rate *= defaults.schedule(self.total_steps, count)
        return part * rate * jnp.maximum(in_units, _LEAST_SIZE)
