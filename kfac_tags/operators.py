"""What a curvature matrix is to its user: a symmetric linear map of parameter pytrees."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags.errors import here

MAX_DENSE_BYTES = 2**31


class Operator(abc.ABC):
    """A symmetric matrix over the parameters. It is a pytree, and acts on pytrees like them."""

    @property
    @abc.abstractmethod
    def domain(self) -> Any:
        """The parameters' tree, with a `jax.ShapeDtypeStruct` for each leaf."""

    @abc.abstractmethod
    def __matmul__(self, vector: Any) -> Any:
        """The product with a pytree shaped like the parameters."""

    @abc.abstractmethod
    def solve(self, vector: Any, damping: Any = 0.0) -> Any:
        """The product of the exact inverse of `self + damping * I` with `vector`."""

    @abc.abstractmethod
    def diagonal(self) -> Any:
        """The diagonal, shaped like the parameters."""

    @abc.abstractmethod
    def logdet(self, damping: Any = 0.0) -> Array:
        """The log-determinant of `self + damping * I`."""

    @abc.abstractmethod
    def sample(self, key: Array, damping: Any = 0.0) -> Any:
        """A draw from the normal distribution with mean zero and precision `self + damping * I`."""

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.asarray(sum(leaf.sum() for leaf in jax.tree.leaves(self.diagonal())))

    def to_dense(self, max_bytes: int = MAX_DENSE_BYTES) -> Array:
        """The matrix, in the order of `jax.flatten_util.ravel_pytree`."""
        leaves, tree = jax.tree.flatten(self.domain)
        sizes, dtype = [math.prod(leaf.shape) for leaf in leaves], leaves[0].dtype
        n = sum(sizes)
        if n * n * dtype.itemsize > max_bytes:
            raise ValueError(
                f"`to_dense` ({here()}) would need {n * n * dtype.itemsize / 2**30:,.1f} GiB for "
                f"{n:,} parameters, and the limit is {max_bytes / 2**30:,.1f} GiB. Use `op @ v`, "
                "or raise `max_bytes`."
            )

        def column(operator: Operator, index: Array) -> Array:
            parts = jnp.split(jax.nn.one_hot(index, n, dtype=dtype), np.cumsum(sizes[:-1]))
            vector = jax.tree.unflatten(
                tree, [a.reshape(leaf.shape) for a, leaf in zip(parts, leaves)]
            )
            return jnp.concatenate([a.ravel() for a in jax.tree.leaves(operator @ vector)])

        def columns(operator: Operator) -> Array:
            return jax.lax.map(lambda i: column(operator, i), jnp.arange(n), batch_size=min(n, 256))

        return jax.jit(columns)(self)

    def _leaves(self, vector: Any) -> list[Any]:
        """The leaves of `vector`, if it is shaped like the parameters."""
        given, wanted = (jax.tree.map(np.shape, tree) for tree in (vector, self.domain))
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            raise ValueError(
                f"The vector at {here()} has the shapes {given}. Pass a pytree shaped like the "
                f"parameters: {wanted}."
            )
        return jax.tree.leaves(vector)
