"""The loss of the linearised model on the training data, with its gradient and its curvature.

A `shift` moves the parameters of that model away from the trained ones. Vectors are flat, and hold
only the trained leaves.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks.layout import Layout
from kfac_tags.curvature import krylov
from kfac_tags.curvature.bayes.covariances import Eigenpairs, FittedCurvature
from kfac_tags.curvature.block_operators import EigenOperator, Spectrum
from kfac_tags.curvature.fitting import Fitted, Fitting
from kfac_tags.curvature.observations import Observations
from kfac_tags.estimation.passes import probes
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import times_weight
from kfac_tags.estimation.splitting.joining import Weighted
from kfac_tags.kernels.mapping import map_model

BY_BLOCKS = ("kfac", "ekfac")  # the methods that keep the layers apart
_ELEMENTS = 2**24  # of the activations' tangents, for the vectors that are taken at once


class Linearised:
    """Each call reads all batches. Results are those of the mean of the observations.

    Args:
        first: the K-FAC or EK-FAC matrix at the trained parameters.

    Attributes:
        count, total: the number of the observations, and their weighted sum of loss values.
        counts: the observations of each loss.
        logs: the sum of the logarithms of their noises, if the outputs have their own.
    """

    def __init__(
        self, fitting: Fitting, observations: Observations, first: Fitted, key: Array
    ) -> None:
        assert first.tally is not None and first.counts is not None
        self._fitting = fitting
        self._observations = observations
        self._first = first
        self._key = key
        self.layout, (self.counts, self.logs, sizes) = first.operator.layout, first.counts
        sizes = self.counts if isinstance(observations.noises, tuple) else sizes
        self.count, undone = self.counts.sum(), sizes.sum() * reciprocal(first.tally.weights.sum())
        self.total, self._scale = undone * first.tally.totals.sum(), undone * reciprocal(self.count)
        self._unravel = meshes.compiled(self.layout.unravel)

    @property
    def rank(self) -> int:
        """The most eigenvalues of the curvature that are not zero."""
        return min(max(round(float(self.count)), 1) * self._fitting.outputs, self.layout.size)

    def _at(self, shift: Array | None) -> Observations:
        return self._observations._replace(shift=None if shift is None else self._unravel(shift))

    def value_and_gradient(self, shift: Array) -> tuple[Array, Array]:
        """The mean loss value, and its gradient."""
        gradient, tally = _scaled(
            self._fitting.add_up(_gradient, None, self._at(shift)), self._scale
        )
        return tally.totals.sum(), gradient

    def totals(self, shift: Array) -> Array:
        """The sum of the values of each loss."""
        return self.count * self._scale * self._fitting.tally(self._at(shift))[0].totals

    def with_noises(self, noises: Array, method: str) -> "Linearised":
        """The same model with another noise for each loss."""
        observations = self._observations._replace(noises=tuple(noises))
        first = self._fitting("ekfac" if method == "ekfac" else "kfac", observations)
        return Linearised(self._fitting, observations, first, self._key)

    def added_to(self, old: FittedCurvature, count: Array) -> FittedCurvature:
        """The curvature of these observations, and of `count` others that have the `old` one.

        Blocks keep their eigenvectors, since a sum of Kronecker products is none.
        """
        shares = jnp.stack([count, self.count]) / (count + self.count)
        if not isinstance(old, Eigenpairs):
            bases, values = old.spectrum()
            new = self._fitting.eigenvalues(bases, self._observations)
            values = {
                k: shares[0] * a + shares[1] * self._scale * new[k] for k, a in values.items()
            }
            return EigenOperator(old.layout, old.format, Spectrum(bases, values))
        both = old, self._eigenpairs(self.rank, None)
        roots = [per_group(a.vectors, jnp.sqrt(w * a.values)) for a, w in zip(both, shares)]
        _, singular, vectors = jnp.linalg.svd(jnp.concatenate(roots), full_matrices=False)
        return Eigenpairs(old.layout, old.format, singular**2, vectors)

    def products(self, shift: Array | None) -> Callable[[Array], Array]:
        """Multiplies the rows of an array by the Gauss-Newton matrix."""
        add_up = functools.partial(self._fitting.add_up, _products, observations=self._at(shift))
        return lambda rows: _scaled(add_up(rows), self._scale)[0]

    def curvature(
        self, method: str, rank: int | None, shift: Array | None = None
    ) -> FittedCurvature:
        """The Gauss-Newton matrix in the form of a `method`."""
        version, layout = self._first.operator.format, self.layout
        if method in BY_BLOCKS:
            fitted = self._first if shift is None else self._fitting(method, self._at(shift))
            bases, values = fitted.operator.spectrum()
            spectrum = Spectrum(bases, {name: self._scale * a for name, a in values.items()})
            return EigenOperator(layout, version, spectrum)
        return self._eigenpairs(rank or layout.size, shift)

    def _eigenpairs(self, rank: int, shift: Array | None) -> Eigenpairs:
        version, layout = self._first.operator.format, self.layout
        shape, products = (rank, layout.size), self.products(shift)
        found, vectors = krylov.top_eigenpairs(products, shape, layout.dtype, self._key)
        if rank == layout.size:
            # Where the noise is small, eigenvalues below the rounding still outweigh the prior.
            found, vectors = krylov.refined(found, vectors, products(vectors))
        return Eigenpairs(layout, version, jnp.maximum(found, 0), vectors)


@meshes.compiled
def _scaled(found: Weighted, scale: Array) -> Any:
    return meshes.gathered(jax.tree.map(lambda a: scale * a, found.mean()))


def _gradient(forward: Forward, _: Array, __: None) -> tuple[Array, None]:
    cotangents = map(times_weight, forward.signed_weights, probes.gradients(forward))
    gradient = forward.pull(list(cotangents))[0]
    return forward.analysis.layout.ravel(gradient), None


def _products(forward: Forward, _: Array, rows: Array) -> tuple[Array, None]:
    analysis = forward.analysis
    layout: Layout = analysis.layout

    def product(row: Array) -> Array:
        return layout.ravel(forward.gauss_newton(layout.unravel(row)))

    return map_model(product, rows, max(_ELEMENTS // (analysis.activations + layout.size), 1)), None
