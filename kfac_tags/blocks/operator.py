"""The block-diagonal K-FAC matrix as an `Operator`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags.blocks import factors, statistics
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.blocks.statistics import Curvature
from kfac_tags.errors import check_number
from kfac_tags.operators import Operator

Spectrum = dict[str, tuple[Array, Array, Array]]  # input vectors, eigenvalues, output vectors


@jax.jit
def _decompose(curvature: Curvature) -> Spectrum:
    spectrum = {}
    for name, pair in curvature.blocks.items():
        (a, left), (b, right) = map(factors.eigen, pair)
        spectrum[name] = left, a[:, :, None] * b[:, None], right
    return spectrum


def _check_damping(damping: Any) -> None:
    check_number("damping", damping, lambda d: 0 <= d < math.inf, "a number of at least 0")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["curvature"], meta_fields=["layout"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KroneckerOperator(Operator):
    """Kronecker and diagonal blocks. It is zero for frozen and integer leaves."""

    layout: Layout
    curvature: Curvature

    def __repr__(self) -> str:
        size = sum(map(math.prod, self.layout.shapes))
        return f"<K-FAC operator: {size:,} parameters, {len(self.layout.blocks)} Kronecker blocks>"

    @property
    def domain(self) -> Any:
        layout = self.layout
        return layout.tree.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])

    def _spectrum(self) -> Spectrum:
        spectrum = self.__dict__.get("_known") or _decompose(self.curvature)
        if not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(spectrum)):
            self.__dict__["_known"] = spectrum
        return spectrum

    def _floats(self, vector: Any) -> dict[int, Array]:
        return {
            i: jnp.zeros(a.shape, self.layout.dtype)
            if getattr(a, "dtype", None) == jax.dtypes.float0
            else jnp.asarray(a, self.layout.dtype)
            for i, a in enumerate(self._leaves(vector))
        }

    def _tree(self, trained: dict[int, Array], other: Callable[[int], Array]) -> Any:
        leaves = range(len(self.layout.shapes))
        return self.layout.tree.unflatten(
            [trained[i] if i in trained else other(i) for i in leaves]
        )

    def _zeros(self, leaf: int) -> Array:
        return jnp.zeros(self.layout.shapes[leaf], self.layout.dtype)

    def _diagonal(self, leaf: int) -> Array:
        return self.curvature.diagonals[self.layout.names[leaf]]

    def __matmul__(self, vector: Any) -> Any:
        product = statistics.multiply(self.layout, self.curvature, self._floats(vector))
        return self._tree(product, self._zeros)

    def _power(self, leaves: dict[int, Array], damping: Any, power: float) -> Any:
        """The product with a negative power of `self + damping * I`."""
        _check_damping(damping)
        spectrum = self._spectrum()

        def to_block(block: Block, array: Array) -> Array:
            left, values, right = spectrum[block.name]
            rotated = factors.multiply(factors.transposed(left), array, right)
            scaled = rotated * (values + damping) ** power
            return factors.multiply(left, scaled, factors.transposed(right))

        result = self.layout.apply(
            leaves, to_block, lambda i, a: a * (self._diagonal(i) + damping) ** power
        )
        return self._tree(
            result, lambda i: leaves[i] * jnp.asarray(damping, self.layout.dtype) ** power
        )

    def solve(self, vector: Any, damping: Any = 0.0) -> Any:
        return self._power(self._floats(vector), damping, -1.0)

    def sample(self, key: Array, damping: Any = 0.0) -> Any:
        keys = (jax.random.fold_in(key, i) for i in itertools.count())
        noise = [
            jax.random.normal(k, s, self.layout.dtype) for s, k in zip(self.layout.shapes, keys)
        ]
        return self._power(dict(enumerate(noise)), damping, -0.5)

    def diagonal(self) -> Any:
        def of_block(block: Block) -> Array:
            left, right = map(factors.diagonal_of, self.curvature.blocks[block.name])
            return left[:, :, None] * right[:, None]

        return self._tree(self.layout.assemble(of_block, self._diagonal), self._zeros)

    def logdet(self, damping: Any = 0.0) -> Array:
        _check_damping(damping)
        layout, spectrum = self.layout, self._spectrum()
        total = sum(jnp.log(values + damping).sum() for _, values, _ in spectrum.values())
        for leaf in layout.diagonals:
            logs = jnp.log(self._diagonal(leaf) + damping)
            total += jnp.where(layout.outside_blocks(leaf), logs, 0).sum()
        # Leaves without a block have eigenvalues of zero. Holes in a block have too, but are no
        # parameters.
        placed = {*layout.diagonals, *(i for block in layout.blocks for i in block.source.leaves)}
        zeros = sum(math.prod(shape) for i, shape in enumerate(layout.shapes) if i not in placed)
        zeros -= sum(int(np.prod(block.source.shape)) - block.size for block in layout.blocks)
        return jnp.asarray(total + (zeros * jnp.log(damping) if zeros else 0), layout.dtype)
