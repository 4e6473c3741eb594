"""Values and cotangents of the losses, taken example by example."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.graph_matcher.batch.axes import Subaxis
from kfac_tags.tracer.graph import Var

Cotangents = list[tuple[Array, ...]]  # for each loss, one array per input


def numbers(forward: Forward) -> list[Array]:
    """For each loss, the example that each value belongs to."""
    analysis = forward.analysis
    read = list(filter(None, analysis.owners))
    values = forward.run(analysis.graph, forward.params, read=read)[1] if read else {}

    def of_loss(shape: tuple[int, ...], at: Subaxis | None, owner: Var | None) -> Array:
        if at is not None:
            return lax.broadcasted_iota(jnp.int32, shape, at.axis) // at.stride % at.size
        if owner is None:
            return jnp.zeros(shape, jnp.int32)
        return lax.broadcast_in_dim(values[owner][:, 0], shape, [0])

    shapes = (loss.weight.shape for loss in forward.losses)
    return list(map(of_loss, shapes, analysis.examples.of_loss, analysis.owners))


def totals(forward: Forward, values: list[Array]) -> Array:
    """Adds up arrays shaped like the values of each loss: -> [example]."""
    sums = jnp.zeros(forward.analysis.examples.count, forward.analysis.layout.dtype)
    for a, number in zip(values, numbers(forward)):
        sums = sums.at[number.ravel()].add(a.ravel().astype(sums.dtype))
    return sums


def scaled(forward: Forward, cotangents: Cotangents, by: Array) -> Cotangents:
    """`cotangents` times one number for each example."""
    return [
        tuple(lax.expand_dims(by[n], range(n.ndim, a.ndim)) * a for a in each)
        for each, n in zip(cotangents, numbers(forward))
    ]


def only(forward: Forward, cotangents: Cotangents, example: Array) -> Cotangents:
    """`cotangents`, with zeros for all other examples."""
    count, dtype = forward.analysis.examples.count, forward.analysis.layout.dtype
    return scaled(forward, cotangents, jax.nn.one_hot(example, count, dtype=dtype))


def positions(forward: Forward, values: list[Array]) -> Array:
    """Adds up arrays shaped like the values of each loss: -> [example, *position]."""
    found, count = [], forward.analysis.examples.count
    if any(forward.analysis.owners):
        raise ValueError(
            f"The graphs at {here()} share no positions of nodes. Leave out `per_token`."
        )
    for a, at in zip(values, forward.analysis.examples.of_loss):
        if at is None:
            found.append((a.squeeze(a.shape.index(1)) if 1 in a.shape else a)[None])
            continue
        before, (n, *after) = a.shape[: at.axis], a.shape[at.axis :]
        a = jnp.moveaxis(a.reshape(*before, -1, count, at.stride, *after), at.axis + 1, 0)
        found.append(a.reshape(count, *before, *[n // count] * (n > count), *after))
    if len({a.shape for a in found}) > 1:
        shapes = (f"{a.shape[1:]} at {t.line}" for a, t in zip(found, forward.analysis.tags))
        raise ValueError(
            f"The losses have values at different positions of an example: {', '.join(shapes)}. "
            "Leave out `per_token`, or score a function that has only one of them."
        )
    return jnp.asarray(sum(found))


def value_slopes(forward: Forward, cotangents: Cotangents, direction: Leaves) -> list[Array]:
    """For each loss, the slope of each of its values along `direction`."""
    return inner(forward, cotangents, forward.push(direction))


def inner(forward: Forward, cotangents: Cotangents, changes: Cotangents) -> list[Array]:
    """For each loss, the product of each value's cotangents with the `changes` of its inputs."""
    values = []
    for loss, each, tangents in zip(forward.losses, cotangents, changes):
        products = jnp.asarray(sum(jnp.where(a == 0, 0, a * t) for a, t in zip(each, tangents)))
        values.append(products.reshape(*loss.weight.shape, -1).sum(-1))
    return values
