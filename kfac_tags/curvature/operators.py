"""What a curvature matrix is to its user: a symmetric linear map of parameter pytrees."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from kfac_tags._base import complex_leaves, meshes
from kfac_tags._base.errors import check_count, check_key, check_number, here
from kfac_tags._base.flags import lenient, lenient_methods
from kfac_tags.curvature import krylov

MAX_DENSE_BYTES = 2**31
MAX_BASIS_BYTES = 2**34
MOST_DECOMPOSED = 4096  # the most parameters for which the dense matrix is built unasked
_AT_ONCE = 256  # columns of a dense matrix


@lenient_methods
class Operator(abc.ABC):
    """A symmetric matrix over the parameters. It is a pytree, and acts on pytrees like them.

    Its methods need only its products. A complex leaf counts as its real and imaginary parts.
    `op @ v` is the product, and `-op`, `c * op`, `a + b` and `a - b` are operators again. It is
    zero for frozen and integer leaves. Its damping is exact, and not factored.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> op = kt.hessian(lambda w, x: (x * w**2).sum(), jnp.ones(2), [jnp.array([1.0, 2.0])])
        >>> print(op @ jnp.ones(2), (0.5 * op).solve(jnp.ones(2)).round(3))
        [2. 4.] [1.  0.5]
    """

    __array_ufunc__ = None  # NumPy then leaves `number * operator` to this class.

    @property
    @abc.abstractmethod
    def _shapes(self) -> Any:
        """The `domain`, with the two parts of each complex leaf."""

    @abc.abstractmethod
    def _products(self, rows: Any) -> Array:
        """The product with each of the flat vectors [vector, parameter]."""

    @property
    def domain(self) -> Any:
        """The parameters' tree, with a `jax.ShapeDtypeStruct` for each leaf."""
        return complex_leaves.join(self._shapes)

    def kronecker_factors(self) -> dict[str, tuple[Array, Array]]:
        """The input factor `A` and the output factor `B` of each layer, by the path of its weight.

        The layer's block is `kron(A[g], B[g])` for each group `g`, such as an expert. A bias is the
        last input. A factor is [group, n, n], or [group, n] if it is a diagonal. One that is kept
        as diagonal blocks is [group, n, width], where each row holds the columns of its own block.
        Only the operators of `kfac` and of an `Estimator` have factors.

        Examples:
            >>> import jax.numpy as jnp, kfac_tags as kt
            >>> loss = lambda w, x: ((x @ w) ** 2).mean()
            >>> x = jnp.array([[1.0, 0.0], [0.0, 2.0]])
            >>> curvature = kt.kfac(loss, jnp.ones((2, 1)), [x], mode="exact")
            >>> a, b = curvature.kronecker_factors()["params"]
            >>> print(a[0].diagonal(), b[0].round(3))
            [0.5 2. ] [[2.]]
        """
        raise TypeError(
            f"{self!r} ({here()}) is no Kronecker product, so it has no factors. Use `kfac`."
        )

    def __matmul__(self, vector: Any) -> Any:
        """The product with a pytree shaped like the parameters."""
        return self._unravel(self._products(self._ravel(vector)[None])[0])

    def __mul__(self, factor: Any) -> "Operator":
        if isinstance(factor, Operator) or np.ndim(factor) or np.iscomplexobj(factor):
            raise TypeError(
                f"An operator ({here()}) can be multiplied only by one real number. Use `op @ v` "
                "for its product with a vector."
            )
        check_number("factor", factor, math.isfinite, "a finite number")
        return Combination((factor,), (self,))

    __rmul__ = __mul__

    def __neg__(self) -> "Operator":
        return self * -1.0

    def __add__(self, other: Any) -> "Operator":
        if isinstance(other, int) and other == 0:  # `sum` starts with it.
            return self
        if not isinstance(other, Operator):
            raise TypeError(
                f"Only an operator can be added to an operator ({here()}). For a multiple of the "
                "identity, pass `damping`."
            )
        if jax.tree.flatten(other._shapes) != jax.tree.flatten(self._shapes):
            raise ValueError(
                f"The operators at {here()} act on different parameters: {self.domain} and "
                f"{other.domain}. Make both with the same `params`."
            )
        return Combination((1.0, 1.0), (self, other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Operator":
        return self + -other

    def solve(
        self,
        vector: Any,
        damping: Any = 0.0,
        *,
        preconditioner: "Operator | None" = None,
        tolerance: float | None = None,
        max_steps: int = 1000,
    ) -> Any:
        """The product of the inverse of `self + damping * I` with `vector`.

        Unless the matrix has blocks, that takes conjugate gradients, which issue a
        `ConvergenceWarning` if the residual stays too large.

        Args:
            preconditioner: an approximation of this matrix, from `kfac` or `ekfac`.
            tolerance: of the residual, relative to `vector`. By default it is 3e-5 in float32 and
                4e-11 in float64, or what the rounding of the model's products allows.
        """
        check_damping(damping)
        b = self._ravel(vector)
        krylov.check_limits(tolerance, max_steps)

        def product(x: Array) -> Array:
            return self._products(x[None])[0] + damping * x

        # An approximation may be singular where this matrix is not.
        ridge = preconditioner and jnp.maximum(damping, 1e-6 * preconditioner.trace() / self.size)

        def precondition(x: Array) -> Array:
            return (
                self._ravel(preconditioner.precondition(self._unravel(x), ridge))
                if preconditioner
                else x
            )

        remedy = "Raise `damping` or `max_steps`, or pass a `preconditioner` such as `kfac(...)`."
        return self._unravel(
            krylov.conjugate_gradients(product, b, precondition, tolerance, max_steps, remedy)
        )

    def _dense(self, method: str, instead: str) -> Array:
        if self.size > MOST_DECOMPOSED:
            raise ValueError(
                f"The exact `{method}` ({here()}) takes a product for each of the {self.size:,} "
                f"parameters, and the limit is {MOST_DECOMPOSED:,}. Use {instead}."
            )
        return self.to_dense()

    def _root(self, method: str, damping: Any) -> Array:
        check_damping(damping)
        estimate = ", or `estimate_logdet`" * (method == "logdet")
        dense = self._dense(method, "that of `kfac` or `ekfac`" + estimate)
        root = jnp.linalg.cholesky(dense + damping * jnp.eye(len(dense), dtype=dense.dtype))
        if not isinstance(root, jax.core.Tracer) and not jnp.isfinite(root).all():
            raise ValueError(
                f"`{method}` ({here()}) needs a positive definite matrix, and with "
                f"damping={damping} this is none. Raise `damping`."
            )
        return root

    def precondition(self, vector: Any, damping: Any) -> Any:
        """`solve` for a positive `damping`, where an approximation will do."""
        return self.solve(vector, damping)

    def diagonal(self) -> Any:
        """The diagonal, shaped like the parameters."""
        return self._unravel(jnp.diag(self._dense("diagonal", "`estimate_diagonal`")))

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.trace(self._dense("trace", "`estimate_trace`"))

    def inverse_diagonal(self, damping: Any = 0.0) -> Any:
        """The diagonal of the inverse of `self + damping * I`, shaped like the parameters."""
        root = self._root("inverse_diagonal", damping)
        eye = jnp.eye(len(root), dtype=root.dtype)
        return self._unravel((solve_triangular(root, eye, lower=True) ** 2).sum(0))

    def logdet(self, damping: Any = 0.0) -> Array:
        """The log-determinant of `self + damping * I`."""
        return 2 * jnp.log(jnp.diag(self._root("logdet", damping))).sum()

    def sample(self, key: Array, damping: Any = 0.0) -> Any:
        """A draw from the normal distribution with mean zero and precision `self + damping * I`."""
        root = self._root("sample", damping)
        noise = jax.random.normal(key, (len(root),), root.dtype)
        return self._unravel(solve_triangular(root.T, noise))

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
        check_rank("k", k, self.size)
        krylov.check_limits(tolerance, max_steps)
        needed = 2 * self._dtype.itemsize * min(krylov.basis_size(k), self.size) * self.size
        if needed > MAX_BASIS_BYTES and k > 3:
            raise ValueError(
                f"The {k:,} largest eigenpairs ({here()}) of {self.size:,} parameters need "
                f"{needed / 2**30:,.0f} GiB, and the limit is {MAX_BASIS_BYTES / 2**30:.0f} GiB. "
                "Ask for fewer, or use `top_eigenvalues` of `kfac` or `ekfac`, which has no limit."
            )
        start = (k, self.size), self._dtype, jax.random.key(0)
        values, vectors = krylov.top_eigenpairs(self._products, *start, tolerance, max_steps)
        return values, [self._unravel(row) for row in vectors]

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

    def spectral_density(
        self, key: Array, samples: int = 8, steps: int = 64
    ) -> tuple[Array, Array]:
        """Rising values and weights that add up to 1, which stand for all the eigenvalues.

        Each of `samples` random vectors takes `steps` products. `weights @ f(values)` is then an
        unbiased estimate of the mean of `f` over the eigenvalues, if `f` is a polynomial of a
        degree below `2 * steps` (Ghorbani et al., 2019).
        """
        check_key(key)
        check_count("samples", samples)
        check_count("steps", steps)
        probes = jax.random.rademacher(key, (int(samples), self.size), self._dtype)
        values, weights = map(jnp.ravel, krylov.quadrature(self._products, probes, int(steps)))
        order = jnp.argsort(values)
        return values[order], weights[order] / weights.sum()

    def estimate_logdet(
        self, key: Array, damping: Any = 0.0, samples: int = 32, steps: int = 64
    ) -> Array:
        """The log-determinant of `self + damping * I`, from its `spectral_density`.

        It errs upwards unless `steps` exceeds the root of the damped matrix's condition number.
        """
        check_damping(damping)
        values, weights = self.spectral_density(key, samples, steps)
        rounding = 4 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        is_definite = values[0] + damping > rounding
        if not isinstance(is_definite, jax.core.Tracer) and not is_definite:
            raise ValueError(
                f"`estimate_logdet` ({here()}) needs a positive definite matrix, and this has an "
                f"eigenvalue of {values[0]:.2g} or less. Raise `damping`."
            )
        logs = jnp.log(jnp.where(is_definite, values + damping, jnp.nan))
        return self.size * (weights * logs).sum()

    @property
    def size(self) -> int:
        """The number of rows."""
        return sum(leaf.size for leaf in jax.tree.leaves(self._shapes))

    @property
    def _dtype(self) -> Any:
        return jax.tree.leaves(self._shapes)[0].dtype

    def _unravel(self, flat: Array) -> Any:
        leaves, tree = jax.tree.flatten(self._shapes)
        return complex_leaves.join(jax.tree.unflatten(tree, unravel_leaves(tuple(leaves), flat)))

    def _ravel(self, vector: Any) -> Array:
        return ravel_leaves(self._floats(vector))

    def _floats(self, vector: Any) -> dict[int, Array]:
        """The numbered leaves of `vector`, if it is shaped like the parameters."""
        check_like(vector, self.domain)
        vector, dtype = complex_leaves.split_like(vector, self._shapes), self._dtype
        return {
            i: jnp.zeros(a.shape, dtype)
            if getattr(a, "dtype", None) == jax.dtypes.float0
            else jnp.asarray(a, dtype)
            for i, a in enumerate(jax.tree.leaves(vector))
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class Combination(Operator):
    """The sum of some operators, each times a number.

    A positive multiple of one operator has that operator's exact methods.
    """

    factors: tuple[Any, ...]
    operators: tuple[Operator, ...]

    def __repr__(self) -> str:
        return " + ".join(
            f"{c} * ({operator!r})" for c, operator in zip(self.factors, self.operators)
        )

    @property
    def _shapes(self) -> Any:
        return self.operators[0]._shapes

    def _combined(self, of_one: Callable[[Operator], Any]) -> Any:
        def total(*parts: Array) -> Any:
            return sum(jnp.asarray(c, self._dtype) * a for c, a in zip(self.factors, parts))

        return jax.tree.map(total, *map(of_one, self.operators))

    def _products(self, rows: Any) -> Array:
        return self._combined(lambda operator: operator._products(rows))

    def diagonal(self) -> Any:
        return self._combined(lambda operator: operator.diagonal())

    def trace(self) -> Array:
        return self._combined(lambda operator: operator.trace())

    @property
    def _is_multiple(self) -> bool:
        factor = self.factors[0]
        return len(self.operators) == 1 and not isinstance(factor, jax.core.Tracer) and factor > 0

    def _of_multiple(self, method: Callable[..., Any], damping: Any, power: float) -> Any:
        """`method` of the only operator, whose result goes with this `power` of the matrix."""
        check_damping(damping)
        factor = float(self.factors[0])
        return jax.tree.map(lambda a: factor**power * a, method(damping / factor))

    def solve(self, vector: Any, damping: Any = 0.0, **limits: Any) -> Any:
        if limits or not self._is_multiple:
            return super().solve(vector, damping, **limits)
        return self._of_multiple(functools.partial(self.operators[0].solve, vector), damping, -1)

    def inverse_diagonal(self, damping: Any = 0.0) -> Any:
        if not self._is_multiple:
            return super().inverse_diagonal(damping)
        return self._of_multiple(self.operators[0].inverse_diagonal, damping, -1)

    def sample(self, key: Array, damping: Any = 0.0) -> Any:
        if not self._is_multiple:
            return super().sample(key, damping)
        return self._of_multiple(functools.partial(self.operators[0].sample, key), damping, -0.5)

    def logdet(self, damping: Any = 0.0) -> Array:
        if not self._is_multiple:
            return super().logdet(damping)
        own = self._of_multiple(self.operators[0].logdet, damping, 0)
        return own + self.size * math.log(self.factors[0])


def check_like(vector: Any, params: Any) -> None:
    """Raises unless `vector` is shaped like `params`."""
    given, wanted = (jax.tree.map(np.shape, tree) for tree in (vector, params))
    if jax.tree.flatten(given) != jax.tree.flatten(wanted):
        raise ValueError(
            f"The vector at {here()} has the shapes {given}. Pass a pytree shaped like the "
            f"parameters: {wanted}."
        )


@meshes.compiled
def ravel_leaves(leaves: dict[int, Array]) -> Array:
    """The numbered `leaves` as one vector, in the order of their numbers."""
    return ravel_pytree(leaves)[0]


@functools.partial(meshes.compiled, static=(0,))
def unravel_leaves(shapes: tuple[jax.ShapeDtypeStruct, ...], flat: Array) -> list[Array]:
    """The inverse of `ravel_leaves`, for leaves of these `shapes`."""
    return ravel_pytree([jnp.zeros(like.shape, flat.dtype) for like in shapes])[1](flat)


def check_rank(name: str, rank: Any, size: int) -> None:
    """Raises unless the argument `name` is a number of eigenvalues of a matrix of that `size`."""
    wanted = f"a whole number from 1 to {size}"
    check_number(name, rank, lambda r: isinstance(rank, Integral) and 1 <= r <= size, wanted)


def check_damping(damping: Any) -> None:
    check_number("damping", damping, lambda d: 0 <= d < math.inf, "a number of at least 0")
