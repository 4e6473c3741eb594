"""An optimizer's settings."""

from typing import NamedTuple

from kfac_tags._base.errors import describe
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.optim.schedules import Setting


class Settings(NamedTuple):
    """The settings of a step. Those that are None tune themselves."""

    rate: Setting | None
    momentum: Setting | None
    damping: Setting | None
    norm_constraint: Setting | None
    decoupled_decay: Setting | None = None  # None is 0
    repeats_last_step: bool = True  # if not, the rule holds the momentum itself

    @property
    def averages(self) -> bool:
        """Whether the step follows an average of the gradients."""
        return self.rate is None and self.momentum is None

    @property
    def tunes(self) -> bool:
        """Whether the step needs the quadratic approximation."""
        return self.rate is None or self.momentum is None or self.damping is None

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
