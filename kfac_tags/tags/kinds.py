"""What a layer is: a way to bring its input, output and weight to one canonical form."""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axes = tuple[int, ...]
Shape = tuple[int, ...]


class LayerKind(abc.ABC):
    """A layer that computes, for each row and group, `outputs = inputs @ weight + bias`.

    Subclass it as a frozen dataclass and pass an instance to `register_layer`. The leading
    `*rows` axes of `inputs` and `outputs` must hold the same rows in the same order.
    `outputs` and `weight` may only rearrange their argument, which may be a NumPy array.

    Examples:
        >>> import dataclasses, jax.numpy as jnp, kfac_tags as kt
        >>> @dataclasses.dataclass(frozen=True)
        ... class OfSquares(kt.LayerKind):
        ...     inputs = staticmethod(lambda x: x[..., None, :] ** 2)
        ...     outputs = staticmethod(lambda y: y[..., None, :])
        ...     weight = staticmethod(lambda w: w[None])
        >>> loss = lambda w, x: (kt.register_layer(OfSquares(), x**2 @ w, x, w) ** 2).mean()
        >>> print(kt.kfac(loss, jnp.ones((1, 1)), [jnp.full((1, 1), 2.0)]).trace().round())
        32.0
    """

    @property
    def name(self) -> str:
        """What `explain` calls the layer."""
        return type(self).__name__.lower()

    @abc.abstractmethod
    def inputs(self, x: Array) -> Array:
        """The layer's input as [*rows, group, in]."""

    @abc.abstractmethod
    def outputs(self, y: Any) -> Any:
        """The layer's output, or a cotangent of it, as [*rows, group, out]."""

    @abc.abstractmethod
    def weight(self, w: Any) -> Any:
        """The layer's weight as [group, in, out]."""


def _arrange(a: Any, rows: Axes, *merged: Axes) -> Any:
    """`a` with the `rows` axes first, then one axis for each set of axes in `merged`."""
    shape = [a.shape[i] for i in rows] + [math.prod(a.shape[i] for i in m) for m in merged]
    return a.transpose(rows + sum(merged, ())).reshape(shape)


def other_axes(ndim: int, *taken: Sequence[int]) -> Axes:
    """The axes below `ndim` that are in none of `taken`."""
    return tuple(i for i in range(ndim) if not any(i in axes for axes in taken))


@dataclasses.dataclass(frozen=True)
class Product(LayerKind):
    """A product in which each axis of each operand has one role."""

    x: tuple[Axes, Axes, Axes]  # rows, group, in
    y: tuple[Axes, Axes, Axes]  # rows, group, out
    w: tuple[Axes, Axes, Axes]  # group, in, out; any other axis has size 1
    label: str = "dense"

    @property
    def name(self) -> str:
        return self.label

    def inputs(self, x: Array) -> Array:
        return _arrange(x, *self.x)

    def outputs(self, y: Any) -> Any:
        return _arrange(y, *self.y)

    def weight(self, w: Any) -> Any:
        group, in_, out = self.w
        return _arrange(w, (), other_axes(w.ndim, *self.w) + group, in_, out)


def dense(x_ndim: int, w_ndim: int) -> Product:
    """The product of an input [*rows, in] with a weight [in, *out]."""
    rows = tuple(range(x_ndim - 1))
    out = tuple(range(len(rows), len(rows) + w_ndim - 1))
    return Product((rows, (), (len(rows),)), (rows, (), out), ((), (0,), tuple(range(1, w_ndim))))


def elementwise(y_shape: Shape, w_shape: Shape, label: str) -> Product:
    """A parameter that is broadcast against the output. Each element is a group of its own."""
    aligned = (1,) * (len(y_shape) - len(w_shape)) + w_shape
    group = tuple(i for i, size in enumerate(aligned) if size != 1)
    roles = (other_axes(len(y_shape), group), group, ())
    return Product(roles, roles, (tuple(range(len(w_shape))), (), ()), label)


@dataclasses.dataclass(frozen=True)
class Lookup(Product):
    """Rows taken from a table: a product with one-hot inputs, which are never built.

    `inputs` gives the position of each one, or -1 for an index that selects nothing.
    """

    sizes: Shape = ()  # of the indexed axes
    columns: Axes = ()  # where the index vector holds the index for each of them
    window: int = 1  # consecutive rows that one index selects
    clip: bool = True

    def inputs(self, x: Array) -> Array:
        index = _arrange(x if x.ndim else x[None], *self.x)
        # An index beyond int32 must not wrap round into the table.
        own, narrow = jnp.iinfo(index.dtype), jnp.iinfo(jnp.int32)
        index = jnp.clip(index, max(own.min, narrow.min), min(own.max, narrow.max)).astype(
            jnp.int32
        )
        flat, inside = jnp.zeros((), jnp.int32), jnp.ones((), bool)
        for size, column in zip(self.sizes, self.columns):
            clipped = jnp.clip(index[..., column : column + 1], 0, size - self.window)
            inside &= self.clip | (clipped == index[..., column : column + 1])
            flat = flat * size + clipped
        if self.window > 1:
            flat = flat + jnp.arange(self.window, dtype=jnp.int32)[:, None, None]
        return jnp.where(inside, flat, -1)


