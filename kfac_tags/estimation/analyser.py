"""The `Analysis` of a loss for each shape that it meets."""

from typing import Any

from kfac_tags._base.devices import without_shardings
from kfac_tags._base.errors import FallbackError, FallbackWarning, describe, here, warn
from kfac_tags.blocks.layout import Layout
from kfac_tags.estimation.analysis import Analysis, match_layers
from kfac_tags.estimation.losses import Program, find_losses, no_loss_error
from kfac_tags.estimation.micro_batches import Split
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.tracer.tracing import PerShape


class Analyser:
    """Analyses a loss once for each shape of its arguments, and reports each fallback once.

    Args:
        needs_blocks: whether the caller uses the blocks. If not, a fallback is of no concern.

    Attributes:
        layouts: those of the shapes so far.
    """

    def __init__(self, loss: LossFunction, options: Options, needs_blocks: bool = True) -> None:
        if not callable(loss):
            raise TypeError(f"The loss at {here()} is not a function. Pass `loss(params, batch)`.")
        self.loss, self.options, self._needs_blocks = loss, options, needs_blocks
        self.layouts: list[Layout] = []
        self._reported: set[str] = set()
        self._known = PerShape(self._prepare)

    def __call__(self, params: Any, batch: Any) -> Analysis:
        found = self._known(params, batch)
        if isinstance(found, Program):
            raise no_loss_error(self.loss, found.graph)
        return found

    def for_batch(self, params: Any, batch: Any) -> Analysis:
        """The analysis for `batch`, or for each of its micro-batches."""
        return self(params, self._example(batch))

    def finds_loss(self, params: Any, batch: Any) -> bool:
        """Whether the function tags a loss, so that `for_batch` succeeds."""
        return isinstance(self._known(params, self._example(batch)), Analysis)

    def _example(self, batch: Any) -> Any:
        return Split(batch, self.options.micro_batch_size, self.options.unsplit).example()

    def _prepare(self, params: Any, batch: Any) -> Analysis | Program:
        params, batch = without_shardings((params, batch))
        program = find_losses(self.loss, params, batch, self.options)
        if not program.tags:
            return program
        analysis = match_layers(self.loss, program, params, self.options)
        new = {path: why for path, why in analysis.fallbacks.items() if path not in self._reported}
        if new and self._needs_blocks:
            message = fallback_message(analysis, new)
            if self.options.strict:
                raise FallbackError(message)
            warn(FallbackWarning(message))
            self._reported.update(new)
        self.layouts.append(analysis.layout)
        return analysis


def fallback_message(analysis: Analysis, fallbacks: dict[str, str]) -> str:
    listed = "".join(f"\n  params{path}: {why}" for path, why in fallbacks.items())
    return (
        f"Some parameters of {describe(analysis.loss)} get no structured block:{listed}\n"
        "Their gradients are right, but they may train more slowly. Tag their layers with "
        "`register_dense` and its kin, or accept it by naming them in `diagonal=`."
    )
