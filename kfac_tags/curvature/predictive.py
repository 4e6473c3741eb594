"""The variance of a model's outputs under a block-diagonal covariance, without the Jacobian."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import devices, paths
from kfac_tags._base.errors import describe
from kfac_tags.curvature.block_operators import BlockOperator
from kfac_tags.estimation import probes
from kfac_tags.estimation.analysis import analyse
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.squares import Parts, Squares
from kfac_tags.tags.losses import squared_error

_ELEMENTS = 2**22  # of the layers' cotangents, for the outputs that are taken at once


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


@functools.partial(devices.compiled, static=(0,))
def linearised(
    function: Callable[[Any, Any], Array],
    params: Any,
    x: Any,
    basis: BlockOperator,
    covariances: Parts,
) -> Predictive:
    """`function(params, x)`, and `J Σ Jᵀ` for each element, where `Σ` is diagonal in `basis`."""

    def loss(params: Any, x: Any) -> tuple[Array, Array]:
        out = function(params, x)
        if not isinstance(out, Array):
            raise TypeError(
                f"{describe(function)} returns a {type(out).__name__}. Pass a `model(params, x)` "
                "that returns one array."
            )
        return squared_error(out, 0.0).sum(), out

    layout = basis.layout
    options = Options(has_aux=True, frozen=paths.others(layout.trained, params))
    forward = Forward(analyse(loss, params, x, options), params, x)
    squares = Squares(forward, layout, basis.spectrum().bases, covariances)
    mean, (subaxis,) = forward.value_and_grad()[1], forward.analysis.batch_axes.examples.of_loss
    outer, count, stride = (n for n, _ in probes.example_parts(mean.shape, subaxis))

    # One backward pass serves the same output of all examples.
    def variance(output: Array) -> Array:
        one = jax.nn.one_hot(output, outer * stride, dtype=layout.dtype).reshape(outer, 1, stride)
        cotangent = jnp.broadcast_to(one, (outer, count, stride)).reshape(mean.shape)
        return jnp.asarray(sum(squares([(cotangent,)]).values()))

    each = sum(math.prod(use.y.stacked_shape) for use in forward.analysis.match.uses)
    at_once = min(_ELEMENTS // max(each, 1), 64) if squares.is_light else 1
    found = lax.map(
        variance, jnp.arange(outer * stride), batch_size=at_once if at_once > 1 else None
    )
    return Predictive(mean, found.reshape(outer, stride, count).mT.reshape(mean.shape))
