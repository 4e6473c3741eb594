"""Losses that tag themselves, and explicit loss tags."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from kfac_tags._base.errors import check_number, here
from kfac_tags._base.flags import lenient
from kfac_tags.tags import families
from kfac_tags.tags.primitives import loss_tag

_PARTS = (jnp.real, jnp.imag)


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


def _labels(logits: Array, labels: ArrayLike, axes: tuple[int, ...] = (-1,)) -> Array:
    """Class numbers [*rows] or probabilities [*rows, class], for logits with class `axes`."""
    labels, rows = jnp.asarray(labels), _rows(logits, axes)
    if labels.shape == logits.shape:
        return families.classes_last(labels, axes).astype(jnp.result_type(logits, labels))
    if labels.shape == rows and families.is_integer(labels):
        return (
            labels.astype(jnp.promote_types(labels.dtype, jnp.int32))
            if labels.itemsize < 4
            else labels
        )
    raise ValueError(
        f"The loss at {here()} got {labels.dtype} labels of shape {labels.shape} for logits of "
        f"shape {logits.shape}. Pass integer labels of shape {rows} or probabilities of shape "
        f"{logits.shape}."
    )


def _rows(logits: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `logits` without the class `axes`."""
    for axis in axes:
        if not -logits.ndim <= axis < logits.ndim:
            raise ValueError(
                f"The loss at {here()} got logits of shape {logits.shape}, which have no axis "
                f"{axis}. Pass the axis of the classes."
            )
    return tuple(int(n) for n in np.delete(logits.shape, axes))


def _check_variance(variance: Any) -> None:
    check_number("variance", variance, lambda v: 0 < v < math.inf, "a positive number")


@lenient
def _tagged_values(family: families.Family, inputs: families.Inputs, targets: Array) -> Array:
    roles = ("values", *["input"] * len(inputs), "targets")
    values = family.values(inputs, targets)
    return loss_tag.mark(values, *inputs, targets, family=family, roles=roles, weight=1.0)


@lenient
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> Array:
    """The cross-entropy `-Σ labels · log softmax(logits)` of each row, as a tagged loss.

    Its curvature is `diag(p) - p pᵀ`, where `p = softmax(logits)`.

    Args:
        logits: unnormalised log-probabilities, which may be `-inf`.
        labels: class numbers, or probabilities shaped like `logits`.
        axis: that of the classes, or several. A class number then counts through all of them.
        where: a mask of the rows, or one that broadcasts to `logits` and leaves out classes. A row
            that is left out, or whose label is, has no loss.

    Returns:
        One value for each row: the shape of `logits` without `axis`.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> print(kt.softmax_cross_entropy(jnp.zeros((2, 4)), jnp.array([0, 3])).round(3))
        [1.386 1.386]
    """
    logits = _prediction(logits)
    axes = tuple(range(logits.ndim) if axis is None else np.atleast_1d(axis).tolist())
    labels, rows = _labels(logits, labels, axes), _rows(logits, axes)
    family = families.Softmax(tuple(a % logits.ndim - logits.ndim for a in axes))
    shape, logits = logits.shape, families.classes_last(logits, axes)
    if where is None:
        return _tagged_values(family, (logits,), labels)

    if jnp.ndim(where) == len(rows) and all(n in (1, m) for n, m in zip(jnp.shape(where), rows)):
        # What is left out may hold anything, such as a label of -100.
        kept = jnp.broadcast_to(where, rows).astype(bool)
        labels = jnp.where(kept if labels.shape == rows else kept[..., None], labels, 0)
        values = _tagged_values(family, (jnp.where(kept[..., None], logits, 0),), labels)
        return jnp.where(kept, values, 0)

    allowed = families.classes_last(_spread("mask", where, shape), axes).astype(bool)
    logits = jnp.where(allowed, logits, -jnp.inf)
    if labels.shape != rows:
        return _tagged_values(family, (logits,), jnp.where(allowed, labels, 0))
    # A label that names no class counts, and so gives NaN.
    kept = jnp.take_along_axis(allowed, labels[..., None], -1, mode="fill", fill_value=True)
    kept &= allowed.any(-1, keepdims=True)
    values = _tagged_values(
        family, (jnp.where(kept, logits, 0),), jnp.where(kept[..., 0], labels, 0)
    )
    return jnp.where(kept[..., 0], values, 0)


