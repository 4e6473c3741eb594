"""The `Analysis` of a loss for each shape that it meets."""

import dataclasses
import functools
from typing import Any

import jax

from kfac_tags._base.errors import FallbackError, FallbackWarning, check_loss, describe, warn
from kfac_tags._base.meshes import shape_of, without_shardings
from kfac_tags.blocks.layout import Layout
from kfac_tags.estimation.analysis.analysis import Analysis, match_layers
from kfac_tags.estimation.analysis.losses import Program, find_losses, no_loss_error
from kfac_tags.estimation.options import LossFunction, Options, Purpose
from kfac_tags.estimation.splitting.splitter import Plan, Splitter
from kfac_tags.tracer.calls.arguments import of_one_batch
from kfac_tags.tracer.calls.explicit import ShardedLoss
from kfac_tags.tracer.calls.programs import Programs
from kfac_tags.tracer.tracing import PerShape


class Analyser:
    """Analyses a loss once for each shape of its arguments, and reports each fallback once.

    Args:
        needs_blocks: whether the caller uses the blocks. If not, a fallback is of no concern.
        by_sample: whether it uses each sample's gradient.

    Attributes:
        expect: notes the explicit shardings of some parameters and a batch, before they are lost.
        layouts: those of the shapes so far.
        programs: those that were compiled with this analyser, and go when it does.
        splitter: gives the `Splitter` for some parameters and a batch.
    """

    def __init__(
        self,
        loss: LossFunction,
        options: Options,
        needs_blocks: bool = True,
        purpose: Purpose = Purpose.ESTIMATE,
        by_sample: bool = False,
    ) -> None:
        check_loss(loss)
        self.loss = loss if isinstance(loss, ShardedLoss) else ShardedLoss(of_one_batch(loss))
        self.expect, self.options, self._needs_blocks = self.loss.expect, options, needs_blocks
        self._purpose, self._by_sample = purpose, by_sample
        self.layouts: list[Layout] = []
        self.programs = Programs()
        self._reported: set[str] = set()
        self._known = PerShape(self._prepare)
        self.splitter = PerShape(lambda *a: Splitter(self.loss, options, *without_shardings(a)))

    def __call__(self, params: Any, batch: Any) -> Analysis:
        found = self._known(params, batch)
        if isinstance(found, Program):
            raise no_loss_error(self.loss, found)
        return found

    @functools.cached_property
    def for_examples(self) -> "Analyser":
        """An analyser for scoring examples: it reports no fallback, and has no `axis_name`."""
        return Analyser(self.loss, dataclasses.replace(self.options, axis_name=None), False)

    def for_batch(self, params: Any, batch: Any) -> Analysis:
        """The analysis for `batch`, or for each of its micro-batches."""
        return self(params, self.first_part(params, batch))

    def finds_loss(self, params: Any, batch: Any) -> bool:
        """Whether the function has a loss, so that `for_batch` succeeds."""
        return isinstance(self._known(params, self.first_part(params, batch)), Analysis)

    def micro_batches(self, params: Any, batch: Any) -> Plan:
        """How `batch` is cut on one device."""
        is_cut = self.options.micro_batch_size is not None
        return self.splitter(params, batch).micro_batches() if is_cut else Plan()

    def is_empty(self, params: Any, batch: Any) -> bool:
        """Whether `batch` has no examples. Another of its arrays may be empty anyway."""
        leaves, tree = jax.tree.flatten(batch)
        empty = {i for i, a in enumerate(leaves) if jax.typeof(a).shape[:1] == (0,)}
        if not empty:
            return False
        types = [shape_of(jax.typeof(a)) for a in leaves]
        filled = [
            t.update(shape=(2, *t.shape[1:])) if i in empty else t for i, t in enumerate(types)
        ]
        splitter = self.splitter(params, jax.tree.unflatten(tree, filled))
        return not empty.isdisjoint(splitter.examples.leaves)

    def first_part(self, params: Any, batch: Any) -> Any:
        """The batch that the loss is called with: `batch`, or the shapes of one micro-batch."""
        self.expect(params, batch)
        plan = self.micro_batches(params, batch)
        if plan.count == 1:
            return batch
        return jax.eval_shape(lambda b: plan.part(b, 0, plan.size), without_shardings(batch))

    def _prepare(self, params: Any, batch: Any) -> Analysis | Program:
        params, batch = without_shardings((params, batch))
        program = find_losses(self.loss, params, batch, self.options, self._purpose)
        if not program.tags:
            return program
        analysis = match_layers(self.loss, program, params, self.options, self._by_sample)
        if self._needs_blocks:
            self.report_fallbacks(analysis)
        self.layouts.append(analysis.layout)
        return analysis

    def report_fallbacks(self, analysis: Analysis) -> None:
        """Warns of the fallbacks that are new, or raises under `strict`."""
        new = {path: why for path, why in analysis.fallbacks.items() if path not in self._reported}
        if new and self.options.strict:
            raise FallbackError(fallback_message(analysis, new))
        if new:
            warn(FallbackWarning(fallback_message(analysis, new)))
        self._reported.update(new)


def check_likelihood(analysis: Analysis) -> None:
    """Raises if the Gauss-Newton matrix of the losses that were found would leave a term out."""
    if analysis.program.unknown:
        raise no_loss_error(analysis.loss, analysis.program)


def fallback_message(analysis: Analysis, fallbacks: dict[str, str]) -> str:
    listed = "".join(f"\n  params{path}: {why}" for path, why in fallbacks.items())
    return (
        f"Some parameters of {describe(analysis.loss)} get no structured block:{listed}\n"
        "Their gradients are right, but they may train more slowly. Tag their layers with "
        "`register_dense` and its kin, or accept it by naming them in `diagonal=`."
    )
