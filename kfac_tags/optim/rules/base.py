"""What an update rule is. `Optimizer` and `scale_by_kfac` run the same rules."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
from jax import Array

from kfac_tags._base.errors import check_count, check_number, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.options import LossFunction, Options, Purpose
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.observation import Observation, Request
from kfac_tags.optim.schedules import Due, peaks, value_at
from kfac_tags.optim.settings import Recipe, Settings
from kfac_tags.optim.step import Damping, OptimizerState, Outcome, RuleState

LAYERS_DECAY = 0.8  # of factors that are measured on the layers
State = TypeVar("State", bound=RuleState)
# The largest rate of each trained leaf, and the leaves that count as pretrained, if that is known.
Rates = tuple[dict[int, float], frozenset[int] | None]


class RefreshDue(NamedTuple):
    """Whether a step updates the factors, and whether it inverts them again."""

    factors: Due = False
    inverses: Due = False


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC, Generic[State]):
    """Turns gradients into directions by `due`, `request` and `update`, and those into a `step`.

    After an observation that is not healthy, a rule leaves its state as it was.
    """

    needs_curvature: ClassVar[bool] = True  # whether a loss without any is worth a warning
    finds_pretrained: ClassVar[bool] = False  # whether it takes `pretrained`
    without_factors: ClassVar[str] = "none"  # how reports name the step of a leaf that has none

    curvature_period: int | None
    inverse_period: int | None
    decay: float

    def __post_init__(self) -> None:
        for name in ("curvature_period", "inverse_period"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_number("decay", self.decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")

    @classmethod
    @abc.abstractmethod
    def of(cls, recipe: Recipe, options: Mapping[str, Any]) -> Self:
        """The rule for the user's arguments. Raises if one of them does not apply to it."""

    @abc.abstractmethod
    def complete(self, given: Settings) -> Settings:
        """`given`, with the rule's defaults. Raises if a setting does not apply to it."""

    def analyser(self, loss: LossFunction, options: Options) -> Analyser:
        """Analyses `loss` for what this rule needs."""
        return Analyser(loss, options, purpose=Purpose.TRAINING)

    def measured(self, analysis: Analysis) -> Layout:
        """The blocks and the diagonals that the rule keeps sums for."""
        return analysis.layout

    def histories(self, analysis: Analysis, settings: Settings) -> tuple[bool, bool]:
        """Whether its steps need an `OptimizerState`'s last step, and its average gradient."""
        return False, False

    def rates(self, analysis: Analysis, settings: Settings, groups: Groups, params: Any) -> Rates:
        """What `explain` reports of the learning rates."""
        if (rate := settings.rate) is None:
            return {}, frozenset()

        def multiplied(count: Array) -> Leaves:
            dtype = analysis.layout.dtype
            common = value_at(rate, count, dtype)
            return {i: common * groups.multiplier(i, count, dtype) for i in analysis.params}

        return peaks(multiplied, settings.total_steps), frozenset()

    def check(self, state: Any, analysis: Analysis) -> None:
        """Raises unless `state` is one of this rule for this model."""
        statistics.check_state(getattr(state, "sums", state), self.measured(analysis))
        wanted = jax.eval_shape(lambda: self.init(analysis, jax.random.key(0)))
        statistics.check_shapes(state, wanted)

    @abc.abstractmethod
    def init(self, analysis: Analysis, key: Array) -> State:
        """The state before the first step."""

    @abc.abstractmethod
    def due(self, state: State, early: Due = False) -> RefreshDue:
        """What the next step refreshes. `early` cuts the inverses' default period short."""

    @abc.abstractmethod
    def request(self, state: State, batch: SplitBatch, due: RefreshDue) -> Request:
        """What the step is to measure on its batch."""

    @abc.abstractmethod
    def update(
        self,
        state: State,
        observed: Observation,
        gradient: Leaves,
        damping: Damping,
        due: RefreshDue,
    ) -> tuple[Leaves, State]:
        """The preconditioned `gradient`, which keeps its sign, and the next state."""

    @abc.abstractmethod
    def step(
        self, batch: SplitBatch, groups: Groups, settings: Settings, old: OptimizerState
    ) -> Outcome:
        """One step of `Optimizer`, with the periodic work that is due at it."""


def check_curvature_recipe(recipe: Recipe) -> None:
    """Raises unless `recipe` suits a rule that inverts the curvature."""
    if recipe.factors is not None:
        raise ValueError(
            f"`factors` ({here()}) is an argument of the orthogonal rule. Leave it out, or "
            'pass rule="orthogonal".'
        )
    if recipe.damping is None and not recipe.takes_steps:
        raise ValueError(f"`scale_by_kfac` ({here()}) does not tune itself. Pass a `damping`.")