def sigmoid_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Array:
    """The binary cross-entropy `softplus(logits) - targets · logits`, as a tagged loss.

    Its curvature is `p (1 - p)`, where `p = sigmoid(logits)`.

    Args:
        logits: log-odds.
        targets: probabilities shaped like `logits`, or one number.

    Returns:
        One value for each element of `logits`.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> print(kt.sigmoid_cross_entropy(jnp.zeros(2), jnp.ones(2)).round(3))
        [0.693 0.693]
    """
    logits = _prediction(logits)
    return _tagged_values(families.Sigmoid(), (logits,), _same_shape(logits, targets))


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """The squared error `(predictions - targets)²`, as a tagged loss. Its curvature is 2.

    Args:
        predictions: an array of any shape.
        targets: an array of that shape, or one number.

    Returns:
        One value for each element of `predictions`.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> print(kt.squared_error(jnp.array([1.0, 4.0]), 2.0))
        [1. 4.]
    """
    predictions = _prediction(predictions)
    return _tagged_values(
        families.SquaredError(), (predictions,), _same_shape(predictions, targets)
    )


def normal_nll(mean: ArrayLike, targets: ArrayLike, variance: ArrayLike) -> Array:
    """The negative log-likelihood of a normal distribution, as a tagged loss.

    It is `((mean - targets)² / variance + log(2π variance)) / 2`. Its curvature is the Fisher
    matrix: `1 / variance` for the mean, and `1 / (2 variance²)` for the variance.

    Args:
        mean: an array of any shape.
        targets: an array of that shape, or one number.
        variance: broadcasts to that shape, and may depend on the parameters.

    Returns:
        One value for each element of `mean`.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> print(kt.normal_nll(jnp.array([0.0, 1.0]), 0.0, 1.0).round(3))
        [0.919 1.419]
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
    """Makes a tagged loss out of a convex function.

    Its curvature is the function's Hessian in the prediction, less any negative part.

    Args:
        function: maps one prediction and its target to a scalar.
        vector: whether one prediction is the last axis of the predictions, and not one element.

    Returns:
        `loss(predictions, targets)`, which gives one value for each prediction.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> poisson = kt.convex_loss(lambda log_rate, count: jnp.exp(log_rate) - count * log_rate)
        >>> print(poisson(jnp.zeros(2), jnp.ones(2)))
        [1. 1.]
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


def log_density(
    log_p: ArrayLike, *, centre: bool = False, weights: ArrayLike | None = None
) -> Array:
    """Marks the log-density of samples that were drawn from the model.

    The curvature is `Σ weights · ∇log_p ∇log_pᵀ`, whatever is done with the result.

    Args:
        log_p: one value for each sample. For a complex one, such as `2 log ψ`, the curvature is the
            real part of the quantum geometric tensor.
        centre: whether to take each batch's mean score out. The Fisher matrix of a density that is
            not normalised, as `|ψ|²` is not, is the covariance of the scores.
        weights: of samples that are reweighted or summed exactly. They broadcast to `log_p`, and
            are not normalised. None may be negative. By default each is one over their number.

    Returns:
        `log_p`.

    References:
        Pfau et al., Ab initio solution of the many-electron Schrödinger equation with deep neural
        networks, 2020.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> surrogate = lambda w, x: kt.log_density(x @ w, centre=True).mean()
        >>> print(kt.ggn(surrogate, jnp.ones(1), [jnp.array([[1.0], [5.0]])]).to_dense().round(3))
        [[4.]]
    """
    family = families.Score(bool(centre), weights is not None)
    weight = 1.0 if weights is None else _sample_weights(weights)
    if not jnp.iscomplexobj(log_p):
        return _register(family, log_p, None, weight)[0]
    return lax.complex(*(_register(family, part(log_p), None, weight)[0] for part in _PARTS))


