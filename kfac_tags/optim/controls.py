"""The arguments of an optimizer that treat some parameters differently from the rest."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from kfac_tags._base import paths
from kfac_tags._base.errors import here
from kfac_tags.optim.schedules import Setting, check_setting, value_at

Multipliers = Mapping[Any, Setting]  # by the paths of the parameters that they apply to


class Groups(NamedTuple):
    """The leaves that the `Controls` name, by their numbers."""

    without_decay: frozenset[int]
    multiplied: tuple[tuple[frozenset[int], Setting], ...]
    pretrained: frozenset[int] | None  # None leaves it to the rule to find them

    def multiplier(self, leaf: int, count: Array, dtype: Any) -> Any:
        """The product of the rate multipliers that name `leaf`, after `count` steps."""
        own = (factor for leaves, factor in self.multiplied if leaf in leaves)
        return math.prod(value_at(factor, count, dtype) for factor in own)


class Controls:
    """Holds those arguments until the parameters are known."""

    def __init__(
        self, no_decay: paths.Paths, rate_multipliers: Multipliers | None, pretrained: paths.Paths
    ) -> None:
        if not isinstance(rate_multipliers, Mapping | None):
            raise TypeError(
                f"`rate_multipliers` ({here()}) is no dict. Pass paths and their factors, as in "
                '{"encoder": 0.1}.'
            )
        self._no_decay, self._multipliers = no_decay, dict(rate_multipliers or {})
        self._pretrained = pretrained
        for chosen, factor in self._multipliers.items():
            check_setting(f"rate_multipliers[{chosen!r}]", math.nan if factor is None else factor)

    def groups(self, params: Any) -> Groups:
        """Raises if a path names none of `params`."""

        def select(argument: str, chosen: paths.Paths) -> frozenset[int]:
            return frozenset(paths.select(argument, chosen, params))

        multiplied = ((select("rate_multipliers", k), v) for k, v in self._multipliers.items())
        pretrained = None if self._pretrained is None else select("pretrained", self._pretrained)
        return Groups(select("no_decay", self._no_decay), tuple(multiplied), pretrained)
