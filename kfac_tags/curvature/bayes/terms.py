"""Gives each squared error of a loss the noise that maximises the evidence.

That is MacKay's update, term by term. With a term's `n` observations, their sum of squares `s` at
the mode, and the number `γ` of parameters that they determine,

    noise² = s / (n - γ).

A term's share in all `γ` is its share in the variance of the outputs, which draws estimate.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import ConvergenceWarning, warn
from kfac_tags._base.numerics import ratio
from kfac_tags.curvature.bayes.evidence import Fit, ModeSearch, count_determined
from kfac_tags.curvature.bayes.linearised import Linearised

_MOST_ROUNDS, _DRAWS = 12, 8
_SETTLED = 0.03  # the change of the noises' ratios at which the curvature is not fitted again


def tuned(
    search: ModeSearch, fit: Fit, noises: Array, per_layer: bool
) -> tuple[Fit, ModeSearch, Array]:
    """The tuned fit, and the search and the `noises` in whose units its curvature is.

    Args:
        fit: at the trained parameters.
    """
    for _ in range(_MOST_ROUNDS):
        found = search(fit, per_layer, True)
        factors = _best_factors(search.model, found, found.mode - fit.mode)
        if jnp.ptp(jnp.log(factors)) < _SETTLED:
            return found, search, noises
        noises *= factors
        model = search.model.with_noises(noises, search.method)
        search = dataclasses.replace(search, model=model)
        fit = fit._replace(
            curvature=model.curvature(search.method, search.rank),
            total=model.total,
            priors=found.priors,
            variance=jnp.ones_like(found.variance),
        )
    warn(ConvergenceWarning("`tune` did not settle on the noises. Call it again on its result."))
    return fit, search, noises


def _best_factors(model: Linearised, fit: Fit, shift: Array) -> Array:
    """What to multiply each term's noise by. The mode lies at `shift`."""
    covariance, squares, layout = fit.covariance(), model.totals(shift), model.layout
    spreads = jnp.zeros_like(squares)
    for key in jax.random.split(jax.random.key(0), _DRAWS):
        draw = layout.ravel(covariance.draw(key))
        spreads += (model.totals(shift + draw) + model.totals(shift - draw)) / 2 - squares
    spreads = jnp.maximum(spreads, 0)
    known = count_determined(fit.spectra(), fit.priors).sum()
    free = jnp.maximum(model.counts - known * ratio(spreads, spreads.sum()), 1)
    return jnp.sqrt(jnp.where(squares > 0, squares / free, fit.variance))
