"""The natural rule's damping, as set or as tuned on the batch."""

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks import statistics
from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.graph_matcher.layers.heads import find_heads
from kfac_tags.kernels.reductions import dot, joined
from kfac_tags.optim.adaptive import tuning
from kfac_tags.optim.adaptive.tuning import TuningState
from kfac_tags.optim.schedules import Due
from kfac_tags.optim.step import StepContext


def choose_damping(
    context: StepContext, tuned: TuningState, last: Leaves
) -> tuple[Array, dict[str, Array], TuningState]:
    """Takes in the new batch, and keeps a self-tuned damping in range of the curvature.

    The second result adds the curvature of weight decay and of untagged terms, for each block.
    """
    objective, (gradient, _, suboptimality) = context.objective, context.observed.evaluation
    analysis = objective.batch.analysis
    if suboptimality is not None:
        tuned = tuning.observe(tuned, context.steps, dot(gradient, last), suboptimality)
    ridge = value = context.value("damping")
    if value is None or ridge is None:
        elements = sum(a.size for a in objective.params.values())
        curvature = statistics.estimate(context.observed.sums)
        mean = statistics.total_trace(curvature) / elements
        weakest = _weakest_output(analysis, curvature) if analysis.learns_variance else mean
        tuned = tuning.bound_damping(
            tuned, mean, jnp.minimum(weakest, mean), analysis.width_per_row
        )
        value = jnp.where(tuned.damping > 0, tuned.damping, 1)
        ridge = value + tuned.untagged
    decays, weights = objective.weight_decay, analysis.layout.weights
    return value, {name: ridge + decays.get(i, 0) for name, i in weights.items()}, tuned


def _weakest_output(analysis: Analysis, curvature: statistics.Curvature) -> Array:
    """The least mean eigenvalue of one output of an output layer, or of one diagonal.

    A mean's curvature grows as its learned variance falls, and the variance's own does not. A
    damping that suits the mean would hold the variance still.
    """
    heads = find_heads(analysis.match)
    found = [a.mean()[None] for a in curvature.diagonals.values()]
    for matrix, block in zip(analysis.match.matrices, analysis.layout.blocks):
        if matrix in heads:
            found.append(Kronecker.of(curvature.blocks[block.name]).diagonal().mean(1).ravel())
    means = joined([*found, jnp.zeros(1, analysis.layout.dtype)])
    return jnp.where(means > 0, means, jnp.inf).min()


def adapt_damping(
    context: StepContext, tuned: TuningState, is_due: Due, predicted: Array, moved: Leaves
) -> TuningState:
    """Compares the `predicted` change of the objective with its change at `moved`."""
    objective, count, loss = context.objective, context.steps, context.observed.evaluation.loss
    assert loss is not None
    loss = loss.astype(objective.batch.analysis.loss_dtype)

    def adapt() -> Array:
        change = objective.batch.loss(moved).astype(loss.dtype) - loss
        penalties = objective.penalty_form([moved, objective.params])
        change = change.astype(predicted.dtype) + (penalties[0, 0] - penalties[1, 1]) / 2
        return tuning.adapt_damping(tuned, count, change, predicted)

    # A change that is lost in the loss's rounding says nothing about the approximation.
    visible = jnp.abs(predicted) > 8 * jnp.finfo(loss.dtype).eps * jnp.abs(loss)
    due = is_due & (tuned.damping > 0)
    relaxed = jnp.where(due, tuned.damping * tuning.damping_factor(tuned, count), tuned.damping)
    return tuned._replace(damping=lax.cond(due & visible, adapt, lambda: relaxed))
