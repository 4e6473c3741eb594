"""The first part of a step: the loss, its gradient and the factors, from one forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting.parts import Index
from kfac_tags.estimation.splitting.split_batch import SplitBatch, Totals
from kfac_tags.kernels.reductions import dot, total
from kfac_tags.optim.adaptive import quadratic
from kfac_tags.optim.controls import Groups
from kfac_tags.optim.schedules import Due, when


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The loss on one batch, plus `weight_decay / 2 * |leaf|²` for the leaves that have one."""

    batch: SplitBatch
    groups: Groups
    weight_decay: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def params(self) -> Leaves:
        """The trained leaves, in the dtype of the curvature."""
        return {i: a.astype(self.batch.analysis.layout.dtype) for i, a in self.batch.params.items()}

    def penalty_form(self, vectors: Sequence[Leaves]) -> Array:
        """`VᵀWV`, for the Hessian `W` of the weight decay."""
        roots = [{i: jnp.sqrt(w) * v[i] for i, w in self.weight_decay.items()} for v in vectors]
        return quadratic.inner_products(roots).astype(self.batch.analysis.layout.dtype)


class Request(NamedTuple):
    """What a rule wants added to its running `sums` at one `step`, if that is `due`."""

    sums: EstimatorState
    decay: Any
    key: Array  # raw key data
    step: Array
    due: Due
    measure: Callable[[Forward, Array], Measurement]  # of a part of the batch and a key
    subsample: SplitBatch | None = None  # measured in a pass of its own, in place of the batch
    limit: Any = None  # a batch with more suboptimality is an outlier, and is not healthy


class Evaluation(NamedTuple):
    """The objective at the parameters before the step."""

    gradient: Leaves
    loss: Array | None = None  # an optax transformation is given only the gradient
    suboptimality: Array | None = None  # how far the loss could still fall, if the step tunes


class Observation(NamedTuple):
    """All that a step learns from its batch."""

    batch: SplitBatch  # through which a rule can read the layers' rows
    evaluation: Evaluation
    aux: chex.ArrayTree | None
    sums: Any  # the request's, with this batch if that was due and it is healthy; or None
    healthy: Array  # whether all is finite, and the batch is no outlier


def observe(objective: Objective, request: Request | None, with_suboptimality: bool) -> Observation:
    """Evaluates `objective`, and measures any factors in the same forward pass."""
    batch = objective.batch

    def evaluate(forward: Forward) -> Totals[Evaluation, None]:
        (loss, aux, grads), dtype = forward.value_and_grad(), batch.analysis.layout.dtype
        grads = {i: a.astype(dtype) for i, a in grads.items()}
        grads |= {i: grads[i] + w * objective.params[i] for i, w in objective.weight_decay.items()}
        suboptimality = (
            quadratic.suboptimality(forward, loss).astype(dtype) if with_suboptimality else None
        )
        return Totals(Evaluation(grads, loss, suboptimality), None, aux)

    if request is None or batch.kept is not None or request.subsample is not None:
        # Outside the branches, the gradient is compiled once.
        evaluation, _, aux = batch.with_effects().reduce(lambda forward, _: evaluate(forward))
        return observe_factors(batch, request, evaluation, aux)

    # Micro-batches keep no forward pass, so each gives its gradient and its factors together.
    def both(forward: Forward, part: Index) -> Totals[Any, Any]:
        evaluation, _, aux = evaluate(forward)
        means, sums = _measure(batch, request, forward, part)
        return Totals((evaluation, means), sums, aux)

    def with_factors() -> tuple[Any, ...]:
        (evaluation, means), sums, aux = batch.with_effects().reduce(both)
        new = Measurement(means, sums).state()
        return evaluation, aux, *_added(request, new, _is_healthy(evaluation, request))

    def without_factors() -> tuple[Any, ...]:
        evaluation, _, aux = batch.with_effects().reduce(lambda forward, _: evaluate(forward))
        return evaluation, aux, request.sums, _is_healthy(evaluation, request)

    return Observation(batch, *when(request.due, with_factors, without_factors))


def observe_factors(
    batch: SplitBatch, request: Request | None, evaluation: Evaluation, aux: Any = None
) -> Observation:
    """Measures the factors of a batch whose `evaluation` is known."""
    healthy = _is_healthy(evaluation, request)
    if request is None:
        return Observation(batch, evaluation, aux, None, healthy)

    def add() -> tuple[EstimatorState, Array]:
        read = request.subsample or batch
        new = read.measure(functools.partial(_measure, read, request))
        sums, is_added = _added(request, new, healthy)
        # A few examples may be all padding, which says nothing against the step.
        return sums, is_added if read is batch else healthy

    with jax.named_scope("factors"):
        sums, healthy = when(request.due, add, lambda: (request.sums, healthy))
    return Observation(batch, evaluation, aux, sums, healthy)


def _is_healthy(evaluation: Evaluation, request: Request | None) -> Array:
    gradient, loss, suboptimality = evaluation
    is_finite = jnp.isfinite(total([0 if loss is None else loss, dot(gradient, gradient)]))
    if request is None or request.limit is None or suboptimality is None:
        return is_finite
    return is_finite & ~(suboptimality > request.limit)


def _measure(batch: SplitBatch, request: Request, forward: Forward, part: Index) -> Measurement:
    key = jax.random.wrap_key_data(request.key, impl="threefry2x32")
    return request.measure(forward, jax.random.fold_in(key, request.step * batch.count + part))


def _added(request: Request, new: EstimatorState, healthy: Array) -> tuple[EstimatorState, Array]:
    healthy &= statistics.is_finite(new)
    return statistics.accumulate(request.sums, new, request.decay, healthy), healthy
