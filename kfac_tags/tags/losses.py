"""Losses that tag themselves, and explicit loss tags."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kfac_tags._base.errors import check_number, here
from kfac_tags.tags import families
from kfac_tags.tags.primitives import loss_tag


def _prediction(a: ArrayLike) -> Array:
    a = jnp.asarray(a)
    if jnp.iscomplexobj(a):
        raise TypeError(
            f"The loss at {here()} got complex values, whose curvature is not supported. "
            "Tag the real and the imaginary part as two losses."
        )
    return a if jnp.issubdtype(a.dtype, jnp.floating) else a.astype(float)


def _same_shape(prediction: Array, targets: ArrayLike) -> Array:
    targets = jnp.asarray(targets)
    if targets.ndim and targets.shape != prediction.shape:
        raise ValueError(
            f"The loss at {here()} got targets of shape {targets.shape} for predictions of shape "
            f"{prediction.shape}. They are not broadcast, since that is usually an accident. "
            "Reshape one of them, or call `jnp.broadcast_to` if you mean it."
        )
    return jnp.broadcast_to(targets, prediction.shape)


def _spread(name: str, a: ArrayLike, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(a, shape)
    except ValueError:
        raise ValueError(
            f"The loss at {here()} got a {name} of shape {jnp.shape(a)}, which does not "
            f"broadcast to {shape}. Reshape it."
        ) from None


def _labels(logits: Array, labels: ArrayLike, axis: int = -1) -> Array:
    """Class numbers [*rows] or probabilities [*rows, class], for logits with a class `axis`."""
    labels = jnp.asarray(labels)
    if not -logits.ndim <= axis < logits.ndim:
        raise ValueError(
            f"The loss at {here()} got logits of shape {logits.shape}, which have no axis {axis}. "
            "Pass the axis of the classes."
        )
    rows = tuple(int(n) for n in np.delete(logits.shape, axis))
    if labels.shape == logits.shape:
        return jnp.moveaxis(labels, axis, -1).astype(logits.dtype)
    if labels.shape == rows and families.is_integer(labels):
        return labels
    raise ValueError(
        f"The loss at {here()} got {labels.dtype} labels of shape {labels.shape} for logits of "
        f"shape {logits.shape}. Pass integer labels of shape {rows} or probabilities of shape "
        f"{logits.shape}."
    )


def _check_variance(variance: Any) -> None:
    check_number("variance", variance, lambda v: 0 < v < math.inf, "a positive number")


def _tagged_values(family: families.Family, inputs: families.Inputs, targets: Array) -> Array:
    roles = ("values", *["input"] * len(inputs), "targets")
    values = family.values(inputs, targets)
    return loss_tag.mark(values, *inputs, targets, family=family, roles=roles, weight=1.0)


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: int = -1, where: ArrayLike | None = None
) -> Array:
    """Cross-entropy of each row, against integer labels or probabilities.

    Logits may be `-inf`. Classes where `where` is false are left out, and a row whose label is
    left out has no loss.
    """
    logits = _prediction(logits)
    labels = _labels(logits, labels, axis)
    if where is not None:
        where = jnp.moveaxis(_spread("mask", where, logits.shape), axis, -1)
    logits = jnp.moveaxis(logits, axis, -1)
    if where is not None:
        if labels.ndim < logits.ndim:
            labels = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
        logits, labels = jnp.where(where, logits, -jnp.inf), jnp.where(where, labels, 0)
    return _tagged_values(families.Softmax(), (logits,), labels)


def sigmoid_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Array:
    """Binary cross-entropy of each element, against targets between 0 and 1."""
    logits = _prediction(logits)
    return _tagged_values(families.Sigmoid(), (logits,), _same_shape(logits, targets))


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`(predictions - targets) ** 2` for each element."""
    predictions = _prediction(predictions)
    return _tagged_values(
        families.SquaredError(), (predictions,), _same_shape(predictions, targets)
    )


def normal_nll(mean: ArrayLike, targets: ArrayLike, variance: ArrayLike) -> Array:
    """The negative log-likelihood of each element under a normal distribution.

    `variance` may depend on the parameters; the curvature is then the Fisher matrix.
    """
    mean = _prediction(mean)
    targets = _same_shape(mean, targets)
    if isinstance(variance, numbers.Real):
        _check_variance(variance)
        return _tagged_values(families.Normal(float(variance)), (mean,), targets)
    variance = _spread("variance", _prediction(variance), mean.shape)
    return _tagged_values(families.Normal(), (mean, variance), targets)


