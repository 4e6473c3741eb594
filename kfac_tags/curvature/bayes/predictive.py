"""A model's linearised outputs under a posterior's covariance, without the Jacobian."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import manual_axes, meshes, paths
from kfac_tags._base.errors import describe, here
from kfac_tags.curvature.bayes.covariances import Covariance, passes_at_once
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting.splitter import Split
from kfac_tags.kernels.mapping import add_up, map_model
from kfac_tags.tags.losses import squared_error

MAX_COVARIANCE_BYTES = 2**31


class Predictive(NamedTuple):
    mean: Array
    variance: Array


@dataclasses.dataclass(frozen=True)
class Centred:
    """A classifier whose logits have lost their mean, which a softmax does not see."""

    model: Callable[[Any, Any], Array]
    axes: tuple[int, ...]

    def __call__(self, params: Any, x: Any) -> Array:
        logits = self.model(params, x)
        if not isinstance(logits, Array):
            return logits
        allowed = logits > jnp.finfo(logits.dtype).min / 2
        return logits - jnp.mean(logits, self.axes, keepdims=True, where=allowed)


def _outputs(forward: Forward) -> Array:
    return forward.value_and_grad()[1]


def variances(forward: Forward, covariance: Covariance, _: None) -> Predictive:
    """The outputs, and `J Σ Jᵀ` for each."""
    return Predictive(_outputs(forward), covariance.of_outputs(forward))


def joint_covariance(forward: Forward, covariance: Covariance, _: None) -> Array:
    """`J Σ Jᵀ`, by a backward and a forward pass for each output."""
    mean, layout = _outputs(forward), covariance.layout
    if (needed := mean.size**2 * layout.dtype.itemsize) > MAX_COVARIANCE_BYTES:
        raise ValueError(
            f"The covariance ({here()}) of {mean.size:,} outputs needs {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_COVARIANCE_BYTES / 2**30:.0f} GiB. Pass fewer inputs, or a "
            "model that returns only the outputs that you need."
        )

    def column(output: Array) -> Array:
        one = jax.nn.one_hot(output, mean.size, dtype=layout.dtype).reshape(mean.shape)
        direction = covariance.times(forward.pull([(one,)])[0])
        return forward.push(direction)[0][0].ravel()

    found = map_model(column, jnp.arange(mean.size), passes_at_once(forward, layout.size))
    return ((found + found.T) / 2).reshape(mean.shape * 2)


def _over_draws(
    forward: Forward, covariance: Covariance, keys: Array, of: Callable[[Array], Array]
) -> Array:
    """The mean `of` the change in the outputs, by a forward pass for each of `keys`."""
    return add_up(lambda key: of(forward.push(covariance.draw(key))[0][0]), keys) / len(keys)


def sampled_variances(forward: Forward, covariance: Covariance, keys: Array) -> Predictive:
    """The outputs, and an unbiased estimate of their variances."""
    return Predictive(_outputs(forward), _over_draws(forward, covariance, keys, jnp.square))


@dataclasses.dataclass(frozen=True)
class SampledProbabilities:
    """The mean of the softmax along `axes`, or without them of the sigmoid."""

    axes: tuple[int, ...] | None

    def __call__(self, forward: Forward, covariance: Covariance, keys: Array) -> Array:
        link = functools.partial(jax.nn.softmax, axis=self.axes) if self.axes else jax.nn.sigmoid
        logits = _outputs(forward)
        return _over_draws(forward, covariance, keys, lambda change: link(logits + change))


class Splitting(NamedTuple):
    """The micro-batches of a prediction."""

    size: int | None = None
    is_required: bool = False  # if not, a model that cannot be shown to split gets all at once


def evaluate(
    statistic: Callable[[Forward, Covariance, Any], Any],
    function: Callable[[Any, Any], Array],
    splitting: Splitting,
    params: Any,
    x: Any,
    covariance: Covariance,
    keys: Array | None = None,
) -> Any:
    """A `statistic` of `function(params, x)`. With micro-batches, it is shaped like that."""

    @functools.wraps(function)
    def loss(params: Any, x: Any) -> tuple[Array, Array]:
        out = function(params, x)
        if not isinstance(out, Array):
            raise TypeError(
                f"{describe(function)} returns a {type(out).__name__}. Pass a `model(params, x)` "
                "that returns one array."
            )
        return squared_error(out, 0.0).sum(), out

    frozen = paths.others(covariance.layout.trained, params)
    options = Options(has_aux=True, frozen=frozen, micro_batch_size=splitting.size)
    analyser = Analyser(loss, options, needs_blocks=False)

    def run(params: Any, x: Any, covariance: Covariance, keys: Array | None) -> tuple[Any]:
        # Inside `shard_map`, each device's outputs have gradients of their own.
        axes = {axis for a in jax.tree.leaves(x) for axis in manual_axes.varying(jax.typeof(a))}
        params = jax.tree.map(lambda a: manual_axes.vary(a, axes), params)

        def of(part: Any) -> Any:
            return statistic(Forward(analyser(params, part), params, part), covariance, keys)

        axis = _axis_to_join(analyser, params, x, splitting)
        return (
            of(x) if axis is None else _in_parts(of, analyser.micro_batches(params, x), x, axis),
        )

    packed = analyser.loss.pack_batch(params, x)
    return meshes.automatic(run, 0)(params, packed, covariance, keys)[0]


def _axis_to_join(analyser: Analyser, params: Any, x: Any, splitting: Splitting) -> int | None:
    """The axis of the outputs along which micro-batches follow each other, if there are any."""
    if splitting.size is None:
        return None
    splitter = analyser.splitter(params, x)
    if splitter.examples.size <= splitting.size:
        return None
    analysis = analyser(params, x)
    (at,), shape = analysis.examples.of_loss, analysis.program.result[1].shape
    if (
        splitter.is_separable
        and at
        and splitter.examples.size * at.stride == at.size * at.stride == shape[at.axis]
    ):
        return at.axis
    if splitting.is_required:
        raise ValueError(
            f"The outputs of {describe(analyser.loss)} cannot be shown to belong each to one "
            "input, so micro-batches might change them. Leave out `micro_batch_size`."
        )
    return None


def _in_parts(of: Callable[[Any], Any], plan: Split, x: Any, axis: int) -> Any:
    stacks = lax.map(lambda i: of(plan.part(x, i, plan.size)), jnp.arange(plan.whole))
    whole = jax.tree.map(lambda a: lax.collapse(jnp.moveaxis(a, 0, axis), axis, axis + 2), stacks)
    if not plan.rest:
        return whole
    rest = of(plan.part(x, plan.whole, plan.rest))
    return jax.tree.map(lambda *both: jnp.concatenate(both, axis), whole, rest)
