"""The forms in which a Kronecker factor is kept, each with its algebra.

A factor stands for one symmetric matrix for each group of a block. States hold the bare arrays,
and `Factor.of` gives such an array its form again.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.kernels import inverses, products, solvers


class Form(Protocol):
    """How a factor is kept: `Dense`, `Diagonal` or a `BlockDiagonalForm`."""

    def shape(self, groups: int, n: int) -> tuple[int, ...]:
        """The shape in which such a factor is stored."""

    def label(self, n: int) -> str:
        """How `explain` shows such a factor."""

    def gram(self, rows: Array) -> Array:
        """The sum of the outer products of `rows` [row, group, n], as it is stored."""


@dataclasses.dataclass(frozen=True, eq=False)
class Factor(abc.ABC):
    """A matrix [n, n] for each group. Eigenvectors and inverses have the form of their factor."""

    array: Array

    @staticmethod
    def of(array: Array) -> "Factor":
        """The factor that is stored as `array`."""
        if array.ndim == 2:
            return Diagonal(array)
        return Dense(array) if array.shape[1] == array.shape[2] else BlockDiagonal(array)

    @property
    @abc.abstractmethod
    def form(self) -> Form:
        """How this factor is kept."""

    @staticmethod
    @abc.abstractmethod
    def invert(arrays: Sequence[Array], damping: inverses.Ridges, devices: Devices) -> list[Array]:
        """The damped inverses of many stored factors of this form."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """The diagonal, [group, n]."""

    @abc.abstractmethod
    def transposed(self) -> Self:
        """The transpose, which differs only for eigenvectors."""

    @abc.abstractmethod
    def eigen(self) -> tuple[Array, Self]:
        """The eigenvalues [group, n], and the eigenvectors as columns."""

    @abc.abstractmethod
    def from_left(self, array: Array) -> Array:
        """`self @ array`, for an array [group, n, m]."""

    @abc.abstractmethod
    def from_right(self, array: Array) -> Array:
        """`array @ self`, for an array [group, m, n]."""

    @abc.abstractmethod
    def rotate(self, rows: Array) -> Array:
        """`rows` [..., group, n] in the basis of these eigenvectors."""

    def pieces(self) -> list[Array]:
        """The dense blocks on the diagonal, as stored dense factors of one width each."""
        return [self.array] if self.array.ndim == 3 else []

    def joined(self, pieces: Sequence[Array]) -> Array:
        """The stored factor of this form that has these `pieces`."""
        return pieces[0]

    def identity(self) -> Array:
        """The identity, stored in this form."""
        if self.array.ndim == 2:
            return jnp.ones_like(self.array)
        rows, columns = (lax.broadcasted_iota(jnp.int32, self.array.shape, i) for i in (1, 2))
        return (rows % self.array.shape[2] == columns).astype(self.array.dtype)

    def trace(self) -> Array:
        """The trace of each group."""
        return self.diagonal().sum(-1)

    def scaled(self, numbers: Array) -> Array:
        """The stored array times one of `numbers` for each group."""
        return per_group(self.array, numbers)


class Dense(Factor):
    """The whole matrix, [group, n, n]."""

    @property
    def form(self) -> Form:
        return Dense

    @staticmethod
    def shape(groups: int, n: int) -> tuple[int, ...]:
        return groups, n, n

    @staticmethod
    def label(n: int) -> str:
        return f"{n}x{n}"

    @staticmethod
    def gram(rows: Array) -> Array:
        return products.gram(rows)

    @staticmethod
    def invert(arrays: Sequence[Array], damping: inverses.Ridges, devices: Devices) -> list[Array]:
        return inverses.invert(arrays, damping, devices)

    def diagonal(self) -> Array:
        # Not by an array of indices: JAX's lowering reads the whole program for each constant.
        groups, n, _ = self.array.shape
        return lax.slice_in_dim(self.array.reshape(groups, n * n), 0, n * n, n + 1, axis=1)

    def transposed(self) -> "Dense":
        return Dense(self.array.mT)

    def eigen(self) -> tuple[Array, "Dense"]:
        values, vectors = solvers.eigh(self.array)
        return jnp.maximum(values, 0), Dense(vectors)

    def from_left(self, array: Array) -> Array:
        return products.matmul(self.array, array)

    def from_right(self, array: Array) -> Array:
        return products.matmul(array, self.array)

    def rotate(self, rows: Array) -> Array:
        return products.einsum("...gi,gij->...gj", rows, self.array)


class Diagonal(Factor):
    """Only the diagonal, [group, n]. It is exact for the one-hot inputs of an embedding."""

    @property
    def form(self) -> Form:
        return Diagonal

    @staticmethod
    def shape(groups: int, n: int) -> tuple[int, ...]:
        return groups, n

    @staticmethod
    def label(n: int) -> str:
        return f"diag({n})"

    @staticmethod
    def gram(rows: Array) -> Array:
        return (products.widened(rows) ** 2).sum(0)

    @staticmethod
    def invert(arrays: Sequence[Array], damping: inverses.Ridges, devices: Devices) -> list[Array]:
        numbers = map(damping.take, inverses.places_of(arrays))
        return [
            per_group(reciprocal(per_group(a, scale) + ridge[:, None]), gain)
            for a, (scale, ridge, gain) in zip(arrays, numbers)
        ]

    def diagonal(self) -> Array:
        return self.array

    def transposed(self) -> "Diagonal":
        return self

    def eigen(self) -> tuple[Array, "Diagonal"]:
        return self.array, Diagonal(jnp.ones_like(self.array))

    def from_left(self, array: Array) -> Array:
        return self.array[:, :, None] * array

    def from_right(self, array: Array) -> Array:
        return array * self.array[:, None]

    def rotate(self, rows: Array) -> Array:
        return rows


@dataclasses.dataclass(frozen=True)
class BlockDiagonalForm:
    """The form of a `BlockDiagonal` factor. Only its last block may be narrower than `width`."""

    width: int

    @classmethod
    def evenly(cls, n: int, limit: int) -> "BlockDiagonalForm":
        """The fewest equal blocks of at most `limit` that cover `n`."""
        width = -(-n // -(-n // limit))
        # A round width lets devices share the stored columns, also where a bias makes `n` odd.
        rounded = width + -width % 16
        return cls(rounded if n % width and 1024 < rounded <= limit else width)

    def shape(self, groups: int, n: int) -> tuple[int, ...]:
        return groups, n, self.width

    def label(self, n: int) -> str:
        return f"blocks({n}, {self.width})"

    def split(self, array: Array, axis: int) -> Array:
        """`array` with an `axis` of length `n` as two, [block, width], padded with zeros."""
        axis, padding = axis % array.ndim, [(0, 0)] * array.ndim
        padding[axis] = (0, -array.shape[axis] % self.width)
        shape = (*array.shape[:axis], -1, self.width, *array.shape[axis + 1 :])
        return jnp.pad(array, padding).reshape(shape)

    def gram(self, rows: Array) -> Array:
        count, groups, n = rows.shape
        blocks = products.gram(self.split(rows, 2).reshape(count, -1, self.width))
        return blocks.reshape(groups, -1, self.width)[:, :n]


class BlockDiagonal(Factor):
    """Dense diagonal blocks, [group, n, width]: each row holds the columns of its own block."""

    @property
    def form(self) -> BlockDiagonalForm:
        return BlockDiagonalForm(self.array.shape[2])

    @property
    def _padded(self) -> Array:
        """[group, block, width, width]."""
        return self.form.split(self.array, 1)

    def pieces(self) -> list[Array]:
        _, n, width = self.array.shape
        rest = n % width
        whole = self.array[:, : n - rest].reshape(-1, width, width)
        return [whole, self.array[:, n - rest :, :rest]] if rest else [whole]

    def joined(self, pieces: Sequence[Array]) -> Array:
        groups, _, width = self.array.shape
        rows = [jnp.pad(a, [(0, 0), (0, 0), (0, width - a.shape[2])]) for a in pieces]
        return jnp.concatenate([a.reshape(groups, -1, width) for a in rows], 1)

    def _of_rows(self, vectors: Sequence[Array]) -> Array:
        """[group, n], from a number for each row of each piece."""
        return jnp.concatenate([a.reshape(len(self.array), -1) for a in vectors], 1)

    @staticmethod
    def invert(arrays: Sequence[Array], damping: inverses.Ridges, devices: Devices) -> list[Array]:
        factors = list(map(BlockDiagonal, arrays))
        pieces = [factor.pieces() for factor in factors]
        places = [
            np.repeat(np.r_[at], len(piece) // len(array))
            for array, at, own in zip(arrays, inverses.places_of(arrays), pieces)
            for piece in own
        ]
        every = [piece for own in pieces for piece in own]
        found = iter(Dense.invert(every, damping.take(np.concatenate(places)), devices))
        return [f.joined([next(found) for _ in own]) for f, own in zip(factors, pieces)]

    def diagonal(self) -> Array:
        return self._of_rows([Dense(piece).diagonal() for piece in self.pieces()])

    def transposed(self) -> "BlockDiagonal":
        return BlockDiagonal(self.joined([piece.mT for piece in self.pieces()]))

    def eigen(self) -> tuple[Array, "BlockDiagonal"]:
        values, vectors = zip(*(Dense(piece).eigen() for piece in self.pieces()))
        return self._of_rows(values), BlockDiagonal(self.joined([v.array for v in vectors]))

    def from_left(self, array: Array) -> Array:
        groups, n, m = array.shape
        found = products.matmul(self._padded, self.form.split(array, 1))
        return found.reshape(groups, -1, m)[:, :n]

    def from_right(self, array: Array) -> Array:
        found = products.einsum("gmki,gkij->gmkj", self.form.split(array, 2), self._padded)
        return lax.collapse(found, 2)[..., : array.shape[2]]

    def rotate(self, rows: Array) -> Array:
        found = products.einsum("...gki,gkij->...gkj", self.form.split(rows, -1), self._padded)
        return lax.collapse(found, -2)[..., : rows.shape[-1]]


def embedded(array: Any, shape: tuple[int, ...]) -> Any:
    """A stored diagonal factor in the form that is stored in `shape`. Any other array stays."""
    if np.ndim(array) != 2 or len(shape) != 3 or np.shape(array) != shape[:2]:
        return array
    return array[:, :, None] * Factor.of(jnp.zeros(shape, array.dtype)).identity()


class Kronecker(NamedTuple):
    """The Kronecker product of two factors, which acts on arrays [group, in, out]."""

    inputs: Factor
    outputs: Factor

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> "Kronecker":
        """The product whose factors are stored as `arrays`."""
        return cls(*map(Factor.of, arrays))

    def multiply(self, array: Array) -> Array:
        """`inputs @ array @ outputs`."""
        return self.outputs.from_right(self.inputs.from_left(array))

    def into_basis(self, array: Array) -> Array:
        """The coordinates of `array`, if the factors are eigenvectors."""
        return Kronecker(self.inputs.transposed(), self.outputs).multiply(array)

    def from_basis(self, array: Array) -> Array:
        """The inverse of `into_basis`."""
        return Kronecker(self.inputs, self.outputs.transposed()).multiply(array)

    def diagonal(self) -> Array:
        """The diagonal, [group, in, out]."""
        return self.inputs.diagonal()[:, :, None] * self.outputs.diagonal()[:, None]

    def trace(self) -> Array:
        """The trace of each group."""
        return self.inputs.trace() * self.outputs.trace()
