"""A normal posterior over the parameters, and what follows from it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import complex_leaves, meshes
from kfac_tags._base.errors import check_count, check_key, check_number, here
from kfac_tags._base.flags import lenient_methods
from kfac_tags.curvature.bayes import evidence, predictive, terms
from kfac_tags.curvature.bayes.covariances import (
    Covariance,
    FittedCurvature,
    covariance_of,
    quadratic_form,
    resolved,
)
from kfac_tags.curvature.bayes.likelihood import Likelihood
from kfac_tags.curvature.bayes.methods import check_method
from kfac_tags.curvature.bayes.predictive import Centred, Predictive
from kfac_tags.curvature.operators import check_like
from kfac_tags.kernels.products import widened
from kfac_tags.tags.penalties import as_penalty
from kfac_tags.tracer.calls.programs import Programs

_DATA = ("mean", "curvature", "count", "total", "priors", "variance")
_META = ("likelihood", "class_axes", "micro_batch_size", "method", "rank", "source", "optional")
Model = Callable[[Any, Any], Array]  # of the parameters and the inputs


def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a method for a posterior without its loss, which JAX's cache would keep alive."""
    run = meshes.compiled(method)
    return lambda self, *args: run(dataclasses.replace(self, source=None), *args)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class Posterior:
    """A normal distribution over the parameters, around the trained ones. It is a pytree.

    `laplace` makes it. With the Gauss-Newton matrix `G` of all observations, it is

        N(mean, (G + prior_precision · I)⁻¹).

    Attributes:
        mean: the trained parameters.
        method: how its curvature is kept: "dense", "low_rank", "kfac" or "ekfac".
        rank: the number of eigenpairs under "low_rank", and else None.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> model, x = lambda w, x: x @ w, jnp.ones((1, 1))
        >>> posterior = kt.laplace(lambda w, x: (model(w, x) ** 2).sum(), jnp.zeros(1), [x])
        >>> for known in (posterior, posterior.update([x, x])):
        ...     print(known.predict(model, x).variance.round(3))
        [0.5]
        [0.25]
    """

    mean: Any
    curvature: FittedCurvature  # of the mean of the loss values
    count: Array  # the loss values, each of which is one observation
    total: Array  # their sum
    priors: dict[str, Array]
    variance: Array  # of the observations; ½ leaves a loss that is a log-likelihood as it is
    likelihood: str
    class_axes: tuple[int, ...] | None  # of a softmax; None if the losses disagree
    micro_batch_size: int | None  # of the fit
    method: str
    rank: int | None
    source: Likelihood | None
    optional: tuple[str, ...]  # which of the following fields are in use
    # Those of the outputs or the terms at the fit, if they differ. Residuals and curvature are in
    # their units, and `variance` is a common factor of their squares.
    noises: Array | None = None
    log_noises: Array | None = None  # their logarithms, summed over the observations
    prior_mean: Any = None

    def __repr__(self) -> str:
        method = self.method + (f" of rank {self.rank}" if self.rank else "")
        layers = f"{len(self.priors)} layer{'s' * (len(self.priors) > 1)}"
        return f"<Laplace posterior: {method}, {layers}, {self.likelihood} likelihood>"

    @property
    def prior_precision(self) -> dict[str, Array]:
        """The prior precision of each layer, by the path of its weight."""
        return dict(self.priors)

    @property
    def noise(self) -> Array | None:
        """The observations' standard deviation, if the loss is `squared_error`."""
        return jnp.sqrt(self.variance) * self._unit() if self.likelihood == "normal" else None

    def replace(self, *, prior_precision: Any = None, noise: Any = None) -> "Posterior":
        """The posterior under another prior precision (one, or a dict by layer) or noise."""
        dtype, changes = self.variance.dtype, dict[str, Any]()
        if prior_precision is not None:
            by_layer = isinstance(prior_precision, Mapping)
            given = prior_precision if by_layer else dict.fromkeys(self.priors, prior_precision)
            if unknown := set(given) - set(self.priors):
                raise ValueError(
                    f"prior_precision ({here()}) names {unknown.pop()!r}, which is no layer. Use "
                    f"the keys {', '.join(map(repr, self.priors))}."
                )
            for value in given.values():
                check_positive("prior_precision", value)
            changes["priors"] = self.priors | {k: jnp.asarray(v, dtype) for k, v in given.items()}
        if noise is not None:
            check_noise(noise, self.likelihood)
            changes["variance"] = self._multiple(jnp.asarray(noise, dtype)) ** 2
        return self._changed(**changes)

    def _unit(self) -> Array:
        """The noise that the curvature was fitted with."""
        return jnp.ones_like(self.variance) if self.noises is None else self.noises

    def _multiple(self, noise: Array) -> Array:
        """The ratio of `noise` to the noise of the fit, which must be the same for all outputs."""
        unit = self._unit()
        if noise.size == unit.size == 1:
            return noise.reshape(())
        if noise.shape == unit.shape:
            ratios = noise / unit
            is_known = not isinstance(ratios, jax.core.Tracer)
            if is_known and jnp.allclose(ratios, ratios.mean(), 1e-5, 0):
                return ratios.mean()
        raise ValueError(
            f"The noise at {here()} changes the values' weights in the curvature, which needs a "
            "new fit. Pass it to `laplace`. `replace` takes only a multiple of that, outside `jit`."
        )

    @property
    def _real(self) -> Any:
        """`mean`, with the two parts of each complex leaf."""
        return complex_leaves.split(self.mean)

    @_compiled
    def _trained(self) -> Array:
        """The trained leaves as a vector, from the centre of the prior."""
        ravel = self.curvature.layout.ravel
        found = ravel(jax.tree.leaves(self._real))
        if self.prior_mean is not None:
            found -= ravel(jax.tree.leaves(complex_leaves.split_like(self.prior_mean, self._real)))
        return meshes.gathered(found)

    def _fit(self) -> evidence.Fit:
        """What the evidence depends on, if the trained parameters are taken for the mode."""
        numbers = self.count, self.total, self._trained(), self.priors, self.variance
        return evidence.Fit(self.curvature, *numbers)

    def log_marginal_likelihood(self) -> Array:
        """`log p(data | θ) + log p(θ) - ½ log det(precision / 2π)`, at the trained `θ`."""
        return self._log_marginal_likelihood()

    @_compiled
    def _log_marginal_likelihood(self) -> Array:
        fit = self._fit()
        result = -self.total / (2 * self.variance) - evidence.log_determinant(fit) / 2
        if self.likelihood == "normal":
            result -= self.count / 2 * jnp.log(2 * math.pi * self.variance)
        result -= 0 if self.log_noises is None else self.log_noises
        return result - sum(self.priors[name] * a for name, a in fit.norms().items()) / 2

    def tune(
        self,
        *,
        per_layer: bool = False,
        noise: bool = True,
        refit: bool = True,
        batches: Iterable[chex.ArrayTree] | None = None,
    ) -> "Posterior":
        """The posterior whose prior precision and noise maximise the evidence.

        The evidence is that of the linearised model, at its mode under the prior, and the result
        has the curvature there. Its `mean` stays the trained parameters.

        Args:
            per_layer: whether each layer gets a prior precision of its own.
            noise: whether the noise is tuned too. If the terms of the loss have their own, each is,
                which fits the curvature a few more times. Without `refit`, they keep their ratios.
            refit: whether to search for that mode, which reads the batches some hundred times.
                Otherwise it maximises `log_marginal_likelihood`, which is right only for
                parameters that were trained to convergence under the tuned prior.
            batches: the training data, for a posterior that was restored or has passed through
                `jit`, and so no longer has them.

        Raises:
            ValueError: if the search has no batches or others than the fit, or is traced.
        """
        fit, noise = self._fit(), noise and self.likelihood == "normal"
        if not refit:
            fit = evidence.tuned_in_place(fit, per_layer, noise)
            return self._changed(priors=fit.priors, variance=fit.variance)
        search = self.__dict__.get("_search")
        if isinstance(fit.mode, jax.core.Tracer) or (search is None and batches is None):
            raise ValueError(
                f"`tune` ({here()}) reads the training data, which a posterior no longer has once "
                "it is restored, traced or updated. Call `tune(batches=...)` outside `jit`. If the "
                "weights are a mode under the tuned prior, `tune(refit=False)` needs no data."
            )
        search = self._search_on(batches) if batches is not None or search is None else search
        changes: dict[str, Any] = {}
        if noise and self.noises is not None and self.source and self.source.by_term:
            fit, search, noises = terms.tuned(search, fit, self.noises, per_layer)
            changes = {
                "noises": noises,
                "log_noises": search.model.logs,
                "total": search.model.total,
            }
        else:
            fit = search(fit, per_layer, noise)
        changes |= {"curvature": fit.curvature, "priors": fit.priors, "variance": fit.variance}
        return self._changed(**changes).with_search(search)

    def update(self, batches: Iterable[chex.ArrayTree]) -> "Posterior":
        """The posterior that has also seen `batches`, with the same `mean`, prior and noise.

        It is exact under "dense". Under "low_rank" it is as exact as it was, and its rank grows.
        Blocks keep their eigenvectors, and add the new curvature along those, as EK-FAC measures
        it. To `tune` the result, pass all the batches that it has seen.
        """
        assert self.source is not None
        model = self.source.on("update", self._real, batches, self.noises)
        if self.rank is not None:
            check_method(self.method, model.rank, None, model.layout)
        curvature = model.added_to(self.curvature, self.count)
        return dataclasses.replace(
            self,
            curvature=curvature,
            count=self.count + model.count,
            total=self.total + model.total,
            rank=self.rank and len(getattr(curvature, "values", ())),
            log_noises=None if self.log_noises is None else self.log_noises + model.logs,
        )

    def _search_on(self, batches: Any) -> evidence.ModeSearch:
        assert self.source is not None
        model = self.source.on("tune", self._real, batches, self.noises)
        if not jnp.isclose(model.count, self.count, 1e-5):
            raise ValueError(
                f"The batches at {here()} hold {model.count:.0f} observations, and the posterior "
                f"was fitted to {self.count:.0f}. Pass the batches that it has seen."
            )
        return evidence.ModeSearch(model, self.method, self.rank, self.likelihood == "normal")

    def _resolved_scale(self) -> Array:
        return resolved(self.curvature, self.count / (2 * self.variance), self.priors, self.count)

    def _covariance(self) -> Covariance:
        return covariance_of(self.curvature, self._resolved_scale(), self.priors)

    def log_density(self, params: Any) -> Array:
        """`log p(params | data)`, over the leaves in the posterior. It can be differentiated.

        Its negative is the penalty that makes this posterior the prior of the next task.
        """
        check_like(params, self.mean)
        return self._log_density(params)

    @_compiled
    def _log_density(self, params: Any) -> Array:
        layout, fit = self.curvature.layout, self._fit()
        both = complex_leaves.split_like(params, self._real), self._real
        pairs = dict(enumerate(zip(*map(jax.tree.leaves, both))))
        moves = {
            i: jnp.subtract(*(jnp.asarray(a, layout.dtype) for a in pairs[i]))
            for i in layout.trained
        }
        result = evidence.log_determinant(fit) - fit.scale * quadratic_form(self.curvature, moves)
        # The holes of a block have no curvature, and are no parameters.
        counts = layout.parts({i: jnp.ones_like(a) for i, a in moves.items()})
        for name, move in layout.parts(moves).items():
            prior = self.priors[name]
            result += counts[name].sum() * jnp.log(prior / (2 * math.pi)) - prior * (move**2).sum()
        return as_penalty(result / 2)

    def sample(self, key: chex.PRNGKey) -> Any:
        """Parameters drawn from the posterior. Leaves outside it keep their values.

        The others have at least 32 bits, since bfloat16 would round most of a draw away.
        """
        self._resolved_scale()  # once compiled, it could not raise
        (leaves, tree), drawn = jax.tree.flatten(self._real), self._sample(key)
        return complex_leaves.join(
            jax.tree.unflatten(tree, [drawn.get(*pair) for pair in enumerate(leaves)])
        )

    @_compiled
    def _sample(self, key: Array) -> dict[int, Array]:
        leaves, moves = jax.tree.leaves(self._real), meshes.gathered(self._covariance().draw(key))
        return {i: (leaves[i] + a).astype(widened(leaves[i]).dtype) for i, a in moves.items()}

    def _of_outputs(
        self, statistic: Any, model: Model, x: Any, size: int | None, keys: Array | None
    ) -> Any:
        if size is not None:
            check_count("micro_batch_size", size, math.inf)
        splitting = predictive.Splitting(size or self.micro_batch_size, size is not None)
        return self._evaluate(statistic, model, splitting, x, keys)

    def _evaluate(
        self, statistic: Any, model: Model, splitting: Any, x: Any, keys: Array | None = None
    ) -> Any:
        def make() -> Callable[..., Any]:
            return jax.jit(functools.partial(predictive.evaluate, statistic, model, splitting))

        program = self._programs.get((statistic, model, splitting), make, model, (self._real, x))
        return program(self._real, x, self._covariance(), keys)

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs()

    def _changed(self, **changes: Any) -> "Posterior":
        """A posterior with other fields, which keeps the compiled predictions and the batches."""
        changed = dataclasses.replace(self, **changes)
        changed.__dict__.update(_programs=self._programs, _search=self.__dict__.get("_search"))
        return changed

    def with_search(self, search: evidence.ModeSearch) -> "Posterior":
        """The same, with the training data for `tune`. That is no part of the pytree."""
        changed = self._changed()
        changed.__dict__["_search"] = search
        return changed

    def predict(
        self,
        model: Model,
        x: Any,
        *,
        samples: int | None = None,
        key: chex.PRNGKey | None = None,
        micro_batch_size: int | None = None,
    ) -> Predictive:
        """The mean and the variance of each output of `model(params, x)`, linearised.

        For the variance of a new observation, add `noise ** 2`.

        Args:
            samples, key: estimate the variance from so many draws, at a forward pass each. The
                exact one takes a backward pass for each output of an input.
            micro_batch_size: the inputs that are taken at once; by default as in the fit.
        """
        keys = _keys(samples, key)
        statistic = predictive.variances if keys is None else predictive.sampled_variances
        return self._of_outputs(statistic, model, x, micro_batch_size, keys)

    def covariance(self, model: Model, x: Any) -> Array:
        """The covariance of the linearised model's outputs, shaped `model(params, x).shape * 2`."""
        return self._evaluate(predictive.joint_covariance, model, predictive.Splitting(), x)

    def probabilities(
        self,
        model: Model,
        x: Any,
        *,
        samples: int | None = None,
        key: chex.PRNGKey | None = None,
        micro_batch_size: int | None = None,
    ) -> Array:
        """The class probabilities of the linearised logits, averaged over the posterior.

        That is the mean of `samples` draws, or without them the probit approximation. The keywords
        are those of `predict`.
        """
        if self.likelihood != "sigmoid" and (self.likelihood != "softmax" or not self.class_axes):
            raise ValueError(
                f"`probabilities` ({here()}) needs a model that was trained with one kind of "
                "cross-entropy and one class axis. Use `predict`."
            )
        if (keys := _keys(samples, key)) is not None:
            sampled = predictive.SampledProbabilities(self.class_axes)
            return self._of_outputs(sampled, model, x, micro_batch_size, keys)
        if self.likelihood == "sigmoid":
            mean, variance = self.predict(model, x, micro_batch_size=micro_batch_size)
            return jax.nn.sigmoid(mean / jnp.sqrt(1 + math.pi / 8 * variance))
        assert self.class_axes is not None
        centred = Centred(model, self.class_axes)
        mean, variance = self.predict(centred, x, micro_batch_size=micro_batch_size)
        # Centring takes one part in `classes` from the variance of independent logits.
        classes = jnp.isfinite(mean).sum(self.class_axes, keepdims=True)
        variance *= classes / jnp.maximum(classes - 1, 1)
        return jax.nn.softmax(mean / jnp.sqrt(1 + math.pi / 8 * variance), self.class_axes)


