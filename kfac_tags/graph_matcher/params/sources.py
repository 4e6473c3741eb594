"""Where the elements of an array come from among the parameters."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags._base import manual_axes

Shape = tuple[int, ...]
_MOST_ON_HOST = 2**22  # elements of a placeholder, which a move may copy


def placeholder(shape: Shape) -> np.ndarray:
    """An array that takes no memory, to find the shape that a rearrangement gives."""
    return np.broadcast_to(False, shape)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A rearrangement of parameter leaves, with the constant slope of each element.

    The same recipe runs on JAX arrays, to bring a gradient into a block's layout, and on NumPy
    arrays of positions, to tell whether two uses read the same elements. With neither a `leaf`
    nor `parts`, it is a hole: elements that are not parameters.
    """

    shape: Shape
    leaves: tuple[int, ...] = ()
    leaf: int | None = None
    parts: tuple["Source", ...] = ()
    move: Callable[..., Any] | None = None
    factor: Any = None  # multiplies the slope, in place of a `move`
    gain: float | None = 1.0  # the slope, if all elements have the same
    whole: bool = True  # whether it holds each element of its leaves once, and nothing else

    @classmethod
    def of_leaf(cls, leaf: int, shape: Shape) -> "Source":
        return cls(shape, (leaf,), leaf)

    @classmethod
    def hole(cls, shape: Shape) -> "Source":
        return cls(shape, gain=0.0, whole=False)

    @classmethod
    def join(cls, parts: Sequence["Source"], axis: int) -> "Source":
        """The concatenation of `parts`."""

        def concatenate(*arrays: Any) -> Any:
            on_host = all(isinstance(a, np.ndarray) for a in arrays)
            return (np if on_host else jnp).concatenate(arrays, axis)

        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        every = [leaf for part in parts for leaf in part.leaves]
        leaves, gains = tuple(dict.fromkeys(every)), {part.gain for part in parts}
        whole = len(leaves) == len(every) and all(part.whole for part in parts)
        gain = gains.pop() if len(gains) == 1 else None
        return cls(tuple(shape), leaves, None, tuple(parts), concatenate, None, gain, whole)

    def then(self, move: Callable[[Any], Any], shape: Shape | None = None) -> "Source":
        """This array after `move`, which may reorder and drop elements."""
        if shape is None and math.prod(self.shape) > _MOST_ON_HOST:
            shape = jax.eval_shape(move, jax.ShapeDtypeStruct(self.shape, bool)).shape
        shape = tuple(move(placeholder(self.shape)).shape) if shape is None else shape
        whole = self.whole and np.prod(shape) == np.prod(self.shape)
        return Source(shape, self.leaves, None, (self,), move, None, self.gain, bool(whole))

    def reshape(self, shape: Shape) -> "Source":
        return self if shape == self.shape else self.then(lambda a: a.reshape(shape), shape)

    def times(self, factor: float | np.ndarray) -> "Source":
        gain = self.gain * factor if self.gain is not None and isinstance(factor, float) else None
        return Source(self.shape, self.leaves, None, (self,), None, factor, gain, self.whole)

    def _evaluate(self, start: Callable[["Source"], Any], *, scaled: bool = False) -> Any:
        chain, source = [], self
        while len(source.parts) == 1:
            chain.append(source)
            (source,) = source.parts
        if source.move is None:
            value = start(source)
        else:
            value = source.move(*(part._evaluate(start, scaled=scaled) for part in source.parts))
        for link in reversed(chain):
            if link.move is not None:
                value = link.move(value)
            elif scaled:
                value = value * link.factor
        return value

    def gather(self, leaves: Mapping[int, Any] | Sequence[Any], dtype: Any) -> jax.Array:
        """The rearrangement of `leaves`, without slopes."""
        return self._evaluate(
            lambda s: (
                jnp.zeros(s.shape, dtype) if s.leaf is None else jnp.asarray(leaves[s.leaf], dtype)
            )
        )

    def scatter(self, array: jax.Array, shapes: Sequence[Shape]) -> dict[int, jax.Array]:
        """The transpose of `gather`: each element goes back to its leaf."""
        like = {leaf: manual_axes.zeros(shapes[leaf], jax.typeof(array)) for leaf in self.leaves}
        return jax.linear_transpose(lambda a: self.gather(a, array.dtype), like)(array)[0]

    def positions(self, numbered: Callable[[int], np.ndarray]) -> np.ndarray:
        """The rearrangement of each leaf's `numbered` elements; holes are 0."""
        with jax.ensure_compile_time_eval():
            return np.asarray(
                self._evaluate(
                    lambda s: np.zeros(s.shape, np.int32) if s.leaf is None else numbered(s.leaf)
                )
            )

    def slope(self) -> float | np.ndarray:
        """The derivative of each element with respect to its parameter."""
        if self.gain is not None:
            return self.gain
        with jax.ensure_compile_time_eval():
            ones = self._evaluate(lambda s: np.broadcast_to(s.gain or 0.0, s.shape), scaled=True)
        return np.asarray(ones)
