"""Chooses the prior and the noise that maximise the evidence.

Laplace's formula for the evidence holds at a mode of the posterior, and weights that were trained
without the prior, or stopped early, are none. So this takes the mode of the linearised model, which
the predictions use too (Antorán et al., Adapting the Linearised Laplace Model Evidence for Modern
Deep Learning, 2022). It alternates Newton steps towards that mode with MacKay's updates.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import meshes
from kfac_tags._base.errors import ConvergenceWarning, warn
from kfac_tags.blocks.layout import Layout
from kfac_tags.curvature import krylov
from kfac_tags.curvature.bayes.covariances import (
    Covariance,
    FittedCurvature,
    Spectra,
    by_element,
    covariance_of,
)
from kfac_tags.curvature.bayes.linearised import Linearised
from kfac_tags.estimation.per_example.squares import Parts
from kfac_tags.kernels.products import matmul

_PRIOR_RANGE = (1e-8, 1e12)
_MOST_ROUNDS, _MOST_HALVINGS = 200, 12
_NEWTON_TOLERANCE, _MOST_PRODUCTS = 0.1, 30  # of each Newton step's conjugate gradients
_SETTLED = 1e-3  # a round that gains fewer nats for each hundred determined parameters is the last
_STALE = 0.03  # the relative change of the loss after which the curvature is fitted again


class Fit(NamedTuple):
    """What the evidence depends on, at the parameters that are taken for the mode."""

    curvature: FittedCurvature  # of the mean of the loss values
    observations: Array  # the number of loss values
    total: Array  # their sum
    mode: Array  # the trained leaves as a vector, from the centre of the prior
    priors: Parts
    variance: Array

    @property
    def scale(self) -> Array:
        """What turns the mean of the loss values into the negative log-likelihood."""
        return self.observations / (2 * self.variance)

    def covariance(self) -> Covariance:
        """The posterior's covariance."""
        return covariance_of(self.curvature, self.scale, self.priors)

    def spectra(self) -> Spectra:
        """The curvature's eigenvalues by layer, with the evidence's true first derivatives."""
        scale, priors = lax.stop_gradient((self.scale, self.priors))
        found = covariance_of(self.curvature, scale, priors).spectra()
        return {name: (self.scale / scale * a, shares) for name, (a, shares) in found.items()}

    def norms(self) -> Parts:
        """The squared length of each layer's parameters."""
        layout = self.curvature.layout
        return {name: (a**2).sum() for name, a in layout.parts(layout.unravel(self.mode)).items()}


def log_determinant(fit: Fit) -> Array:
    """The log-determinant of the posterior's precision, less that of the prior's."""
    terms = (
        (shares * jnp.log1p(a / fit.priors[k])).sum() for k, (a, shares) in fit.spectra().items()
    )
    return jnp.asarray(sum(terms))


def count_determined(spectra: Spectra, ridges: Parts) -> Array:
    """How many parameters of each layer the data determines, in the order of `ridges`."""
    pairs = ((*spectra[name], ridge) for name, ridge in ridges.items())
    return jnp.stack([(shares * a / (a + ridge)).sum() for a, shares, ridge in pairs])


@functools.partial(meshes.compiled, static=(1, 2))
def _best_settings(fit: Fit, per_layer: bool, noise: bool) -> tuple[Parts, Array, Array]:
    """MacKay's fixed point for the priors and the variance, with the mode held where it is.

    The third result is about what the change gains, in the units of `_SETTLED`.
    """
    names, spectra, lengths = list(fit.priors), fit.spectra(), fit.norms()
    norms = jnp.stack([lengths[name] for name in names])

    def determined(priors: Array, variance: Array) -> Array:
        return count_determined(spectra, dict(zip(names, priors * variance / fit.variance)))

    def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, _, priors, variance = state
        known = determined(priors, variance)
        best = known / norms if per_layer else known.sum() / norms.sum()
        # Half a step, since a whole one may swing back and forth.
        new = jnp.clip(jnp.sqrt(priors * jnp.where(jnp.isnan(best), priors, best)), *_PRIOR_RANGE)
        misfit = (fit.total + known.sum() * variance) / fit.observations if noise else variance
        misfit = jnp.maximum(misfit, jnp.finfo(misfit.dtype).tiny ** 0.5)
        change = jnp.abs(jnp.log(jnp.append(new / priors, misfit / variance))).max()
        return steps + 1, change, new, misfit

    given = jnp.stack([fit.priors[name] for name in names])
    first = given if per_layer else jnp.full_like(given, given.mean())
    settled = 100 * jnp.finfo(given.dtype).eps
    start = (0, jnp.ones_like(fit.variance), first, fit.variance)
    *_, priors, variance = lax.while_loop(
        lambda s: (s[0] < 2000) & (s[1] > settled), improve, start
    )

    known = determined(priors, variance)
    of_priors = (known * jnp.log(priors / given) ** 2).sum() / jnp.maximum(known.sum() / 100, 1)
    of_noise = jnp.minimum(fit.observations, 100) * jnp.log(variance / fit.variance) ** 2
    return dict(zip(names, priors)), variance, (of_priors + of_noise) / 4


