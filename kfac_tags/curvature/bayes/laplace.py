"""The Laplace approximation of a trained model's posterior (MacKay, 1992; Ritter et al., 2018)."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import complex_leaves, paths
from kfac_tags._base.errors import describe
from kfac_tags._base.flags import lenient
from kfac_tags.curvature.bayes.evidence import ModeSearch
from kfac_tags.curvature.bayes.likelihood import Likelihood, linearise
from kfac_tags.curvature.bayes.linearised import BY_BLOCKS
from kfac_tags.curvature.bayes.methods import check_method, most_exact
from kfac_tags.curvature.bayes.posterior import (
    Posterior,
    check_noise,
    check_positive,
)
from kfac_tags.curvature.fitting import within
from kfac_tags.curvature.operators import check_like
from kfac_tags.estimation.analyser import check_likelihood
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes import probes
from kfac_tags.estimation.splitting.streams import Stream
from kfac_tags.tags.families import Sigmoid, Softmax, SquaredError

MOST_EXACT_PASSES = 32
_LIKELIHOODS = {SquaredError.name: "normal", Softmax.name: "softmax", Sigmoid.name: "sigmoid"}


def _class_axes(analysis: Analysis) -> tuple[int, ...] | None:
    axes = {getattr(tag.params["family"], "axes", None) for tag in analysis.tags}
    return axes.pop() if len(axes) == 1 else None


def _likelihood(analysis: Analysis) -> str:
    kinds = {_LIKELIHOODS.get(tag.params["family"].name, "given") for tag in analysis.tags}
    if analysis.program.tags_density:
        raise ValueError(
            f"{describe(analysis.loss)} tags a density and no likelihood of data, so there is no "
            "posterior. Use `kfac(...).sample` for draws under its curvature."
        )
    if "normal" in kinds and len(kinds) > 1:
        raise ValueError(
            f"{describe(analysis.loss)} adds a squared error to another kind of loss, so its "
            "noise is undefined. Use `normal_nll` with a variance in place of `squared_error`."
        )
    return kinds.pop() if len(kinds) == 1 else "given"


@lenient
def laplace(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    prior_precision: Any = 1.0,
    prior_mean: chex.ArrayTree | None = None,
    noise: Any = None,
    subset: paths.Paths | None = None,
    method: str | None = None,
    rank: int | None = None,
    mode: str | None = None,
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Posterior:
    """The posterior around `params`, given the training `batches` and a normal prior.

    With the curvature `G` of the negative log-likelihood of all observations, it is

        p(θ | data) ≈ N(params, (G + prior_precision · I)⁻¹).

    Each loss value is one observation, whether `loss` sums them or takes their mean. Its weight,
    such as `1 / sigma**2` or a count, is kept. Penalties are left out: the prior takes the place of
    weight decay.

    Args:
        loss, params, batches, key, progress, **options: as in `kfac`.
        prior_precision: one number, or a dict with keys of `Posterior.prior_precision`.
        prior_mean: the centre of the prior, shaped like `params`; zero by default. It enters the
            marginal likelihood and `tune`.
        noise: the observations' standard deviation under `squared_error`; 1 by default. An array
            gives each output its own, along the last axes of the squared errors. For a loss
            with several squared errors, a tuple gives each its own, in the order of the code. Each
            term's weights are then scaled to a mean of 1, so its factor in the loss is dropped.
        subset: the paths of the parameters that are uncertain; all by default.
        method: "dense" for the whole Gauss-Newton matrix, "low_rank" for its leading `rank`
            eigenpairs, or "kfac" or "ekfac" for blocks by layer. By default it is the most exact
            that fits the budget in docs/curvature.md, and `Posterior.method` says which.
        mode: of the blocks. By default "exact" if that takes at most 32 backward passes, and
            else "sampled".

    Returns:
        A `Posterior`, which gives samples, predictions and the marginal likelihood.

    References:
        MacKay, A Practical Bayesian Framework for Backpropagation Networks, 1992. Ritter et al., A
        Scalable Laplace Approximation for Neural Networks, 2018.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> posterior = kt.laplace(loss, w, [x], prior_precision=1.0, noise=1.0)
        >>> print(posterior.predict(lambda w, x: x @ w, x).variance.round(3))
        [[0.5]
         [0.8]]
    """
    check_positive(
        "prior_precision", 1 if isinstance(prior_precision, Mapping) else prior_precision
    )
    if prior_mean is not None:
        check_like(prior_mean, params)
    mean, params = params, complex_leaves.split(params)
    options = within(subset, params, options)
    trial = Options.of({"mode": mode or "exact", **options})
    surveyor = Likelihood(loss, trial).analyser()
    stream = Stream("laplace", surveyor, params, batches, progress)
    analysis = surveyor.for_batch(params, stream.first)
    likelihood = _likelihood(analysis)
    check_likelihood(analysis)
    check_method(method, rank, mode, analysis.layout)
    if mode is None and probes.count_passes(analysis, method == "ekfac") > MOST_EXACT_PASSES:
        trial = dataclasses.replace(trial, mode="sampled")
    by_term = isinstance(noise, tuple) and len(noise) == len(analysis.tags) > 1
    source = Likelihood(loss, trial, by_term)
    analyser = source.analyser(method)
    if noise is not None:
        check_noise(noise, likelihood)
    dtype = analysis.layout.dtype
    noises = jnp.asarray(noise, dtype) if np.size(noise) > 1 else None
    model = linearise(analyser, params, stream, source.observed(noises), method, key)
    one = jnp.ones((), dtype)
    count, is_normal = model.count, likelihood == "normal"
    if method is None and stream.is_spent:
        method = "kfac"
    if method is None:
        method, rank, curvature = most_exact(model, analysis, count, is_normal)
    else:
        curvature = model.curvature(method, rank)
    if method in BY_BLOCKS:
        analyser.report_fallbacks(analyser.for_batch(params, stream.first))

    optional: dict[str, Any] = (
        {} if noises is None else {"noises": noises, "log_noises": model.logs}
    )
    optional |= {} if prior_mean is None else {"prior_mean": prior_mean}
    posterior = Posterior(
        mean,
        curvature,
        count,
        model.total,
        dict.fromkeys(analysis.layout.weights, one),
        one if is_normal else one / 2,
        likelihood,
        _class_axes(analysis),
        trial.micro_batch_size,
        method,
        rank,
        source,
        tuple(optional),
        **optional,
    )
    posterior = posterior.with_search(ModeSearch(model, method, rank, is_normal))
    return posterior.replace(
        prior_precision=prior_precision, noise=noise if noises is None else None
    )
