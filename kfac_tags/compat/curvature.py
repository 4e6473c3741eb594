"""The preconditioner of a `value_and_grad` function, from the tags that it binds on its way."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import FallbackWarning, describe, warn
from kfac_tags.blocks.checks import check_shapes
from kfac_tags.blocks.factors import embedded
from kfac_tags.blocks.layout import Leaves
from kfac_tags.compat.arguments import MODES, Arguments
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.analysis.losses import pruned
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.options import Options, Purpose
from kfac_tags.estimation.passes import probes
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.graph_matcher.facts import is_inferred, loss_inputs
from kfac_tags.optim.observation import Evaluation, observe_factors
from kfac_tags.optim.rules.natural import Natural, PreconditionerState, RefreshDue
from kfac_tags.optim.settings import Settings
from kfac_tags.tracer.running.interpreter import run
from kfac_tags.tracer.tracing import PerShape, trace

# A state by the paths of its arrays, so that a pickle of it names no class of the engine's. It has
# no key, which a program's `1.0 * x` copy would round.
Stored = dict[str, Array]
DATA_SEEN = "data_seen"  # the examples so far, which a state holds only if a schedule needs them


class _Rule(Natural):
    damps_scalars_exactly = True


class Preconditioner:
    """The K-FAC matrix of `function(params, *args)`, whose last argument is the batch."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._arguments = arguments
        self._rule = _Rule(
            Settings(
                curvature_period=arguments.curvature_update_period,
                inverse_period=arguments.inverse_update_period,
                decay=arguments.curvature_ema,
            )
        )
        options = Options(
            mode=MODES[arguments.estimation_mode or "fisher_gradients"],
            diagonal=lambda _: arguments.register_only_generic,
            keep_zero_rows=True,
            axis_name=arguments.pmap_axis_name if arguments.multi_device else None,
        )
        loss = _tags_of(function)
        self._analyser = Analyser(loss, options, purpose=Purpose.TRAINING, by_sample=True)

    def _fresh(self, analysis: Analysis) -> PreconditionerState:
        return self._rule.init(analysis, jax.random.key(0))

    def init(self, params: Any, args: tuple[Any, ...]) -> Stored:
        """The state before the first batch."""
        analysis = self._analyser(params, args)
        if _needs_signs(analysis):
            warn(
                FallbackWarning(
                    f"Some layers of {describe(analysis.loss)} mix the samples, or see none. Their "
                    "exact factors would take a backward pass for each sample, so they get "
                    "unbiased estimates from random signs. All other factors are exact."
                )
            )
        return _stored(self._fresh(analysis))

    def precondition(
        self,
        stored: Stored,
        params: Any,
        args: tuple[Any, ...],
        key: Array,
        evaluation: Evaluation,
        damping: Array | None,
    ) -> tuple[Leaves, Stored, Array]:
        """The preconditioned gradient, the next state, and whether all was finite.

        Without a `damping`, it only adds the batch to the factors, which do not decay.
        """
        batch = SplitBatch(self._analyser, params, args, as_written=True)
        rule, layout = self._rule, batch.analysis.layout
        state = self._restored(stored, batch.analysis)._replace(
            key=jax.random.bits(key, (2,), "u4")
        )
        due = RefreshDue(True) if damping is None else rule.due(state)
        size = self._arguments.batch_size_extractor(args[-1])
        request = rule.request(state, due)._replace(measure=functools.partial(_measure, size))
        if damping is None:
            request = request._replace(decay=1.0)
        gradient = {i: evaluation.gradient[i] for i in batch.params if evaluation.gradient}
        observed = observe_factors(batch, request, evaluation._replace(gradient=gradient))
        if damping is None:
            return {}, _stored(state._replace(sums=observed.sums)), observed.healthy
        dampings = dict.fromkeys(layout.weights, damping.astype(layout.dtype))
        direction, state = rule.direction(state, observed, gradient, dampings, due)
        return direction, _stored(state), observed.healthy

    def _restored(self, stored: Stored, analysis: Analysis) -> PreconditionerState:
        fresh = jax.eval_shape(lambda: self._fresh(analysis))
        wanted = _stored(fresh)
        stored = {k: a for k, a in stored.items() if k != DATA_SEEN}
        stored |= {k: embedded(stored[k], a.shape) for k, a in wanted.items() if k in stored}
        check_shapes(stored, wanted)
        return jax.tree.map_with_path(lambda path, a: stored.get(_name(path), a), fresh)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _stored(state: PreconditionerState) -> Stored:
    return {_name(path): a for path, a in jax.tree.leaves_with_path(state) if _name(path) != "key"}


def _tags_of(function: Callable[..., Any]) -> Callable[[Any, Any], Array]:
    """A loss that runs `function` only as far as its tags, and so leaves out local energies."""
    graphs = PerShape(lambda params, args: pruned(trace(function, (params, *args)).graph()))

    @functools.wraps(function)
    def loss(params: Any, args: Any) -> Array:
        outputs = run(graphs(params, args), jax.tree.leaves((params, args)), keep_tags=True)[0]
        return outputs[0] if outputs else jnp.zeros(())

    return loss


def _needs_signs(analysis: Analysis) -> bool:
    """Whether the exact mode would take a pass for each sample of a wavefunction."""
    sizes = [math.prod(var.stacked_shape) for var in loss_inputs(analysis.tags)]
    counts = [subaxis.size for subaxis in analysis.row_map.samples.of_input.values()]
    return sizes == counts and probes.count_passes(analysis) > len(sizes)


def _measure(batch_size: int | None, forward: Forward, key: Array) -> Measurement:
    """Measures as kfac-jax does: batches weigh the same, and values count over the batch size."""
    analysis, losses = forward.analysis, list(forward.losses)
    for i, (tag, loss) in enumerate(zip(analysis.tags, forward.losses)):
        if batch_size and not is_inferred(tag):
            count = loss.family.count(loss.weight.shape, len(tag.inputs[0].graph.stack))
            losses[i] = dataclasses.replace(loss, weight=loss.weight * count / batch_size)
    forward = forward.replace(losses=losses, count=jnp.ones_like(forward.count))
    return measure(forward, key, mode="sampled" if _needs_signs(analysis) else None)
