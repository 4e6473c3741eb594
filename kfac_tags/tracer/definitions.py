"""Primitives that the library knows by a definition in terms of other ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from kfac_tags._base.errors import here

DEFINITIONS: dict[str, Callable[..., Any]] = {}  # by the primitive's name


def register_primitive(primitive: core.Primitive | str, definition: Callable[..., Any]) -> None:
    """Teaches the library a primitive of your own, by what it computes in plain JAX.

    The library then reads `definition` wherever a function binds `primitive`. So it finds the
    layers and the losses inside it, and follows the examples through it. Calls that run the model,
    such as `Optimizer.step`, also run `definition` in its place. Under `orthogonal` you take the
    gradient yourself, and your kernel stays. Register it before the first call on that function.

    Args:
        primitive: a `jax.extend.core.Primitive`, or its name.
        definition: takes the primitive's operands, and its parameters as keywords. It returns
            arrays with the shapes and the types of the primitive's results.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> from jax.extend.core import Primitive
        >>> fused = Primitive("fused_layer")
        >>> _ = fused.def_abstract_eval(lambda x, w: x.update(shape=(x.shape[0], w.shape[1])))
        >>> kt.register_primitive(fused, lambda x, w: jnp.tanh(x @ w))
        >>> loss = lambda w, x: (fused.bind(x, w) ** 2).mean()
        >>> print(kt.explain(loss, jnp.ones((3, 2)), jnp.ones((4, 3))).entries[0].kind)
        dense
    """
    if not isinstance(primitive, core.Primitive | str) or not callable(definition):
        raise TypeError(
            f"`register_primitive` ({here()}) takes a primitive and a function. For a function of "
            "your own with a `custom_vjp`, tag its layers with `register_dense` and its kin."
        )
    DEFINITIONS[primitive if isinstance(primitive, str) else primitive.name] = definition


def _tile(array: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, array.shape))
    spaced = array.reshape([n for _, size in pairs for n in (1, size)])
    repeated = jnp.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return repeated.reshape([count * size for count, size in pairs])


register_primitive("tile", _tile)