def _sample_weights(weights: ArrayLike) -> Array:
    """A negative weight raises if it can be read, and else makes the curvature NaN."""
    weights = jnp.asarray(weights)
    is_known = not isinstance(weights, jax.core.Tracer)
    if jnp.iscomplexobj(weights) or (is_known and np.any(np.asarray(weights) < 0)):
        raise ValueError(
            f"`log_density` ({here()}) got weights that are negative or complex. Pass "
            "probabilities, such as `abs(psi) ** 2` over their sum."
        )
    weights = lax.stop_gradient(_prediction(weights))
    return jnp.where(weights < 0, jnp.nan, weights)


def register_normal_predictive_distribution(
    mean: ArrayLike, targets: Any = None, variance: ArrayLike = 0.5, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks the negative log-likelihood of a normal distribution, of curvature `1 / variance`.

    The tag stands for `weight` times the sum of the values, divided by the length of the leading
    axis, whatever the function returns.

    Args:
        mean: an array of any shape. The two parts of a complex one are two such means.
        targets: shaped like `mean`. Only the gradients of examples need them.
        variance: it adds no curvature of its own; `normal_nll` gives it one.
        weight: one number, or an array that broadcasts to the values.

    Returns:
        `(mean, targets)`, unchanged.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.register_normal_predictive_distribution(x @ w)[0].sum()
        >>> print(kt.ggn(loss, jnp.zeros((1, 2)), [jnp.ones((3, 1))]).diagonal().round(3))
        [[2. 2.]]
    """
    if jnp.iscomplexobj(mean):
        pairs = ((part(mean), None if targets is None else part(targets)) for part in _PARTS)
        parts = (register_normal_predictive_distribution(*p, variance, weight)[0] for p in pairs)
        return lax.complex(*parts), targets
    if isinstance(variance, numbers.Real):
        _check_variance(variance)
        return _register(families.Normal(float(variance)), mean, targets, weight)
    return _register(families.Normal(), mean, targets, weight, variance)


def register_squared_error_loss(
    prediction: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks the loss `(prediction - targets)²`, whose curvature is 2.

    The tag stands for `weight` times the sum of the values, divided by the length of the leading
    axis, whatever the function returns.

    Args:
        prediction: an array of any shape.
        targets: shaped like `prediction`. Only the gradients of examples need them.
        weight: one number, or an array that broadcasts to the values.

    Returns:
        `(prediction, targets)`, unchanged.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.register_squared_error_loss(x @ w)[0].sum()
        >>> print(kt.ggn(loss, jnp.zeros((1, 2)), [jnp.ones((3, 1))]).diagonal().round(3))
        [[2. 2.]]
    """
    return _register(families.SquaredError(), prediction, targets, weight)


def register_softmax_cross_entropy_loss(
    logits: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks a cross-entropy, whose curvature is `diag(p) - p pᵀ` for `p = softmax(logits)`.

    The tag stands for `weight` times the sum of the values, divided by the length of the leading
    axis, whatever the function returns.

    Args:
        logits: an array whose last axis holds the classes.
        targets: class numbers or probabilities. Only the gradients of examples need them.
        weight: one number, or an array that broadcasts to the values.

    Returns:
        `(logits, targets)`, unchanged.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.register_softmax_cross_entropy_loss(x @ w)[0].sum()
        >>> print(kt.ggn(loss, jnp.zeros((1, 2)), [jnp.ones((3, 1))]).diagonal().round(3))
        [[0.25 0.25]]
    """
    return _register(families.Softmax(), logits, targets, weight)


def register_sigmoid_cross_entropy_loss(
    logits: ArrayLike, targets: Any = None, weight: ArrayLike = 1.0
) -> tuple[Array, Any]:
    """Marks a binary cross-entropy, whose curvature is `p (1 - p)` for `p = sigmoid(logits)`.

    The tag stands for `weight` times the sum of the values, divided by the length of the leading
    axis, whatever the function returns.

    Args:
        logits: log-odds of any shape.
        targets: probabilities of that shape. Only the gradients of examples need them.
        weight: one number, or an array that broadcasts to the values.

    Returns:
        `(logits, targets)`, unchanged.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.register_sigmoid_cross_entropy_loss(x @ w)[0].sum()
        >>> print(kt.ggn(loss, jnp.zeros((1, 2)), [jnp.ones((3, 1))]).diagonal().round(3))
        [[0.25 0.25]]
    """
    return _register(families.Sigmoid(), logits, targets, weight)