def convex_loss(
    function: Callable[[Array, Array], Array], *, vector: bool = False
) -> Callable[[ArrayLike, ArrayLike], Array]:
    """Makes a loss that tags itself out of `function(prediction, target) -> scalar`.

    `function` sees one element, or with `vector=True` the last axis of the predictions. It must
    be convex in the prediction: its curvature is its Hessian, less any negative part.

    >>> poisson = convex_loss(lambda log_rate, count: jnp.exp(log_rate) - count * log_rate)
    >>> poisson(jnp.zeros(2), jnp.ones(2))
    Array([1., 1.], dtype=float32)
    """
    family = families.ConvexOfVector(function) if vector else families.Convex(function)

    def loss(predictions: ArrayLike, targets: ArrayLike) -> Array:
        predictions = _prediction(predictions)
        targets = jnp.asarray(targets) if vector else _same_shape(predictions, targets)
        rows = predictions.shape[: predictions.ndim - family.event_ndim]
        if targets.shape[: len(rows)] != rows:
            raise ValueError(
                f"The loss at {here()} got targets of shape {targets.shape} for predictions of "
                f"shape {predictions.shape}. Pass targets whose shape starts with {rows}."
            )
        values = _tagged_values(family, (predictions,), targets)
        if values.shape != rows:
            raise ValueError(
                f"The function of the convex loss at {here()} returns shape "
                f"{values.shape[len(rows) :]}. Make it return a scalar."
            )
        return values

    return loss


def _register(
    family: families.Family, prediction: ArrayLike, targets: Any, weight: Any, variance: Any = None
) -> tuple[Array, Any]:
    prediction = _prediction(prediction)
    operands = {"input": prediction}
    if targets is not None:
        check = _labels if family.event_ndim else _same_shape
        operands["targets"] = check(prediction, targets)
    if variance is not None:
        operands["variance"] = _spread("variance", variance, prediction.shape)
    if isinstance(weight, numbers.Real):
        check_number("weight", weight, lambda w: 0 <= w < math.inf, "a number of at least 0")
    else:
        rows = prediction.shape[: prediction.ndim - family.event_ndim]
        operands["weight"], weight = _spread("weight", weight, rows), 1.0
    params = {"family": family, "roles": tuple(operands), "weight": float(weight)}
    return loss_tag.mark(*operands.values(), **params), targets


def log_density(log_p: ArrayLike, *, centre: bool = False) -> Array:
    """Marks `log_p`, the log-density of samples drawn from the model, and returns it.

    The curvature is the mean of `∇log_p ∇log_pᵀ`, whatever is done with the result. If the density
    is not normalised, as |ψ|² is not, its Fisher matrix is the covariance of those scores;
    `centre=True` takes each batch's mean out.
    """
    if jnp.iscomplexobj(log_p):
        raise TypeError(
            f"`log_density` ({here()}) got complex values. For a complex wavefunction, call it on "
            "`2 * log_psi.real` and on `2 * log_psi.imag`; the curvatures add up."
        )
    return _register(families.Score(bool(centre)), log_p, None, 1.0)[0]


def register_normal_predictive_distribution(
    mean: ArrayLike, targets: Any = None, variance: ArrayLike = 0.5, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks `mean` as that of a normal distribution, and returns `(mean, targets)`.

    Like every `register_*` loss, it stands for `weight` times the sum of its values, divided by
    the length of the leading axis. `variance` adds no curvature of its own; see `normal_nll`.
    """
    if isinstance(variance, numbers.Real):
        _check_variance(variance)
        return _register(families.Normal(float(variance)), mean, targets, weight)
    return _register(families.Normal(), mean, targets, weight, variance)


def register_squared_error_loss(
    prediction: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks the loss `(prediction - targets) ** 2`, and returns `(prediction, targets)`."""
    return _register(families.SquaredError(), prediction, targets, weight)


def register_softmax_cross_entropy_loss(
    logits: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks a cross-entropy over the last axis, and returns `(logits, targets)`."""
    return _register(families.Softmax(), logits, targets, weight)


def register_sigmoid_cross_entropy_loss(
    logits: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks a binary cross-entropy of each element, and returns `(logits, targets)`."""
    return _register(families.Sigmoid(), logits, targets, weight)
