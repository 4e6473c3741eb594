"""From an optimizer's arguments to its rule and its settings, with each rule's defaults."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from kfac_tags._base.errors import check_choice, here
from kfac_tags.optim.orthogonal import defaults
from kfac_tags.optim.rules import spring
from kfac_tags.optim.rules.base import Rule
from kfac_tags.optim.rules.natural import Natural
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.rules.spring import Spring
from kfac_tags.optim.schedules import Setting
from kfac_tags.optim.settings import Settings

LAYERS_DECAY = 0.8
_OF_LAYERS = ("mode", "sharing", "keep_zero_rows")  # the options that say how to measure layers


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

    def make_rule(self, options: Mapping[str, Any]) -> Rule:
        """The rule, given the `options` that the user passed."""
        check_choice("rule", self.rule, ("natural", "orthogonal", "spring"))
        factors = self._choose_factors(options)
        usual = defaults.factor_decay(self.total_steps) if factors == "gradient" else LAYERS_DECAY
        periods = self.curvature_period, self.inverse_period
        refreshing = *periods, usual if self.decay is None else self.decay
        if self.rule == "orthogonal":
            damping = defaults.DAMPING if self.damping is None else self.damping
            has_mode, length = "mode" in options, self.total_steps
            return Orthogonal(
                *refreshing, length, self.momentum, damping, factors, has_mode, self.takes_steps
            )
        if self.rule == "natural":
            return Natural(*refreshing)
        if self.damping is None:
            raise _untuned("damping", "1e-3")
        if any(period not in (None, 1) for period in periods):
            raise ValueError(
                f'rule="spring" ({here()}) keeps no factors, and solves anew at each step. Leave '
                "out `curvature_period` and `inverse_period`."
            )
        momentum = spring.MOMENTUM if self.momentum is None else self.momentum
        return Spring(*refreshing, momentum, self.damping)

    def _choose_factors(self, options: Mapping[str, Any]) -> str:
        if self.rule != "orthogonal":
            if self.factors is not None:
                raise ValueError(
                    f"`factors` ({here()}) is an argument of the orthogonal rule. Leave it out, or "
                    'pass rule="orthogonal".'
                )
            return "layers"
        given = [name for name in _OF_LAYERS if name in options]
        if self.factors is None:
            return "layers" if given else "gradient"
        check_choice("factors", self.factors, ("gradient", "layers"))
        if given and self.factors == "gradient":
            raise ValueError(
                f'factors="gradient" ({here()}) measures no layers, so `{given[0]}` would do '
                'nothing. Leave it out, or pass factors="layers".'
            )
        return self.factors

    def split(self) -> tuple["Recipe", dict[str, Array]]:
        """The part that is compiled in, and the arrays, which `inject_hyperparams` may change."""
        arrays = {name: a for name, a in self._asdict().items() if isinstance(a, Array)}
        blanks: dict[str, Any] = dict.fromkeys(arrays, Ellipsis)
        return self._replace(**blanks), arrays


def _untuned(name: str, example: str) -> ValueError:
    return ValueError(
        f'rule="spring" ({here()}) does not tune itself. Pass a `{name}`, such as {example}.'
    )


def complete(given: Settings, rule: Rule, total_steps: int | None) -> Settings:
    """`given`, with the defaults of `rule` and the schedule over `total_steps`."""
    if isinstance(rule, Orthogonal):
        if given.norm_constraint is not None:
            raise ValueError(
                f"`norm_constraint` ({here()}) bounds a natural gradient, and the orthogonal "
                'rule\'s steps have a fixed size. Leave it out, or pass rule="natural".'
            )
        return Settings(1.0, 0.0, rule.damping, None, repeats_last_step=False)
    if isinstance(rule, Spring):
        if given.rate is None:
            raise _untuned("learning_rate", "0.05 for a wavefunction or 1 for least squares")
        given = given._replace(momentum=rule.momentum, repeats_last_step=False)
    if total_steps is None or callable(given.rate):
        return given
    if (peak := given.rate) is None:
        raise ValueError(
            f"With `total_steps` ({here()}), `learning_rate` is the peak of a built-in schedule. "
            "Pass a number, or leave out `total_steps`."
        )
    return given._replace(rate=lambda count: peak * defaults.schedule(total_steps, count))
