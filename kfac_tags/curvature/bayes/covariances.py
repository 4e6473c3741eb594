"""A posterior's covariance `(scale · curvature + priors)⁻¹`, for each form of the curvature."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import meshes
from kfac_tags._base.errors import here
from kfac_tags._base.numerics import per_group
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.curvature.block_operators import BlockOperator
from kfac_tags.estimation.passes import probes
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.squares import Bases, Parts, Squares, coordinates
from kfac_tags.kernels.mapping import add_up, map_model
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.reductions import total

_ELEMENTS = 2**22  # of the layers' cotangents, for the outputs that are taken at once
# For each layer, the eigenvalues of the data's precision, and the share of each that lies in it.
Spectra = dict[str, tuple[Array, Any]]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["format", "values", "vectors"],
    meta_fields=["layout"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Eigenpairs:
    """All or the leading eigenpairs of a matrix over the trained leaves."""

    layout: Layout
    format: Array
    values: Array  # [rank]
    vectors: Array  # [rank, trained parameter]


FittedCurvature = BlockOperator | Eigenpairs


class BlockCovariance(NamedTuple):
    """The covariance under a block-diagonal curvature."""

    basis: BlockOperator
    values: Parts  # of the data's precision, along the eigenvectors of `basis`
    variances: Parts

    @property
    def layout(self) -> Layout:
        return self.basis.layout

    def draw(self, key: Array) -> Leaves:
        """A draw of mean zero."""
        return self.basis.with_values(jax.tree.map(jnp.sqrt, self.variances), self.basis.noise(key))

    def times(self, leaves: Leaves) -> Leaves:
        """The product with the covariance."""
        return self.basis.with_values(self.variances, leaves)

    def of_outputs(self, forward: Forward) -> Array:
        """The variance of each input of the only loss."""
        return _block_variances(forward, self.layout, self.basis.spectrum().bases, self.variances)

    def spectra(self) -> Spectra:
        """What the evidence needs of the curvature."""
        return {name: (a, 1.0) for name, a in self.values.items()}


class RankCovariance(NamedTuple):
    """The covariance under `Eigenpairs`, in coordinates that the prior has whitened."""

    whitened: Eigenpairs  # of the data's precision
    priors: Parts

    @property
    def layout(self) -> Layout:
        return self.whitened.layout

    @property
    def _is_dense(self) -> bool:
        return len(self.whitened.values) == self.layout.size

    @property
    def _deviations(self) -> Array:
        """The prior's standard deviation of each trained element."""
        return by_element(self.layout, self.priors) ** -0.5

    def _power(self, vector: Array, power: float) -> Array:
        """The product with a power of the whitened precision, which is 1 beside the eigenpairs."""
        values, vectors = self.whitened.values, self.whitened.vectors
        along = matmul(vectors, vector)
        beside = 0 if self._is_dense else vector - matmul(along, vectors)
        return matmul((1 + values) ** power * along, vectors) + beside

    def draw(self, key: Array) -> Leaves:
        """A draw of mean zero."""
        deviations = self._deviations
        noise = jax.random.normal(key, deviations.shape, deviations.dtype)
        return self.layout.unravel(deviations * self._power(noise, -0.5))

    def times(self, leaves: Leaves) -> Leaves:
        """The product with the covariance."""
        deviations = self._deviations
        whitened = deviations * self.layout.ravel(leaves)
        return self.layout.unravel(deviations * self._power(whitened, -1))

    def of_outputs(self, forward: Forward) -> Array:
        """The variance of each input of the only loss, from a forward pass for each eigenpair."""
        layout, values = self.layout, self.whitened.values
        deviations = self._deviations

        def variances(pair: tuple[Array, Array]) -> tuple[Array, Array]:
            """Those along one eigenvector, under the posterior and under the prior."""
            value, vector = pair
            square = forward.push(layout.unravel(deviations * vector))[0][0] ** 2
            return square / (1 + value), square

        at_once = passes_at_once(forward, layout.size)
        along, under_prior = add_up(variances, (values, self.whitened.vectors), at_once)
        if self._is_dense:
            return along
        return along + jnp.maximum(self._under_prior(forward) - under_prior, 0)

    def _under_prior(self, forward: Forward) -> Array:
        """The variances without any data."""
        layout, bases = self.layout, {}
        shapes = {layout.names[i]: layout.shapes[i] for i in layout.diagonals}
        for block in layout.blocks:
            groups, inputs, outputs = shapes[block.name] = block.source.shape
            bases[block.name] = jnp.ones((groups, inputs)), jnp.ones((groups, outputs))
        variances = {k: jnp.full(shape, 1 / self.priors[k]) for k, shape in shapes.items()}
        bases = jax.tree.map(lambda a: a.astype(layout.dtype), bases)
        return _block_variances(forward, layout, bases, variances)

    def spectra(self) -> Spectra:
        """What the evidence needs of the curvature. It is exact at its `priors`."""
        layout, values = self.layout, self.whitened.values

        def shares(vector: Array) -> Parts:
            return {k: (a**2).sum() for k, a in layout.parts(layout.unravel(vector)).items()}

        found = jax.vmap(shares)(self.whitened.vectors)
        return {name: (values * self.priors[name], a) for name, a in found.items()}


