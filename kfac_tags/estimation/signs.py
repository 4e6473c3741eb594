"""Warns of a loss that is maximised, and so has no curvature."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.errors import FallbackWarning, describe, warn
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis import Analysis
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.options import Purpose
from kfac_tags.graph_matcher.facts import LAYOUT, is_inferred


def check_signs(analyser: Analyser, params: Any, batch: Any) -> None:
    """Warns if some of the loss's weights on `batch` are negative, and none is positive."""
    leaves = jax.tree.leaves((params, batch))
    if any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in leaves):
        return
    analysis = analyser.for_batch(params, batch)
    by_size = analysis.program.purpose is Purpose.TRAINING or not analysis.knows_loss
    if by_size or analyser.options.axis_name is not None or not _may_be_negative(analysis):
        return
    plan = analyser.micro_batches(params, batch)

    def is_maximised(params: Any, batch: Any) -> Array:
        part = plan.part(batch, 0, plan.size)
        forward = Forward(analyser(params, part), params, part, quiet=True)
        return (forward.count > 0) & ~jnp.array([f.weight.any() for f in forward.losses]).any()

    found = meshes.compiled(is_maximised)(params, batch)
    if not isinstance(found, jax.core.Tracer) and found:
        warn(
            FallbackWarning(
                f"No tagged value enters {describe(analysis.loss)} with a positive weight on this "
                "batch, so it has no curvature. Minimise the tagged loss and not its negative. In "
                "a policy gradient, subtract a baseline, or tag the policy with `log_density`."
            )
        )


def _may_be_negative(analysis: Analysis) -> bool:
    """Sums and means give no negative weight, which spares most losses a compilation."""
    facts = analysis.match.facts
    after = facts.flow.downstream(t.outputs[0] for t in analysis.tags if is_inferred(t))
    nodes = {
        facts.producer[v]
        for v in after & facts.flow.upstream(analysis.graph.outputs[:1])
        if v in facts.producer
    }
    for node in nodes:
        if node.name in ("mul", "div"):
            if not all((facts.scalar(v) or 0) > 0 for v in node.inputs if v not in after):
                return True
        elif node.name not in LAYOUT | {"loss_tag", "add", "add_any", "reduce_sum", "select_n"}:
            return True
    return False
