"""What an update rule is. `Optimizer` and `scale_by_kfac` run the same rules."""

import abc
import dataclasses
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import jax
from jax import Array

from kfac_tags._base.errors import check_count, check_number, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.analysis.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.options import LossFunction, Options, Purpose
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.observation import Observation, Request
from kfac_tags.optim.schedules import Due


class RuleState(Protocol):
    """The fields that the state of every rule has."""

    @property
    def steps(self) -> Array:
        """The steps that were not skipped."""

    @property
    def sums(self) -> EstimatorState:
        """The running sums of the factors, and the state's format."""


class RefreshDue(NamedTuple):
    """Whether a step updates the factors, and whether it inverts them again."""

    factors: Due = False
    inverses: Due = False


class Damping(NamedTuple):
    """The damping of a step."""

    value: Array
    of_blocks: dict[str, Array]  # with the curvature of weight decay and of untagged terms


State = TypeVar("State", bound=RuleState)


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC, Generic[State]):
    """Turns gradients into directions. A step calls `due`, `request` and `update`.

    After an observation that is not healthy, a rule leaves its state as it was.
    """

    # Whether the steps with no periodic work are worth a program of their own, which frees its
    # activations early but must be compiled.
    separates_idle_steps: ClassVar[bool] = False
    by_sample: ClassVar[bool] = False  # whether it reads each sample's gradient, and no block
    wide_factors: ClassVar[str] = "diagonal"  # by default
    without_factors: ClassVar[str] = "none"  # how reports name the step of a leaf that has none

    curvature_period: int | None
    inverse_period: int | None
    decay: float

    def __post_init__(self) -> None:
        for name in ("curvature_period", "inverse_period"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_number("decay", self.decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")

    @property
    def reads_layers(self) -> bool:
        """Whether the rule measures the layers' inputs and cotangents."""
        return True

    def measured(self, analysis: Analysis) -> Layout:
        """The blocks and the diagonals that the rule keeps sums for."""
        return analysis.layout

    def check(self, state: Any, analysis: Analysis) -> None:
        """Raises unless `state` is one of this rule for this model."""
        statistics.check_state(getattr(state, "sums", state), self.measured(analysis))
        wanted = jax.eval_shape(lambda: self.init(analysis, jax.random.key(0)))
        statistics.check_shapes(state, wanted)

    def size(self, gradient: Leaves, direction: Leaves) -> Array:
        """The squared length of a downhill `direction` that a norm constraint bounds: `ΔᵀPΔ`."""
        return -dot(gradient, direction)

    def analyser(self, loss: LossFunction, options: Options) -> Analyser:
        """Analyses `loss` for what this rule needs."""
        if self.by_sample and (options.micro_batch_size or options.mode == "empirical"):
            raise ValueError(
                f'rule="spring" ({here()}) takes the exact curvature of all samples at once. '
                "Leave out `micro_batch_size` and `mode`."
            )
        if options.wide_factors is None:
            options = dataclasses.replace(options, wide_factors=self.wide_factors)
        return Analyser(loss, options, not self.by_sample, Purpose.TRAINING, self.by_sample)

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
