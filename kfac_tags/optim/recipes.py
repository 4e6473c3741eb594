"""The update rules by their names. A new rule needs its file in `rules/`, and an entry here."""

from collections.abc import Mapping
from typing import Any

from kfac_tags._base.errors import check_choice
from kfac_tags.optim.rules.base import Rule
from kfac_tags.optim.rules.natural import Natural
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.rules.spring import Spring
from kfac_tags.optim.settings import Recipe

RULES: dict[str, type[Rule]] = {"natural": Natural, "orthogonal": Orthogonal, "spring": Spring}


def make_rule(recipe: Recipe, options: Mapping[str, Any]) -> Rule:
    """The rule that `recipe` names, given the `options` that the user passed."""
    check_choice("rule", recipe.rule, RULES)
    return RULES[recipe.rule].of(recipe, options)
