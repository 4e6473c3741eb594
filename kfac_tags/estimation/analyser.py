"""The `Analysis` of a loss for each shape that it meets."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax

from kfac_tags._base import paths
from kfac_tags._base.errors import FallbackError, FallbackWarning, describe, warn
from kfac_tags._base.meshes import shape_of, without_shardings
from kfac_tags.blocks.layout import Layout
from kfac_tags.estimation.analysis.analysis import Analysis, match_layers
from kfac_tags.estimation.analysis.losses import Program, find_losses, no_loss_error
from kfac_tags.estimation.options import Options, Purpose
from kfac_tags.estimation.splitting.part import accepting_parts, own_batch
from kfac_tags.estimation.splitting.splitter import Split, Splitter
from kfac_tags.graph_matcher.batch.examples import by_size
from kfac_tags.tracer.calls import explicit
from kfac_tags.tracer.calls.arguments import PackedLoss
from kfac_tags.tracer.calls.programs import Programs
from kfac_tags.tracer.tracing import PerShape


class Analyser:
    """Analyses a loss once for each shape of its packed arguments, and reports each fallback once.

    Args:
        needs_blocks: whether the caller uses the blocks. If not, a fallback is of no concern.
        by_sample: whether it uses each sample's gradient.
        fallbacks: gives those of an analysis that matter to the caller.

    Attributes:
        layouts: those of the shapes so far.
        programs: those that were compiled with this analyser, and go when it does.
        splitter: gives the `Splitter` for some parameters and a batch.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        options: Options,
        needs_blocks: bool = True,
        purpose: Purpose = Purpose.ESTIMATE,
        by_sample: bool = False,
        fallbacks: Callable[[Analysis], dict[str, str]] = operator.attrgetter("fallbacks"),
    ) -> None:
        self.loss = loss if isinstance(loss, PackedLoss) else PackedLoss(loss)
        self.options, self._needs_blocks = options, needs_blocks
        self._purpose, self._by_sample, self.fallbacks = purpose, by_sample, fallbacks
        self.layouts: list[Layout] = []
        self.programs = Programs()
        self._reported: set[str] = set()
        self._program, self._analysis = PerShape(self._find_losses), PerShape(self._match_layers)
        self.splitter = PerShape(self._make_splitter)

    def __call__(self, params: Any, batch: Any) -> Analysis:
        return self._analysis(params, batch)

    @functools.cached_property
    def for_examples(self) -> "Analyser":
        """An analyser for scoring examples: it reports no fallback, and has no `axis_name`."""
        return Analyser(self.loss, dataclasses.replace(self.options, axis_name=None), False)

    def with_micro_batches(self, size: int) -> "Analyser":
        """The same analyser for another `micro_batch_size`."""
        options = dataclasses.replace(self.options, micro_batch_size=size)
        kind = self._needs_blocks, self._purpose, self._by_sample, self.fallbacks
        return Analyser(self.loss, options, *kind)

    def for_batch(self, params: Any, batch: Any) -> Analysis:
        """The analysis for `batch`, or for each of its micro-batches."""
        return self(params, self.first_part(params, batch))

    def micro_batches(self, params: Any, batch: Any) -> Split:
        """How `batch` is split on one device."""
        is_split = self.options.micro_batch_size is not None
        return self.splitter(params, batch).micro_batches() if is_split else Split()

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
        return not empty.isdisjoint(splitter.examples.axes)

    def first_part(self, params: Any, batch: Any) -> Any:
        """The batch that the loss is called with: `batch`, or the shapes of one micro-batch."""
        plan = self.micro_batches(params, batch)
        if plan.count == 1:
            return batch
        return jax.eval_shape(lambda b: plan.part(b, 0, plan.size), without_shardings(batch))

    def _find_losses(self, params: Any, batch: Any) -> Program:
        params, batch = without_shardings((params, batch))
        unsplit = self._unsplit(batch)
        loss = accepting_parts(self.loss)
        return find_losses(loss, params, batch, self.options, self._purpose, unsplit)

    def _unsplit(self, batch: Any) -> set[int]:
        return paths.select("unsplit", self.options.unsplit, explicit.plain(own_batch(batch)))

    def _make_splitter(self, params: Any, batch: Any) -> Splitter:
        program, unsplit = None, self._unsplit(batch)
        # The loss may fit only a micro-batch. Any other fault is raised when that is analysed.
        with contextlib.suppress(Exception):
            program = self._program(params, batch)
        params, batch = jax.tree.map(jax.typeof, without_shardings((params, batch)))
        examples = program.examples if program else by_size(batch, unsplit)
        return Splitter(self.loss, self.options, params, batch, program, examples).or_as_graphs()

    def _match_layers(self, params: Any, batch: Any) -> Analysis:
        program = self._program(params, batch)
        if not program.tags and self._purpose is not Purpose.HESSIAN:
            raise no_loss_error(self.loss, program)
        analysis = match_layers(self.loss, program, params, self.options, self._by_sample)
        if self._needs_blocks:
            self.report_fallbacks(analysis)
        self.layouts.append(analysis.layout)
        return analysis

    def report_fallbacks(self, analysis: Analysis) -> None:
        """Warns of the fallbacks that are new, or raises under `strict`."""
        found = self.fallbacks(analysis)
        new = {path: why for path, why in found.items() if path not in self._reported}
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
