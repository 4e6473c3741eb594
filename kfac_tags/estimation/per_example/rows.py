"""A layer's inputs and cotangents as rows, [row, group, feature].

The gradient of a block is the sum over the rows of the outer product of `features` with
`cotangents`. The factors, EK-FAC's eigenvalues and per-example gradients are all built from them.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.graph_matcher.batch.axes import Subaxis
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tags import kinds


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


def elementwise_gradients(use: Use, x: Array | None, cotangent: Array, dtype: Any) -> Array:
    """Each row's gradient of a scale, or of a shift if there is no `x`: [row, group, 1]."""
    rows = outputs(use, cotangent).astype(dtype)
    # Padding that the loss ignores may hold anything.
    return rows if x is None else jnp.where(rows == 0, 0, rows * inputs(use, x).astype(dtype))


def where_reached(inputs: Array, cotangents: Array) -> Array:
    """`inputs`, with zeros in the rows that the loss ignores, which may hold anything."""
    return jnp.where((cotangents != 0).any(-1, keepdims=True), inputs, 0)


def by_example(rows: Array, examples: Subaxis) -> Array:
    """[row, ...] -> [example, repeat, ...], where `examples` lies in the row axis."""
    rows = rows.reshape(-1, examples.size, examples.stride, *rows.shape[1:]).swapaxes(0, 1)
    return rows.reshape(examples.size, -1, *rows.shape[3:])


def times(rows: Array, slope: Any) -> Array:
    """`rows` times a constant `slope`, where None stands for 1."""
    return rows if slope is None else rows * jnp.asarray(slope, rows.dtype)


def _flat(array: Array) -> Array:
    return array.reshape(-1, *array.shape[-2:])
