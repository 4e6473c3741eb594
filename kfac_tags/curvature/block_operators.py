"""The block-diagonal K-FAC and EK-FAC matrices as `Operator`s."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import complex_leaves, devices, meshes
from kfac_tags._base.errors import here
from kfac_tags._base.flags import lenient_methods
from kfac_tags.blocks import statistics
from kfac_tags.blocks.factors import Factor, Kronecker
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.blocks.statistics import Curvature
from kfac_tags.curvature.operators import Operator, check_damping, check_rank
from kfac_tags.estimation.per_example.squares import Parts
from kfac_tags.kernels.reductions import dot
from kfac_tags.kernels.stacks import map_stacked

_RESOLUTION = 4  # machine epsilons of the largest eigenvalue, below which one is only rounding


class Spectrum(NamedTuple):
    bases: dict[str, tuple[Array, Array]]  # the eigenvectors of each block's two factors
    values: dict[str, Array]  # [group, in, out] for a block; a diagonal is its own


def _is_concrete(tree: Any) -> bool:
    return not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(tree))


@meshes.compiled
def decompose(curvature: Curvature) -> Spectrum:
    def eigen(array: Array) -> tuple[Array, Array]:
        values, vectors = Factor.of(array).eigen()
        return values, vectors.array

    sharing = devices.Devices(mesh=meshes.mesh_of(curvature))
    found = map_stacked(eigen, [(a,) for pair in curvature.blocks.values() for a in pair], sharing)
    spectrum = Spectrum({}, dict(curvature.diagonals))
    for name, (a, left), (b, right) in zip(curvature.blocks, found[::2], found[1::2]):
        spectrum.bases[name] = left, right
        spectrum.values[name] = a[:, :, None] * b[:, None]
    return sharing.spread(spectrum)


def _resolved(spectrum: Spectrum, damping: Any) -> dict[str, Array]:
    """Whether each damped eigenvalue is more than the rounding of a factor's largest.

    A diagonal factor has no such rounding.
    """
    found = {name: a + damping > 0 for name, a in spectrum.values.items()}
    for name, bases in spectrum.bases.items():
        values = spectrum.values[name]
        least = _RESOLUTION * jnp.finfo(values.dtype).eps * values.max((1, 2), keepdims=True)
        for basis, other in zip(bases, (2, 1)):
            if basis.ndim == 3:
                found[name] &= values.max(other, keepdims=True) + damping > least
    return found


@functools.partial(meshes.compiled, static=(2,))
def _damped_powers(spectrum: Spectrum, damping: Any, power: float) -> tuple[Parts, Parts, Array]:
    resolved, powers, lost = _resolved(spectrum, damping), {}, {}
    for name, values in spectrum.values.items():
        is_lost = ~resolved[name] & ~jnp.isnan(values)
        powers[name] = jnp.where(is_lost, 0, (values + damping) ** power)
        lost[name] = is_lost.astype(values.dtype)
    return powers, lost, jnp.array([a.any() for a in lost.values()]).any()


def _apply(layout: Layout, spectrum: Spectrum, leaves: dict[int, Array]) -> dict[int, Array]:
    def to_block(block: Block, array: Array) -> Array:
        basis = Kronecker.of(spectrum.bases[block.name])
        return basis.from_basis(basis.into_basis(array) * spectrum.values[block.name])

    return layout.apply(leaves, to_block, lambda i, a: a * spectrum.values[layout.names[i]])


@functools.partial(meshes.compiled, static=(0, 1))
def _compiled(product: Callable[..., Any], layout: Layout, *arrays: Any) -> dict[int, Array]:
    return product(layout, *arrays)


@jax.jit
def _products(operator: Operator, rows: Array) -> Array:
    return jax.vmap(lambda row: operator._ravel(operator @ operator._unravel(row)))(rows)


def _diagonal(layout: Layout, spectrum: Spectrum) -> dict[int, Array]:
    """The diagonal of the matrix with this `spectrum`."""

    def of_block(block: Block) -> Array:
        squares = Kronecker.of([a**2 for a in spectrum.bases[block.name]])
        return squares.from_basis(spectrum.values[block.name])

    return layout.assemble(of_block, lambda i: spectrum.values[layout.names[i]])


@lenient_methods
class BlockOperator(Operator):
    """Blocks with Kronecker eigenvectors, and diagonals. It is zero for other leaves."""

    layout: Layout
    format: Array

    @abc.abstractmethod
    def spectrum(self) -> Spectrum:
        """The eigenvectors and the eigenvalues."""

    def _products(self, rows: Any) -> Array:
        return _products(self, rows)

    @property
    def _shapes(self) -> Any:
        layout = self.layout
        return layout.tree.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])

    def _tree(self, trained: dict[int, Array], other: Callable[[int], Array]) -> Any:
        leaves, trained = range(len(self.layout.shapes)), meshes.gathered(trained)
        tree = self.layout.tree.unflatten(
            [trained[i] if i in trained else other(i) for i in leaves]
        )
        return complex_leaves.join(tree)

    def _zeros(self, leaf: int) -> Array:
        return jnp.zeros(self.layout.shapes[leaf], self.layout.dtype)

    def with_values(self, values: dict[str, Array], leaves: dict[int, Array]) -> dict[int, Array]:
        """The product of the trained `leaves` with the matrix that has other eigenvalues."""
        return _compiled(_apply, self.layout, self.spectrum()._replace(values=values), leaves)

    def _powers(self, damping: Any, power: float) -> tuple[Parts, Parts | None]:
        """A `power` of the damped eigenvalues, and a mask of those that are lost in the rounding.

        The mask is None if it is known to be empty. The last results are kept, for a solver
        asks again and again.
        """
        is_known = _is_concrete((self, damping))
        key = (float(damping), power) if is_known else None
        if is_known and self.__dict__.get("_last", (None,))[0] == key:
            return self.__dict__["_last"][1]
        powers, lost, has_lost = _damped_powers(self.spectrum(), damping, power)
        if is_known and _is_concrete(powers):
            self.__dict__["_last"] = key, (powers, lost := lost if has_lost else None)
        return powers, lost

    def _power(self, method: str, leaves: dict[int, Array], damping: Any, power: float) -> Any:
        """The product of `leaves` with a negative `power` of `self + damping * I`.

        It fails if they have a part in which that matrix is zero, or only rounding.
        """
        check_damping(damping)
        powers, lost = self._powers(damping, power)
        ridge = jnp.asarray(damping, self.layout.dtype)
        found = self._tree(
            self.with_values(powers, leaves),
            lambda i: leaves[i] * jnp.where(ridge > 0, ridge**power, 0),
        )
        others = {i: a for i, a in leaves.items() if i not in self.layout.trained}
        if lost is None and not others:
            return found
        parts = {} if lost is None else self.with_values(lost, leaves)
        left = dot(parts, parts) + jnp.where(damping == 0, dot(others, others), 0)
        fails = left > jnp.finfo(self.layout.dtype).eps * dot(leaves, leaves)
        if isinstance(fails, jax.core.Tracer):
            return jax.tree.map(lambda a: jnp.where(fails, jnp.nan, a), found)
        if fails:
            least = 2 * _RESOLUTION * jnp.finfo(self.layout.dtype).eps * self.top_eigenvalues()[0]
            raise ValueError(
                f"`{method}` ({here()}) has no result: with damping={damping}, the matrix is zero "
                f"or only rounding in directions that it needs. Pass a `damping` of {least:.0e} or "
                "more."
            )
        return found

    def solve(self, vector: Any, damping: Any = 0.0, **_: Any) -> Any:
        return self._power("solve", self._floats(vector), damping, -1.0)

    def precondition(self, vector: Any, damping: Any) -> Any:
        powers = {name: 1 / (a + damping) for name, a in self.spectrum().values.items()}
        leaves = self._floats(vector)
        return self._tree(self.with_values(powers, leaves), lambda i: leaves[i] / damping)

    def trace(self) -> Array:
        return self._ravel(self.diagonal()).sum()

    def inverse_diagonal(self, damping: Any = 0.0) -> Any:
        # The inverse exists if a random vector has a solution, and else this raises or gives NaN.
        probe = self._power("inverse_diagonal", self.noise(jax.random.key(0)), damping, -1.0)
        spectrum = self.spectrum()._replace(values=self._powers(damping, -1.0)[0])
        found = self._tree(
            _diagonal(self.layout, spectrum), lambda i: 1 / (self._zeros(i) + damping)
        )
        return jax.tree.map(lambda a, check: a + 0 * check, found, probe)

    def noise(self, key: Array) -> dict[int, Array]:
        """A standard normal draw for each leaf."""
        keys = (jax.random.fold_in(key, i) for i in itertools.count())
        shapes = enumerate(self.layout.shapes)
        return {i: jax.random.normal(k, s, self.layout.dtype) for (i, s), k in zip(shapes, keys)}

    def sample(self, key: Array, damping: Any = 0.0) -> Any:
        return self._power("sample", self.noise(key), damping, -0.5)

    def eigenvalues(self) -> dict[str, Array]:
        """The eigenvalues of each block and diagonal, with zeros where it holds no parameter."""
        layout, values = self.layout, self.spectrum().values
        names = ((i, layout.names[i]) for i in layout.diagonals)
        return values | {
            name: jnp.where(layout.outside_blocks(i), values[name], 0) for i, name in names
        }

    def logdet(self, damping: Any = 0.0) -> Array:
        check_damping(damping)
        layout, spectrum = self.layout, self.spectrum()
        values = spectrum.values
        lost = _damped_powers(spectrum, 0.0, 1.0)[1]
        values = {
            name: jnp.where((damping == 0) & (lost[name] > 0), 0, a) for name, a in values.items()
        }
        total = sum(jnp.log(values[block.name] + damping).sum() for block in layout.blocks)
        for leaf in layout.diagonals:
            logs = jnp.log(values[layout.names[leaf]] + damping)
            total += jnp.where(layout.outside_blocks(leaf), logs, 0).sum()
        # Leaves without a block have eigenvalues of zero. Holes in a block have too, but are no
        # parameters.
        zeros = sum(math.prod(s) for i, s in enumerate(layout.shapes) if i not in layout.trained)
        zeros -= sum(int(np.prod(block.source.shape)) - block.size for block in layout.blocks)
        return jnp.asarray(total + (zeros * jnp.log(damping) if zeros else 0), layout.dtype)

    def top_eigenvalues(self, k: int = 1, **_: Any) -> Array:
        check_rank("k", k, self.size)
        every = [jax.lax.top_k(a.ravel(), min(k, a.size))[0] for a in self.eigenvalues().values()]
        return jax.lax.top_k(jnp.concatenate([*every, jnp.zeros(k, self.layout.dtype)]), k)[0]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["format", "curvature"], meta_fields=["layout"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class KroneckerOperator(BlockOperator):
    """Each block is the Kronecker product of two factors."""

    layout: Layout
    format: Array
    curvature: Curvature

    def __repr__(self) -> str:
        return f"<K-FAC operator: {self.size:,} parameters, {len(self.layout.blocks)} blocks>"

    def kronecker_factors(self) -> dict[str, tuple[Array, Array]]:
        return {name: (a, b) for name, (a, b) in self.curvature.blocks.items()}

    def spectrum(self) -> Spectrum:
        if not _is_concrete(self.curvature):
            return decompose(self.curvature)
        if "_known" not in self.__dict__:
            # Also under `jit`, whose program would otherwise decompose at each call.
            with jax.core.eval_context():
                self.__dict__["_known"] = decompose(self.curvature)
        return self.__dict__["_known"]

    def __matmul__(self, vector: Any) -> Any:
        image = _compiled(statistics.multiply, self.layout, self.curvature, self._floats(vector))
        return self._tree(image, self._zeros)

    def diagonal(self) -> Any:
        layout, (blocks, diagonals) = self.layout, self.curvature
        leaves = layout.assemble(
            lambda block: Kronecker.of(blocks[block.name]).diagonal(),
            lambda i: diagonals[layout.names[i]],
        )
        return self._tree(leaves, self._zeros)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["format", "parts"], meta_fields=["layout"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class EigenOperator(BlockOperator):
    """Each block has the eigenvectors of a Kronecker product, and eigenvalues of its own."""

    layout: Layout
    format: Array
    parts: Spectrum

    def __repr__(self) -> str:
        return f"<EK-FAC operator: {self.size:,} parameters, {len(self.layout.blocks)} blocks>"

    def spectrum(self) -> Spectrum:
        return self.parts

    def __matmul__(self, vector: Any) -> Any:
        image = self.with_values(self.spectrum().values, self._floats(vector))
        return self._tree(image, self._zeros)

    def diagonal(self) -> Any:
        return self._tree(_diagonal(self.layout, self.spectrum()), self._zeros)
