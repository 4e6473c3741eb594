"""The forms in which a Kronecker factor is kept, each with its algebra.

A factor stands for one symmetric matrix for each group of a block. States hold the bare arrays,
and `Factor.of` gives such an array its form again.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.kernels import inverses, products


@dataclasses.dataclass(frozen=True, eq=False)
class Factor(abc.ABC):
    """A matrix [n, n] for each group. Eigenvectors and inverses have the form of their factor."""

    array: Array

    @staticmethod
    def of(array: Array) -> "Factor":
        """The factor that is stored as `array`."""
        return _FORMS[array.ndim](array)

    @staticmethod
    @abc.abstractmethod
    def shape(groups: int, n: int) -> tuple[int, ...]:
        """The shape in which such a factor is stored."""

    @staticmethod
    @abc.abstractmethod
    def label(n: int) -> str:
        """How `explain` shows such a factor."""

    @staticmethod
    @abc.abstractmethod
    def gram(rows: Array, few: bool = False) -> Array:
        """The sum of the outer products of `rows` [row, group, n], as it is stored.

        `few` says that this is too little of a step's work to be worth a longer program.
        """

    @staticmethod
    @abc.abstractmethod
    def invert(arrays: Sequence[Array], damping: inverses.Damping, devices: Devices) -> list[Array]:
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
    def with_eigenvalues(self, values: Array) -> Array:
        """The stored factor that has these eigenvectors, and the eigenvalues `values`."""

    @abc.abstractmethod
    def from_left(self, array: Array) -> Array:
        """`self @ array`, for an array [group, n, m]."""

    @abc.abstractmethod
    def from_right(self, array: Array) -> Array:
        """`array @ self`, for an array [group, m, n]."""

    @abc.abstractmethod
    def rotate(self, rows: Array) -> Array:
        """`rows` [..., group, n] in the basis of these eigenvectors."""

    def trace(self) -> Array:
        """The trace of each group."""
        return self.diagonal().sum(-1)

    def scaled(self, numbers: Array) -> Array:
        """The stored array times one of `numbers` for each group."""
        return per_group(self.array, numbers)


class Dense(Factor):
    """The whole matrix, [group, n, n]."""

    @staticmethod
    def shape(groups: int, n: int) -> tuple[int, ...]:
        return groups, n, n

    @staticmethod
    def label(n: int) -> str:
        return f"{n}x{n}"

    @staticmethod
    def gram(rows: Array, few: bool = False) -> Array:
        return products.gram(rows, few)

    @staticmethod
    def invert(arrays: Sequence[Array], damping: inverses.Damping, devices: Devices) -> list[Array]:
        return inverses.invert(arrays, damping, devices)

    def diagonal(self) -> Array:
        # Not by an array of indices: JAX's lowering reads the whole program for each constant.
        groups, n, _ = self.array.shape
        return lax.slice_in_dim(self.array.reshape(groups, n * n), 0, n * n, n + 1, axis=1)

    def transposed(self) -> "Dense":
        return Dense(self.array.mT)

    def eigen(self) -> tuple[Array, "Dense"]:
        values, vectors = jnp.linalg.eigh(self.array, symmetrize_input=False)
        return jnp.maximum(values, 0), Dense(vectors)

    def with_eigenvalues(self, values: Array) -> Array:
        return products.matmul(self.array * values[:, None], self.array.mT)

    def from_left(self, array: Array) -> Array:
        return products.matmul(self.array, array)

    def from_right(self, array: Array) -> Array:
        return products.matmul(array, self.array)

    def rotate(self, rows: Array) -> Array:
        return products.einsum("...gi,gij->...gj", rows, self.array)


class Diagonal(Factor):
    """Only the diagonal, [group, n]. It is exact for the one-hot inputs of an embedding."""

    @staticmethod
    def shape(groups: int, n: int) -> tuple[int, ...]:
        return groups, n

    @staticmethod
    def label(n: int) -> str:
        return f"diag({n})"

    @staticmethod
    def gram(rows: Array, few: bool = False) -> Array:
        return (products.widened(rows) ** 2).sum(0)

    @staticmethod
    def invert(arrays: Sequence[Array], damping: inverses.Damping, devices: Devices) -> list[Array]:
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

    def with_eigenvalues(self, values: Array) -> Array:
        return values

    def from_left(self, array: Array) -> Array:
        return self.array[:, :, None] * array

    def from_right(self, array: Array) -> Array:
        return array * self.array[:, None]

    def rotate(self, rows: Array) -> Array:
        return rows


Form = type[Factor]
_FORMS: dict[int, Form] = {2: Diagonal, 3: Dense}  # by the rank of the stored array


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
