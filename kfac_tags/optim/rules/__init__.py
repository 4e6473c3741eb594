"""The update rules, which turn a gradient into a direction. Each has one file and one name here."""

from collections.abc import Mapping
from typing import Any

from kfac_tags._base.errors import check_choice
from kfac_tags.optim.rules.base import Rule
from kfac_tags.optim.rules.natural import Natural
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.rules.spring import Spring
from kfac_tags.optim.settings import Settings

RULES: dict[str, type[Rule]] = {"natural": Natural, "orthogonal": Orthogonal, "spring": Spring}


def make_rule(name: str, settings: Settings, options: Mapping[str, Any]) -> Rule:
    """The rule of that `name`, given the `settings` and the `options` that the user passed."""
    check_choice("rule", name, RULES)
    return RULES[name].of(settings, options)