@dataclasses.dataclass(frozen=True)
class Conv(LayerKind):
    """`lax.conv_general_dilated`, as a product with the patches of its input."""

    numbers: lax.ConvDimensionNumbers
    window: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    window_dilation: Shape
    feature_groups: int = 1
    batch_groups: int = 1

    @classmethod
    def from_params(cls, params: dict[str, Any], w_shape: Shape) -> "Conv":
        """The kind of a convolution equation."""
        numbers = params["dimension_numbers"]
        return cls(
            numbers,
            tuple(w_shape[i] for i in numbers.rhs_spec[2:]),
            tuple(params["window_strides"]),
            tuple((int(low), int(high)) for low, high in params["padding"]),
            tuple(params["lhs_dilation"]),
            tuple(params["rhs_dilation"]),
            params["feature_group_count"],
            params["batch_group_count"],
        )

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    def reach(self, axis: int) -> int:
        """How far the window extends along a spatial axis."""
        return (self.window[axis] - 1) * self.window_dilation[axis] + 1

    def padded(self, x: Array) -> Array:
        """The input as [batch, *space, group, feature], dilated and padded."""
        batch, feature, *space = self.numbers.lhs_spec
        x = x.transpose(batch, *space, feature)
        if self.batch_groups > 1:
            x = jnp.moveaxis(x.reshape(self.batch_groups, -1, *x.shape[1:]), 0, -2)
        else:
            x = x.reshape(*x.shape[:-1], self.feature_groups, -1)
        pads = [(*pad, gap - 1) for pad, gap in zip(self.padding, self.input_dilation)]
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0), (0, 0, 0)])

    def patches(self, x: Array) -> Array:
        """The patches of a padded input."""
        # Slices, not `conv_general_dilated_patches`, which is a slow grouped convolution.
        for i in reversed(range(len(self.window))):
            gap, stride = self.window_dilation[i], self.strides[i]
            span = x.shape[i + 1] - (self.window[i] - 1) * gap
            starts = range(0, self.window[i] * gap, gap)
            shifted = [lax.slice_in_dim(x, s, s + span, stride, axis=i + 1) for s in starts]
            x = jnp.concatenate(shifted, axis=-1)
        return x

    def inputs(self, x: Array) -> Array:
        return self.patches(self.padded(x))

    def outputs(self, y: Any) -> Any:
        batch, feature, *space = self.numbers.out_spec
        y = y.transpose(batch, *space, feature)
        return y.reshape(*y.shape[:-1], self.groups, -1)

    def weight(self, w: Any) -> Any:
        out, feature, *space = self.numbers.rhs_spec
        w = w.transpose(*space, feature, out)
        return w.reshape(-1, self.groups, w.shape[-1] // self.groups).transpose(1, 0, 2)


def map_axis(function: Callable[[Any], Any], a: Any, axis: int | None) -> Any:
    """`function` over an axis of a NumPy or JAX array; the result has that axis first."""
    if axis is None:
        return function(a)[None]
    if isinstance(a, np.ndarray):
        return np.stack([function(part) for part in np.moveaxis(a, axis, 0)])
    return jax.vmap(function, axis)(a)


def stack_groups(function: Callable[[Any], Any], w: Any, axis: int | None) -> Any:
    """The [group, in, out] arrays that `function` makes of the slices of `w`, as more groups."""
    w = map_axis(function, w, axis)
    return w.reshape(-1, *w.shape[2:])


@dataclasses.dataclass(frozen=True)
class Mapped(LayerKind):
    """A layer under `vmap` or in a scan. The new axis adds groups if the weight has it too."""

    inner: LayerKind
    size: int
    x: int | None
    y: int | None
    w: int | None

    @property
    def name(self) -> str:
        return self.inner.name

    def _place(self, a: Any) -> Any:
        if self.w is None:
            return a
        a = a.transpose(*range(1, a.ndim - 2), 0, a.ndim - 2, a.ndim - 1)
        return a.reshape(*a.shape[:-3], -1, a.shape[-1])

    def inputs(self, x: Array) -> Array:
        x = map_axis(self.inner.inputs, x, self.x)
        return self._place(jnp.broadcast_to(x, (self.size, *x.shape[1:])))

    def outputs(self, y: Any) -> Any:
        return self._place(map_axis(self.inner.outputs, y, self.y))

    def weight(self, w: Any) -> Any:
        return stack_groups(self.inner.weight, w, self.w)


@dataclasses.dataclass(frozen=True)
class BiasOf(LayerKind):
    """A layer's bias when it cannot join the weight's block: a shift of the outputs."""

    inner: LayerKind

    @property
    def name(self) -> str:
        return "shift"

    def inputs(self, x: Array) -> Array:
        raise TypeError("A shift has no input.")

    def outputs(self, y: Any) -> Any:
        y = self.inner.outputs(y)
        return y.reshape(*y.shape[:-2], -1, 1)

    def weight(self, w: Any) -> Any:
        return w.reshape(-1, 1, 1)


def innermost(kind: LayerKind) -> LayerKind:
    """`kind` without the maps around it."""
    while isinstance(kind, Mapped):
        kind = kind.inner
    return kind


def input_signature(kind: LayerKind) -> Hashable:
    """Equal for kinds that treat an input alike; None if they keep the order of its elements."""
    if isinstance(kind, Mapped):
        inner = input_signature(kind.inner)
        if inner is None and kind.x == 0 and kind.w is None:
            return None
        return inner, kind.x, kind.w is None
    if type(kind) is Product:
        order = sum(kind.x, ())
        return None if list(order) == sorted(order) else kind.x
    return kind
