"""An optimizer's arguments that apply to all of its parameters."""

from typing import Any, NamedTuple

from jax import Array

from kfac_tags._base.errors import check_count, check_number, describe, here
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.optim.schedules import Length, Setting, built_in_schedule, check_setting


class Settings(NamedTuple):
    """The arguments of `Optimizer`. With None, one tunes itself or takes the rule's default."""

    total_steps: Length = None
    learning_rate: Setting | None = None
    momentum: Setting | None = None
    damping: Setting | None = None
    norm_constraint: Setting | None = None
    weight_decay: Setting | None = None
    decoupled_decay: Setting | None = None
    curvature_period: int | None = None
    inverse_period: int | None = None
    decay: float | None = None
    factors: str | None = None
    takes_steps: bool = True  # `scale_by_kfac` gives only directions

    def checked(self) -> "Settings":
        """The same, if each has a value that some rule could take."""
        for name in ("total_steps", "curvature_period", "inverse_period"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        decays = "weight_decay", "decoupled_decay"
        for name in ("learning_rate", "damping", "norm_constraint", *decays):
            check_setting(name, getattr(self, name))
        check_setting("momentum", self.momentum, below=1)
        if self.decay is not None:
            check_number("decay", self.decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")
        return self

    def with_defaults(self, **defaults: Any) -> "Settings":
        """The same, with these values in place of None."""
        return self._replace(**{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def split(self) -> tuple["Settings", dict[str, Array]]:
        """The part that is compiled in, and the arrays, which `inject_hyperparams` may change."""
        arrays = {name: a for name, a in self._asdict().items() if isinstance(a, Array)}
        blanks: dict[str, Any] = dict.fromkeys(arrays, Ellipsis)
        return self._replace(**blanks), arrays

    @property
    def averages(self) -> bool:
        """Whether the step follows an average of the gradients."""
        return self.learning_rate is None and self.momentum is None

    @property
    def tunes(self) -> bool:
        """Whether the step compares the loss with its quadratic approximation."""
        return self.learning_rate is None or self.momentum is None or self.damping is None

    def scheduled(self) -> "Settings":
        """The settings in which a number as the rate has become the peak of a schedule."""
        if (steps := self.total_steps) is None or callable(peak := self.learning_rate):
            return self
        if peak is None:
            raise ValueError(
                f"With `total_steps` ({here()}), `learning_rate` is the peak of a built-in "
                "schedule. Pass a number, or leave out `total_steps`."
            )
        return self._replace(learning_rate=lambda count: peak * built_in_schedule(steps, count))

    def resolve(self, analysis: Analysis) -> "Settings":
        """The settings for this loss. A density has no objective, so nothing can be tuned."""
        if analysis.has_objective:
            return self
        if self.learning_rate is None or self.damping is None:
            raise ValueError(
                f"{describe(analysis.loss)} tags a density and not a loss, so there is no "
                "objective to tune on. Pass `learning_rate` and `damping`, such as 0.05 and 1e-3, "
                'or rule="spring", which tunes itself on the samples.'
            )
        return self.with_defaults(momentum=0.0)
