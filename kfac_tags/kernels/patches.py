"""The input factor of a convolution: the sum of the outer products of its patches.

The matrix of patches is as many times larger than the input as the window has places. An
accelerator multiplies it whole. A CPU builds it for one line of the output at a time, which stays
in the cache.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.kernels import products
from kfac_tags.tags import kinds

LEAST_ROWS = 512  # in a line; with fewer, the products are too small to be fast
LEAST_SHARED_WIDTH = 256  # below it, building the patches costs more than multiplying them


def is_suited(kind: kinds.LayerKind, x_shape: kinds.Shape, mask: Array) -> bool:
    """Whether `kind` is a convolution that is large enough for `input_factor`."""
    while isinstance(kind, kinds.Mapped) and kind.w is None and kind.x is not None:
        x_shape, kind = x_shape[: kind.x] + x_shape[kind.x + 1 :], kind.inner
    if type(kind) is not kinds.Conv or not kind.window or math.prod(kind.window) == 1:
        return False
    return len(mask) >= LEAST_ROWS * x_shape[kind.numbers.lhs_spec[2]]


def _padded(kind: kinds.LayerKind, x: Array) -> Array:
    if isinstance(kind, kinds.Conv):
        return kind.padded(x)
    assert isinstance(kind, kinds.Mapped)
    x = kinds.map_axis(lambda a: _padded(kind.inner, a), x, kind.x)
    return x.reshape(-1, *x.shape[2:])


def _line(conv: kinds.Conv, x: Array, start: Array, mask: Array) -> Array:
    """The patches [row, group, in] that begin at `start`. `mask` is [batch, row, group]."""
    patches = conv.patches(lax.dynamic_slice_in_dim(x, start, conv.reach(0), axis=1))
    rows = patches.reshape(-1, *patches.shape[-2:])
    return jnp.where(mask.reshape(len(rows), -1, 1), rows, 0)


def _by_lines(conv: kinds.Conv, x: Array, mask: Array) -> tuple[Array, Array]:
    def add(sums: tuple[Array, Array], line: Array) -> tuple[tuple[Array, Array], None]:
        rows = _line(conv, x, line * conv.strides[0], mask[:, line])
        return (sums[0] + products.gram(rows), sums[1] + rows.sum(0)), None

    groups, n = x.shape[-2], x.shape[-1] * math.prod(conv.window)
    zeros = tuple(jnp.zeros_like(x, shape=shape) for shape in ((groups, n, n), (groups, n)))
    return lax.scan(add, (zeros[0], zeros[1]), jnp.arange(mask.shape[1]))[0]


def _by_shifts(conv: kinds.Conv, x: Array, mask: Array) -> tuple[Array, Array]:
    """`_by_lines` for a stride of 1, and a mask that is the same in every line.

    The product of two lines of the input is the same wherever in the window they lie. So it is
    computed once, and each block of the factor is a sum of such products.
    """
    height, gap, lines = conv.window[0], conv.window_dilation[0], mask.shape[1]
    starts = jnp.arange(x.shape[1])
    x = jnp.pad(x, [(0, 0), (0, conv.reach(0) - 1)] + [(0, 0)] * (x.ndim - 2))
    width = x.shape[-1] * math.prod(conv.window[1:])

    def of_line(start: Array) -> tuple[Array, Array]:
        rows = _line(conv, x, start, mask[:, 0])
        return products.outer_sum(rows[..., :width], rows), rows[..., :width].sum(0)

    each = lax.map(of_line, starts)
    strips, sums = ([a[i * gap : i * gap + lines].sum(0) for i in range(height)] for a in each)
    upper = [strip[..., : (height - i) * width] for i, strip in enumerate(strips)]
    return _mirrored(upper), jnp.concatenate(sums, axis=-1)


def _mirrored(upper: Sequence[Array]) -> Array:
    """The symmetric matrix whose strips, from the diagonal to the right, are `upper`."""
    edges = list(itertools.accumulate((strip.shape[-2] for strip in upper), initial=0))
    full = []
    for i, (a, b) in enumerate(itertools.pairwise(edges)):
        left = [strip[..., a - at : b - at].mT for strip, at in zip(upper[:i], edges)]
        full.append(jnp.concatenate([*left, upper[i]], axis=-1))
    return jnp.concatenate(full, axis=-2)


def _on_cpu(kind: kinds.LayerKind, x: Array, mask: Array) -> tuple[Array, Array]:
    conv, x = kinds.innermost(kind), _padded(kind, x)
    assert isinstance(conv, kinds.Conv)
    lines = (x.shape[1] - conv.reach(0)) // conv.strides[0] + 1
    mask = mask.reshape(len(x), lines, -1, mask.shape[-1])
    wide = x.shape[-1] * math.prod(conv.window) >= LEAST_SHARED_WIDTH
    if wide and conv.strides[0] == 1 and conv.window[0] > 1:
        return lax.cond(
            (mask == mask[:, :1]).all(),
            lambda: _by_shifts(conv, x, mask),
            lambda: _by_lines(conv, x, mask),
        )
    return _by_lines(conv, x, mask)


def _whole(kind: kinds.LayerKind, x: Array, mask: Array) -> tuple[Array, Array]:
    rows = jnp.where(mask[..., None], kind.inputs(x).reshape(*mask.shape, -1), 0)
    return products.outer_sum(rows, rows), rows.sum(0)


def input_factor(kind: kinds.LayerKind, x: Array, mask: Array, has_bias: bool) -> Array:
    """The sum of the outer products of the patches that `mask` [row, group] keeps."""
    outer, sums = lax.platform_dependent(
        x, mask, cpu=functools.partial(_on_cpu, kind), default=functools.partial(_whole, kind)
    )
    count = mask.sum(0, x.dtype)
    if not has_bias:
        return outer
    return jnp.block([[outer, sums[:, :, None]], [sums[:, None], count[:, None, None]]])