def _flatten(posterior: Posterior) -> tuple[list[Any], Any]:
    """Only the optional fields that are in use have keys, so others do not change a stored tree."""
    names = (*_DATA, *posterior.optional)
    children = [(jax.tree_util.GetAttrKey(name), getattr(posterior, name)) for name in names]
    return children, (names, tuple(getattr(posterior, name) for name in _META))


jax.tree_util.register_pytree_with_keys(
    Posterior,
    _flatten,
    lambda fixed, children: Posterior(**dict(zip((*fixed[0], *_META), (*children, *fixed[1])))),
)


def _keys(samples: int | None, key: Any) -> Array | None:
    """A key for each draw, or None if no draws are asked for."""
    if samples is None and key is None:
        return None
    check_count("samples", samples)
    check_key(key)
    return jax.random.split(key, int(samples or 0))


def check_positive(name: str, value: Any) -> None:
    check_number(name, value, lambda x: 0 < x < math.inf, "a positive number")


def check_noise(noise: Any, likelihood: str) -> None:
    """Raises unless `noise` is a standard deviation, or an array of them, that `likelihood` has."""
    for value in [noise] if isinstance(noise, jax.core.Tracer | str) else np.ravel(noise).tolist():
        check_positive("noise", value)
    if likelihood != "normal":
        raise ValueError(
            f"noise={noise!r} ({here()}) has no meaning for this loss. Leave it out, or train "
            "with `squared_error`."
        )
