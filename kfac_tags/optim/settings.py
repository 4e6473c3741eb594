"""An optimizer's arguments: those that make its rule, and those that size its steps."""

from typing import Any, NamedTuple

from jax import Array

from kfac_tags._base.errors import describe, here
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.optim.orthogonal import defaults
from kfac_tags.optim.schedules import Setting


class Recipe(NamedTuple):
    """The arguments that make a rule. All rules but the natural one hold the momentum."""

    rule: str
    damping: Setting | None
    momentum: Setting | None
    curvature_period: int | None
    inverse_period: int | None
    decay: float | None
    factors: str | None
    total_steps: defaults.Length = None
    takes_steps: bool = False  # `scale_by_kfac` gives only directions

    def split(self) -> tuple["Recipe", dict[str, Array]]:
        """The part that is compiled in, and the arrays, which `inject_hyperparams` may change."""
        arrays = {name: a for name, a in self._asdict().items() if isinstance(a, Array)}
        blanks: dict[str, Any] = dict.fromkeys(arrays, Ellipsis)
        return self._replace(**blanks), arrays


class Settings(NamedTuple):
    """The settings of a step. Those that are None tune themselves, or take the rule's default."""

    rate: Setting | None
    momentum: Setting | None
    damping: Setting | None
    norm_constraint: Setting | None
    weight_decay: Setting | None
    decoupled_decay: Setting | None
    total_steps: int | None

    @property
    def averages(self) -> bool:
        """Whether the step follows an average of the gradients."""
        return self.rate is None and self.momentum is None

    @property
    def tunes(self) -> bool:
        """Whether the step compares the loss with its quadratic approximation."""
        return self.rate is None or self.momentum is None or self.damping is None

    def scheduled(self) -> "Settings":
        """The settings in which a number as the rate has become the peak of a schedule."""
        if self.total_steps is None or callable(peak := self.rate):
            return self
        if peak is None:
            raise ValueError(
                f"With `total_steps` ({here()}), `learning_rate` is the peak of a built-in "
                "schedule. Pass a number, or leave out `total_steps`."
            )
        return self._replace(rate=lambda count: peak * defaults.schedule(self.total_steps, count))

    def resolve(self, analysis: Analysis) -> "Settings":
        """The settings for this loss. A density has no objective, so nothing can be tuned."""
        if analysis.has_objective:
            return self
        if self.rate is None or self.damping is None:
            raise ValueError(
                f"{describe(analysis.loss)} tags a density and not a loss, so there is no "
                "objective to tune on. Pass `learning_rate` and `damping`, such as 0.05 and 1e-3."
            )
        return self._replace(momentum=0.0 if self.momentum is None else self.momentum)