Covariance = BlockCovariance | RankCovariance


def by_element(layout: Layout, numbers: Parts) -> Array:
    """A vector that gives each trained element the number of its layer."""
    leaves = layout.assemble(
        lambda block: jnp.full(block.source.shape, numbers[block.name]),
        lambda i: jnp.full(layout.shapes[i], numbers[layout.names[i]]),
    )
    return layout.ravel(leaves)


def covariance_of(curvature: FittedCurvature, scale: Array, priors: Parts) -> Covariance:
    """The covariance `(scale · curvature + priors)⁻¹`."""
    if isinstance(curvature, Eigenpairs):
        return _whitened(curvature, scale, priors)
    values = {name: scale * a for name, a in curvature.eigenvalues().items()}
    return BlockCovariance(curvature, values, {k: 1 / (a + priors[k]) for k, a in values.items()})


def resolved(curvature: FittedCurvature, scale: Array, priors: Parts, count: Array) -> Array:
    """`scale`, unless the rounding of eigenpairs would decide the variances.

    Then it raises, or gives NaN if it is traced. A truncated matrix errs by the eigenvalues that it
    leaves out anyway, so only a larger rounding counts.

    Args:
        count: the number of observations.
    """
    if not isinstance(curvature, Eigenpairs):
        return scale
    values, eps = curvature.values, float(jnp.finfo(curvature.layout.dtype).eps)
    is_dense = len(values) == curvature.layout.size
    left_out = jnp.where(is_dense | (len(values) >= count), 0, values[-1])
    least = functools.reduce(jnp.minimum, priors.values()) + scale * left_out
    spread, most = scale * values[0] / least, 4 * eps**-1.5 if is_dense else 2 / eps
    if isinstance(spread, jax.core.Tracer):
        return jnp.where(spread > most, jnp.nan, scale)
    if spread > most:
        raise ValueError(
            f"The data of the posterior at {here()} is up to {spread:.0e} times as precise as its "
            f"prior, and {values.dtype} resolves {most:.0e}. Fit it with float64 parameters, under "
            '`jax_enable_x64`, or with a `subset` or method="kfac".'
        )
    return scale


@meshes.compiled
def _whitened(pairs: Eigenpairs, scale: Array, priors: Parts) -> RankCovariance:
    values, every = scale * pairs.values, jnp.stack(list(priors.values()))

    def of_unequal_priors() -> tuple[Array, Array]:
        root = per_group(pairs.vectors, jnp.sqrt(values)) * by_element(pairs.layout, priors) ** -0.5
        _, singular, vectors = jnp.linalg.svd(root, full_matrices=False)
        return singular**2, vectors

    is_common = (every == every[0]).all()
    found = lax.cond(is_common, lambda: (values / every.mean(), pairs.vectors), of_unequal_priors)
    return RankCovariance(Eigenpairs(pairs.layout, pairs.format, *found), priors)


def quadratic_form(curvature: FittedCurvature, leaves: Leaves) -> Array:
    """`vᵀ curvature v`, for the vector of the trained `leaves`."""
    if isinstance(curvature, Eigenpairs):
        along = matmul(curvature.vectors, curvature.layout.ravel(leaves))
        return (curvature.values * along**2).sum()
    rotated = coordinates(curvature.layout, curvature.spectrum().bases, leaves)
    return total((a * rotated[name] ** 2).sum() for name, a in curvature.eigenvalues().items())


def passes_at_once(forward: Forward, more: int) -> int:
    """How many passes to take together, if each holds `more` than its layers' cotangents."""
    each = more + sum(math.prod(use.y.stacked_shape) for use in forward.analysis.match.uses)
    return min(max(_ELEMENTS // max(each, 1), 1), 64)


def _block_variances(forward: Forward, layout: Layout, bases: Bases, variances: Parts) -> Array:
    """`J Σ Jᵀ` for each output, where `Σ` has these `variances` along the blocks' `bases`."""
    squares, shape = Squares(forward, layout, bases, variances), forward.losses[0].inputs[0].shape
    (subaxis,) = forward.analysis.examples.of_loss
    outer, count, stride = (n for n, _ in probes.example_parts(shape, subaxis))

    # One backward pass serves the same output of all examples.
    def variance(output: Array) -> Array:
        one = jax.nn.one_hot(output, outer * stride, dtype=layout.dtype).reshape(outer, 1, stride)
        cotangent = jnp.broadcast_to(one, (outer, count, stride)).reshape(shape)
        return jnp.asarray(sum(squares([(cotangent,)]).values()))

    at_once = passes_at_once(forward, 0) if squares.is_light else 1
    found = map_model(variance, jnp.arange(outer * stride), at_once)
    return found.reshape(outer, stride, count).mT.reshape(shape)
