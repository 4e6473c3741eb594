"""A layer's inputs and cotangents as rows, [row, group, feature].

The gradient of a block is the sum over the rows of the outer product of `features` with
`cotangents`. The factors are built from these rows. EK-FAC, influence and SPRING `read` them by
example, as [example, repeat, group, feature], so that one backward pass gives all gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.graph_matcher.batch.axes import Subaxis
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.sources import Shape
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.products import einsum
from kfac_tags.tags import kinds


class Rows(NamedTuple):
    """The rows of one use, [example, repeat, group, feature]. A shift has no inputs."""

    inputs: Array | None
    cotangents: Array


def is_lookup(use: Use) -> bool:
    """Whether the `inputs` of `use` are positions in a table, which stand for one-hot rows."""
    return isinstance(kinds.innermost(use.kind), kinds.Lookup)


def inputs(use: Use, x: Array) -> Array:
    """The rows of the layer's input `x`."""
    return _flat(use.kind.inputs(x))


def outputs(use: Use, y: Array) -> Array:
    """The rows of an array shaped like the layer's output."""
    return _flat(use.kind.outputs(y))


def features(matrix: Matrix, use: Use, rows: Array, dtype: Any) -> Array:
    """What the parameters of `matrix` multiply, from the `inputs` rows of one of its uses.

    Positions become one-hot rows, a bias adds a column of ones, and constant gains are applied.
    """
    width = matrix.input_width(use)
    if is_lookup(use):
        rows = jax.nn.one_hot(rows[..., 0], width, dtype=dtype)
    if matrix.has_bias:
        rows = lax.pad(rows, jnp.ones((), rows.dtype), [(0, 0, 0)] * (rows.ndim - 1) + [(0, 1, 0)])
    chex.assert_axis_dimension(rows, -1, width)
    return times(rows.astype(dtype), matrix.slopes[use][0])


def cotangents(matrix: Matrix, use: Use, cotangent: Array, dtype: Any) -> Array:
    """The rows of the `cotangent` of the layer's output, with constant gains applied."""
    return times(outputs(use, cotangent).astype(dtype), matrix.slopes[use][1])


def read(forward: Forward, use: Use, sites: Sites, examples: Subaxis) -> Rows:
    """The rows of `use` by example, with the cotangents of a backward pass."""
    found = Rows(None, outputs(use, sites[use.y]))
    if use.x is not None:
        # Padding that the loss ignores may hold anything, and its cotangent of zero must hide that.
        x = inputs(use, forward.input_of(use))
        found = found._replace(inputs=jnp.nan_to_num(x, posinf=0, neginf=0))
    return jax.tree.map(lambda a: by_example(a, examples), found)


def sides(matrix: Matrix, use: Use, rows: Rows, dtype: Any) -> tuple[Array, Array]:
    """The vectors whose outer products add up to the gradient of `matrix` through `use`."""
    assert rows.inputs is not None
    x = features(matrix, use, rows.inputs, dtype)
    g = times(rows.cotangents.astype(dtype), matrix.slopes[use][1])
    return (x, g) if use in matrix.orientations[0] else (g, x)


def gradient(use: Use, shapes: Sequence[Shape], dtype: Any, rows: Rows) -> Leaves:
    """The gradient of the leaves of `use`, without any bias, from the `rows` of one example."""
    x, g = rows.inputs, rows.cotangents.astype(jnp.promote_types(rows.cotangents.dtype, dtype))
    if x is not None and is_lookup(use):
        x = jax.nn.one_hot(x[..., 0], use.source.shape[1], dtype=g.dtype)
    summed = g.sum(0)[:, None] if x is None else einsum("rgi,rgo->gio", x.astype(g.dtype), g)
    return use.source.scatter(times(summed, use.source.slope()), shapes)


def by_example(rows: Array, examples: Subaxis) -> Array:
    """[row, ...] -> [example, repeat, ...], where `examples` lies in the row axis."""
    rows = rows.reshape(-1, examples.size, examples.stride, *rows.shape[1:]).swapaxes(0, 1)
    return rows.reshape(examples.size, -1, *rows.shape[3:])


def times(rows: Array, slope: Any) -> Array:
    """`rows` times a constant `slope`, where None stands for 1."""
    return rows if slope is None else rows * jnp.asarray(slope, rows.dtype)


def _flat(array: Array) -> Array:
    return array.reshape(-1, *array.shape[-2:])
