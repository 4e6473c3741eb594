"""Checks what only the data shows of a loss's weights and targets, on a first batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.errors import FallbackWarning, NoLossError, describe, warn
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import Purpose
from kfac_tags.estimation.passes.forward import Forward


def _holds(analyser: Analyser, params: Any, batch: Any, test: Callable[[Forward], Array]) -> bool:
    """Whether `test` is known to hold for the first micro-batch."""
    leaves = jax.tree.leaves((params, batch))
    is_abstract = any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in leaves)
    if is_abstract or analyser.options.axis_name is not None:
        return False
    plan = analyser.micro_batches(params, batch)

    def of_first(params: Any, batch: Any) -> Array:
        part = plan.part(batch, 0, plan.size)
        return test(Forward(analyser(params, part), params, part, without_effects=True))

    found = meshes.compiled(of_first)(params, batch)
    return not isinstance(found, jax.core.Tracer) and bool(found)


def check_signs(analyser: Analyser, params: Any, batch: Any) -> None:
    """Warns if some of the loss's weights on `batch` are negative, and none is positive."""
    analysis = analyser.for_batch(params, batch)
    by_size = analysis.program.purpose is Purpose.TRAINING or not analysis.knows_loss

    def is_maximised(forward: Forward) -> Array:
        return (forward.count > 0) & ~jnp.array([f.weight.any() for f in forward.losses]).any()

    if not by_size and analysis.has_weights and _holds(analyser, params, batch, is_maximised):
        warn(
            FallbackWarning(
                f"No tagged value enters {describe(analysis.loss)} with a positive weight on this "
                "batch, so it has no curvature. Minimise the tagged loss and not its negative. In "
                "a policy gradient, subtract a baseline, or tag the policy with `log_density`."
            )
        )


def check_likelihood_weights(analyser: Analyser, params: Any, batch: Any) -> None:
    """Raises if a weight on `batch` is negative."""
    analysis = analyser.for_batch(params, batch)

    def is_signed(forward: Forward) -> Array:
        return jnp.array([(weight < 0).any() for weight in forward.signed_weights]).any()

    if analysis.has_weights and _holds(analyser, params, batch, is_signed):
        raise NoLossError(
            f"Some values enter {describe(analysis.loss)} with a negative weight, so it is no "
            "negative log-likelihood. Pass the loss of the observations alone."
        )


def check_labels(analyser: Analyser, params: Any, batch: Any) -> None:
    """Raises if a cross-entropy that needs one-hot labels gets others."""
    analysis = analyser.for_batch(params, batch)
    lines = [t.line for t in analysis.tags if t.params["family"].needs_one_hot]

    def is_mixed(forward: Forward) -> Array:
        return forward.has_mixed_labels

    if lines and _holds(analyser, params, batch, is_mixed):
        raise NoLossError(
            f"{describe(analysis.loss)} takes the logarithm of a sum of several probabilities at "
            f"{', '.join(lines)}, which is no cross-entropy and is not convex. Use `hessian`, or "
            "tag the loss whose curvature you want."
        )