def tuned_in_place(fit: Fit, per_layer: bool, noise: bool) -> Fit:
    """`fit` with the priors and the variance that maximise the evidence at its own `mode`."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        rounds, priors, variance, _ = state
        now = fit._replace(priors=priors, variance=variance)
        return rounds + 1, *_best_settings(now, per_layer, noise)

    start: tuple[Any, ...] = (0, fit.priors, fit.variance, None)
    # The eigenvectors of coupled layers turn as their priors move apart, so this takes rounds.
    _, priors, variance, _ = krylov.repeat(
        advance,
        lambda state: (state[3] > _SETTLED**2) & (state[0] < _MOST_ROUNDS),
        start,
    )
    return fit._replace(priors=priors, variance=variance)


@meshes.compiled
def _preconditioned(covariance: Covariance, vector: Array) -> Array:
    layout: Layout = covariance.layout
    return layout.ravel(meshes.gathered(covariance.times(layout.unravel(vector))))


@meshes.compiled
def _precisions(fit: Fit) -> Array:
    return by_element(fit.curvature.layout, fit.priors)


@dataclasses.dataclass(frozen=True)
class ModeSearch:
    """Tunes a posterior whose training data is at hand.

    Attributes:
        method, rank: how the curvature is fitted.
        is_quadratic: whether the curvature is the same for all outputs of the model.
    """

    model: Linearised
    method: str
    rank: int | None
    is_quadratic: bool

    def __call__(self, fit: Fit, per_layer: bool, noise: bool) -> Fit:
        """The fit at the linearised model's mode, from `fit` at the trained parameters."""
        trained, fitted_at = fit.mode, fit.total
        gradient = self.model.value_and_gradient(jnp.zeros_like(trained))[1]
        priors, variance, _ = _best_settings(fit, per_layer, noise)
        # Weights at the prior's centre say nothing of its width, and would be held there.
        priors = {k: jnp.where(a < _PRIOR_RANGE[1], a, fit.priors[k]) for k, a in priors.items()}
        for _ in range(_MOST_ROUNDS):
            fit = fit._replace(priors=priors, variance=variance)
            fit, gradient, fall = self._newton_step(fit, gradient, trained)
            if not self.is_quadratic and abs(fit.total - fitted_at) > _STALE * abs(fitted_at):
                curvature = self.model.curvature(self.method, self.rank, fit.mode - trained)
                fit, fitted_at = fit._replace(curvature=curvature), fit.total
            priors, variance, gain = _best_settings(fit, per_layer, noise)
            if gain + fall < _SETTLED:
                break
        else:
            warn(
                ConvergenceWarning(
                    f"`tune` did not settle in {_MOST_ROUNDS} rounds. Call it again on its result, "
                    "or choose the prior on validation data with `replace`."
                )
            )
        return fit._replace(priors=priors, variance=variance)

    def _newton_step(self, fit: Fit, gradient: Array, trained: Array) -> tuple[Fit, Array, Array]:
        """The fit nearer to the mode, its loss's gradient, and the nats that the step gained.

        The nats count for each hundred units of the prior's squared norm, as in `_SETTLED`.
        """
        precisions, products = _precisions(fit), self.model.products(fit.mode - trained)
        slopes = fit.scale * gradient + precisions * fit.mode
        step, _ = krylov.approximate_solution(
            lambda vector: fit.scale * products(vector[None])[0] + precisions * vector,
            -slopes,
            functools.partial(_preconditioned, fit.covariance()),
            _NEWTON_TOLERANCE,
            _MOST_PRODUCTS,
        )
        unit = jnp.maximum(matmul(precisions, fit.mode**2) / 100, 1)
        for _ in range(_MOST_HALVINGS):
            value, new_gradient = self.model.value_and_gradient(fit.mode + step - trained)
            of_prior = matmul(precisions, step * (fit.mode + step / 2))
            fall = (fit.total - fit.observations * value) / (2 * fit.variance) - of_prior
            if fall > 0:
                moved = fit._replace(total=fit.observations * value, mode=fit.mode + step)
                return moved, new_gradient, fall / unit
            step /= 2
        return fit, gradient, jnp.zeros_like(unit)
