"""Which rows of a layer count towards its input factor."""

import math
from collections.abc import Hashable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.estimation.passes import probes
from kfac_tags.estimation.passes.forward import Forward, has_given_weights
from kfac_tags.estimation.per_example import rows
from kfac_tags.graph_matcher.facts import Facts, loss_inputs
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tags import kinds
from kfac_tags.tracer.primitives import COPIES, RESHAPES

Masks = dict[Use, Array]  # [row, group]


def counted_rows(forward: Forward, reached: Mapping[Use, Array]) -> Masks:
    """The rows that a cotangent has `reached`, or with `keep_zero_rows` all that were computed.

    Layers with one input get one mask, so the compiler computes their input factor once.
    """
    if forward.analysis.options.keep_zero_rows:
        return {use: _computed(forward, use) for use in reached}
    facts = forward.analysis.match.facts
    keys = {use: (_input_key(facts, use), mask.shape) for use, mask in reached.items()}
    shared: dict[Hashable, Array] = {}
    for use, key in keys.items():
        shared[key] = shared[key] | reached[use] if key in shared else reached[use]
    return {use: shared[key] for use, key in keys.items()}


def row_weights(forward: Forward, use: Use) -> Array | None:
    """The weight of the sample of each row, [row], if the samples have weights of their own.

    A density's weights that are all one over their number give ones. Rows that samples share have
    none.
    """
    analysis, relative = forward.analysis, forward.relative_weights
    if relative and (not analysis.has_weights or analysis.options.keep_zero_rows):
        relative = None
    if relative is None and not any(map(has_given_weights, forward.losses)):
        return None
    samples, found = analysis.row_map.samples, []
    if (place := samples.of_use.get(use)) is None:
        return None
    for i, (loss, tag) in enumerate(zip(forward.losses, analysis.tags)):
        var = loss_inputs([tag])[0]
        if use not in samples.reached[var]:
            continue
        parts = probes.example_parts(loss.weight.shape, samples.of_input[var])
        if relative is not None:
            # Padding has masks of its own, so it does not lower the weight of its sample.
            own = relative[i].reshape([n for n, _ in parts])
            found.append(own.sum((0, 2)) / jnp.maximum((own != 0).sum((0, 2)), 1))
        elif has_given_weights(loss):
            found.append(place.size * loss.weight.reshape([n for n, _ in parts]).sum((0, 2)))
    if not found:
        return None
    count = math.prod(use.y.stacked_shape) // math.prod(use.source.shape[::2])
    return jnp.stack(found).mean(0)[jnp.arange(count) // place.stride % place.size]


def _input_key(facts: Facts, use: Use) -> Hashable:
    """Equal for layers that have the same input rows."""
    assert use.x is not None
    signature = kinds.input_signature(use.kind)
    return facts.origin(use.x, COPIES | RESHAPES if signature is None else COPIES)[0], signature


def _computed(forward: Forward, use: Use) -> Array:
    """The rows of `use` that lie in a branch that was taken."""
    active = use.y.graph.active
    taken = jnp.ones((), bool) if active is None else forward.values[active]
    taken = lax.broadcast_in_dim(taken, use.y.stacked_shape, range(taken.ndim))
    return rows.outputs(use, taken).any(-1)
