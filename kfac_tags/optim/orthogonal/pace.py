"""From the orthogonal rule's directions to its steps: the learning rate and the weight decay."""

from typing import Any, NamedTuple

from jax import Array

from kfac_tags._base.errors import check_count, here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.orthogonal import defaults
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.schedules import Setting, check_setting, value_at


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

    def steps(
        self, roles: Roles, groups: Groups, direction: Leaves, params: Leaves, count: Array
    ) -> Leaves:
        """What step `count` adds to each of `params`: `-rate · (direction + decay · params)`."""
        dtype = roles.layout.dtype
        rate, decayed = value_at(self.rate, count, dtype), set(direction) - groups.without_decay
        if (decay := self.decoupled_decay) is None:
            decayed -= set(roles.of_leaves)
            usual = defaults.weight_decay(self.total_steps)
            decay = usual if self.weight_decay is None else self.weight_decay
        decay = value_at(decay, count, dtype)

        def step(i: int) -> Array:
            whole = direction[i] + decay * params[i].astype(dtype) if i in decayed else direction[i]
            return -rate * groups.multiplier(i, count, dtype) * whole

        return {i: step(i) for i in direction}
