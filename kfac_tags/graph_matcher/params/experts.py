"""Gives each expert of a `ragged_dot` the block of a dense layer that sees only its rows."""

import jax
import jax.numpy as jnp

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.tracer.editing import emit
from kfac_tags.tracer.graph import Node, Var

RESULT = "ragged_dot_result"  # computes the product, but is not where the weight's block comes from
_ROUTED = "routed"
_PLAIN = ((((1,), (1,)), ((), ())), (0,), (0,))  # [row, in] with [expert, in, out]


def is_routed(node: Node) -> bool:
    """Whether `node` poses as the experts' product, of whose rows each expert gets only some."""
    return _ROUTED in node.params


def expose_experts(node: Node, facts: Facts, into: list[Node]) -> Node | None:
    """The node to put in the place of a `ragged_dot`. Appends those that it needs to `into`.

    The result gains zeros [expert, row, out], of which each row reads its own expert's. They pose
    as a dense product, so their cotangent is that of the result where a row meets its expert. Only
    an update of the factors computes anything of that size.
    """
    numbers = node.params["ragged_dot_dimension_numbers"]
    x, w, sizes = node.inputs
    y = node.outputs[0]
    contracted, batched = (tuple(map(tuple, pair)) for pair in numbers.dot_dimension_numbers)
    found = (
        (contracted, batched),
        tuple(numbers.lhs_ragged_dimensions),
        tuple(numbers.rhs_group_dimensions),
    )
    if found != _PLAIN or len(x.shape) != 2 or w not in facts.weights or x in facts.weights:
        return None
    experts, (rows, _) = w.shape[0], x.shape
    shape = (experts, *y.shape)
    spread = emit(lambda a: jnp.broadcast_to(a, (experts, *a.shape)), [x], node, into)
    site = Var(y.aval.update(shape=shape), y.graph)
    params = {"dimension_numbers": (((2,), (1,)), ((0,), (0,))), "precision": None, _ROUTED: True}

    def zeros(spread: jax.Array, _: jax.Array) -> list[jax.Array]:
        return [jnp.zeros_like(spread, y.dtype, shape)]

    def result(x: jax.Array, w: jax.Array, sizes: jax.Array, site: jax.Array) -> list[jax.Array]:
        row = jnp.arange(rows)
        expert = jnp.searchsorted(jnp.cumsum(sizes), row, side="right", method="compare_all")
        return [node.apply(x, w, sizes)[0] + site.at[expert, row].get(mode="fill", fill_value=0)]

    into.append(
        Node("dot_general", params, [spread, w], [site], zeros, node.checkpoints, node.sources)
    )
    return Node(RESULT, {}, [x, w, sizes, site], [y], result, node.checkpoints, node.sources)
