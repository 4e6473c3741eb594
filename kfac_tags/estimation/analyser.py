"""The `Model` of a loss for each shape that it meets."""

from typing import Any

from kfac_tags._base.errors import FallbackError, FallbackWarning, describe, here, warn
from kfac_tags.blocks.layout import Layout
from kfac_tags.estimation.analysis import LossFunction, Model, Options
from kfac_tags.estimation.micro_batches import Split
from kfac_tags.tracer.tracing import PerShape


class Models:
    """The `Model` of a loss for each shape of its arguments. Reports each fallback once."""

    def __init__(self, loss: LossFunction, options: Options, needs_blocks: bool = True) -> None:
        if not callable(loss):
            raise TypeError(f"The loss at {here()} is not a function. Pass `loss(params, batch)`.")
        self.loss, self.options, self._needs_blocks = loss, options, needs_blocks
        self.layouts: list[Layout] = []
        self._reported: set[str] = set()
        self._known = PerShape(self._prepare)

    def __call__(self, params: Any, batch: Any) -> Model:
        return self._known(params, batch)

    def for_batch(self, params: Any, batch: Any) -> Model:
        """The model that runs on `batch`, or on each of its micro-batches."""
        options = self.options
        return self(params, Split(batch, options.micro_batch_size, options.unsplit).example())

    def _prepare(self, params: Any, batch: Any) -> Model:
        model = Model(self.loss, params, batch, self.options)
        new = {path: why for path, why in model.fallbacks.items() if path not in self._reported}
        if new and self._needs_blocks:
            message = fallback_message(model, new)
            if self.options.strict:
                raise FallbackError(message)
            warn(FallbackWarning(message))
            self._reported.update(new)
        self.layouts.append(model.layout)
        return model


def fallback_message(model: Model, fallbacks: dict[str, str]) -> str:
    listed = "".join(f"\n  params{path}: {why}" for path, why in fallbacks.items())
    return (
        f"Some parameters of {describe(model.loss)} get no structured block:{listed}\n"
        "Their gradients are right, but they may train more slowly. Tag their layers with "
        "`register_dense` and its kin, or accept it by naming them in `diagonal=`."
    )
