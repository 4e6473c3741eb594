"""What a curvature matrix is to its user: a symmetric linear map of parameter pytrees."""

import abc
import math
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.errors import check_count, check_number, here
from kfac_tags._base.flags import lenient, lenient_methods
from kfac_tags.curvature import krylov

MAX_DENSE_BYTES = 2**31
MAX_BASIS_BYTES = 2**34
_AT_ONCE = 256  # columns of a dense matrix


@lenient_methods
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

    def precondition(self, vector: Any, damping: Any) -> Any:
        """`solve` for a positive `damping`, where an approximation will do."""
        return self.solve(vector, damping)

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.asarray(sum(leaf.sum() for leaf in jax.tree.leaves(self.diagonal())))

    def to_dense(self, max_bytes: int = MAX_DENSE_BYTES) -> Array:
        """The matrix, in the order of `jax.flatten_util.ravel_pytree`."""
        n, dtype = self.size, self._dtype
        if n * n * dtype.itemsize > max_bytes:
            raise ValueError(
                f"`to_dense` ({here()}) would need {n * n * dtype.itemsize / 2**30:,.1f} GiB for "
                f"{n:,} parameters, and the limit is {max_bytes / 2**30:,.1f} GiB. Use `op @ v`, "
                "or raise `max_bytes`."
            )
        size = min(n, _AT_ONCE)
        rows = [self._products(np.eye(size, n, start, dtype)) for start in range(0, n, size)]
        return (jnp.concatenate(rows) if n > size else rows[0])[:n]

    def as_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, in the order of `ravel_pytree`."""
        from scipy.sparse.linalg import LinearOperator  # only its users need SciPy

        @lenient
        def of_vectors(vectors: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(vectors):
                return of_vectors(vectors.real) + 1j * of_vectors(vectors.imag)
            rows = np.asarray(vectors, self._dtype).reshape(-1, self.size)
            return meshes.on_host(self._products(rows)).reshape(vectors.shape).copy()

        def of_matrices(matrices: np.ndarray) -> np.ndarray:
            return of_vectors(np.asarray(matrices).mT).mT

        shape = self.size, self.size
        return LinearOperator(shape, of_vectors, of_vectors, of_matrices, self._dtype, of_matrices)

    def top_eigenpairs(
        self, k: int = 1, *, tolerance: float | None = None, max_steps: int = 300
    ) -> tuple[Array, list[Any]]:
        """The `k` largest eigenvalues, falling, and a unit vector for each, by block Lanczos.

        Issues a `ConvergenceWarning` if a residual stays above `tolerance` times the matrix's norm.
        """
        self._check_rank(k)
        check_count("max_steps", max_steps)
        # The basis and its images grow to six blocks each, in float64.
        needed = 2 * 8 * min(max(6 * k, 20), self.size) * self.size
        if needed > MAX_BASIS_BYTES and k > 3:
            raise ValueError(
                f"The {k:,} largest eigenpairs ({here()}) of {self.size:,} parameters need "
                f"{needed / 2**30:,.0f} GiB, and the limit is {MAX_BASIS_BYTES / 2**30:.0f} GiB. "
                "Ask for fewer, or use `top_eigenvalues` of `kfac` or `ekfac`, which has no limit."
            )
        start = np.random.default_rng(0).standard_normal((k, self.size), self._dtype)
        values, vectors = krylov.top_eigenpairs(self._products, start, tolerance, max_steps)
        return jnp.asarray(values), [self._unravel(jnp.asarray(row)) for row in vectors]

    def top_eigenvalues(self, k: int = 1, **limits: Any) -> Array:
        """The values of `top_eigenpairs`."""
        return self.top_eigenpairs(k, **limits)[0]

    def estimate_diagonal(self, key: Array, samples: int = 32) -> Any:
        """The mean of `z * (self @ z)` over random signs `z`, which has no bias."""
        check_count("samples", samples)
        total = jnp.zeros(self.size, self._dtype)
        for part in jax.random.split(key, samples):
            signs = jax.random.rademacher(part, (1, self.size), self._dtype)
            total += (signs * self._products(signs))[0]
        return self._unravel(total / samples)

    def estimate_trace(self, key: Array, samples: int = 32) -> Array:
        """Hutchinson's estimate: the sum of `estimate_diagonal`."""
        return self._ravel(self.estimate_diagonal(key, samples)).sum()

    @property
    def size(self) -> int:
        """The number of rows."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.domain))

    @property
    def _dtype(self) -> Any:
        return jax.tree.leaves(self.domain)[0].dtype

    def _check_rank(self, k: int) -> None:
        valid = range(1, self.size + 1).__contains__
        check_number(
            "k",
            k,
            lambda _: isinstance(k, Integral) and valid(int(k)),
            f"a whole number from 1 to {self.size}",
        )

    def _products(self, rows: Any) -> Array:
        """The product with each of the flat vectors [vector, parameter]."""
        return _products(self, rows)

    def _split(self, flat: Array) -> list[Array]:
        leaves = jax.tree.leaves(self.domain)
        parts = jnp.split(flat, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int))
        return [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves)]

    def _unravel(self, flat: Array) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.domain), self._split(flat))

    def _ravel(self, vector: Any) -> Array:
        return ravel_leaves(self._floats(vector))

    def check_shapes(self, vector: Any) -> None:
        """Raises unless `vector` is shaped like the parameters."""
        given, wanted = (jax.tree.map(np.shape, tree) for tree in (vector, self.domain))
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            raise ValueError(
                f"The vector at {here()} has the shapes {given}. Pass a pytree shaped like the "
                f"parameters: {wanted}."
            )

    def _floats(self, vector: Any) -> dict[int, Array]:
        """The numbered leaves of `vector`, if it is shaped like the parameters."""
        self.check_shapes(vector)
        dtype = self._dtype
        return {
            i: jnp.zeros(a.shape, dtype)
            if getattr(a, "dtype", None) == jax.dtypes.float0
            else jnp.asarray(a, dtype)
            for i, a in enumerate(jax.tree.leaves(vector))
        }


@meshes.compiled
def ravel_leaves(leaves: dict[int, Array]) -> Array:
    """The numbered `leaves` as one vector, in the order of their numbers."""
    return jnp.concatenate([a.ravel() for a in jax.tree.leaves(leaves)])


@jax.jit
def _products(operator: Operator, rows: Array) -> Array:
    return jax.vmap(lambda row: operator._ravel(operator @ operator._unravel(row)))(rows)


def check_damping(damping: Any) -> None:
    check_number("damping", damping, lambda d: 0 <= d < math.inf, "a number of at least 0")
