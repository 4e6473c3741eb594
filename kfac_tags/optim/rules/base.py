"""What an update rule is. `Optimizer` and `scale_by_kfac` run the same rules."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
from jax import Array

from kfac_tags._base.errors import here
from kfac_tags._base.paths import Arrays
from kfac_tags.blocks import statistics
from kfac_tags.blocks.checks import check_shapes
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import LossFunction, Options, Purpose
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import OptimizerState, Outcome, RuleState

LAYERS_DECAY = 0.8  # of factors that are measured on the layers
State = TypeVar("State", bound=RuleState)


class Needs(NamedTuple):
    """What a rule needs to know of the loss, and to have measured and kept for it.

    Attributes:
        analyser: makes the analyser of a loss.
        factors: gives the blocks and the diagonals that it keeps sums for.
        otherwise: how reports name the step of a leaf that has neither.
        curvature: whether it inverts the loss's curvature, so that a loss without any is a fault.
        histories: whether its steps need `OptimizerState`'s last step, and its average gradient.
    """

    analyser: Callable[[LossFunction, Options], Analyser] = functools.partial(
        Analyser, purpose=Purpose.TRAINING
    )
    factors: Callable[[Analysis], Layout] = lambda analysis: analysis.layout
    otherwise: str = "none"
    curvature: bool = True
    histories: Callable[[Settings, Analysis], tuple[bool, bool]] = lambda *_: (False, False)


class Storage(NamedTuple):
    """How `adopt` knows a rule's stored state, and carries it over.

    Attributes:
        own_field: the one of its `fields` that no other rule's state has.
        format: the number that it stores.
        migrated: gives the arrays of a state of any released format, in the present one.
        carried: gives the arrays of an old state that may go into a fresh one.
    """

    fields: tuple[str, ...]
    own_field: str
    format: int = statistics.FORMAT
    migrated: Callable[[Arrays], Arrays] = lambda old: old
    carried: Callable[[Arrays, Arrays], Arrays] = lambda old, fresh: old


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC, Generic[State]):
    """An `init` and an `update`, and for `scale_by_kfac` the part of that which gives a direction.

    After a batch on which something is not finite, a rule leaves its state as it was.
    """

    needs: ClassVar[Needs] = Needs()
    storage: ClassVar[Storage]

    settings: Settings

    @classmethod
    @abc.abstractmethod
    def of(cls, settings: Settings, options: Mapping[str, Any]) -> Self:
        """The rule with its defaults. Raises if an argument does not apply to it."""

    @abc.abstractmethod
    def init(self, analysis: Analysis, key: Array) -> State:
        """The state before the first step."""

    @abc.abstractmethod
    def update(self, batch: SplitBatch, groups: Groups, old: OptimizerState) -> Outcome:
        """One step of `Optimizer`, with the periodic work that is due at it."""

    @abc.abstractmethod
    def precondition(
        self, state: State, batch: SplitBatch, gradient: Leaves
    ) -> tuple[Leaves, State]:
        """The direction for a given `gradient`, which keeps its sign, and the next state."""


def check_state(rule: Rule, state: Any, analysis: Analysis) -> None:
    """Raises unless `state` is one of this `rule` for this model."""
    check_shapes(state, jax.eval_shape(lambda: rule.init(analysis, jax.random.key(0))))


def check_inverting(settings: Settings) -> None:
    """Raises unless `settings` suit a rule that inverts the curvature."""
    if settings.factors is not None:
        raise ValueError(
            f"`factors` ({here()}) is an argument of the orthogonal rule. Leave it out, or "
            'pass rule="orthogonal".'
        )
    if settings.damping is None and not settings.takes_steps:
        raise ValueError(f"`scale_by_kfac` ({here()}) does not tune itself. Pass a `damping`.")
