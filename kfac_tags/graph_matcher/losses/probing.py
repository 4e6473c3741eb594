"""Names a function of one element by its derivative, which is evaluated at many points.

The graph of the derivative runs in NumPy and float64, on random values of all other operands. So
no spelling is looked for, and no part of the model runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags.tracer.dataflow import is_float
from kfac_tags.tracer.fragments import Fragment
from kfac_tags.tracer.graph import Graph, Var
from kfac_tags.tracer.primitives import COPIES, RESHAPES
from kfac_tags.tracer.tracing import trace

LARGEST_GUARD = 1.1e-5  # the `ε` of a `log(p + ε)` that still counts as `log(p)`
MOVES = RESHAPES | {"transpose", "slice", "gather", "dynamic_slice", "broadcast_in_dim"}
_DRAWS = 16  # of the other operands
# No point is round, so that none lies on a kink.
_SIZES = np.sort(np.r_[np.geomspace(1.07e-9, 1.07e12, 64), np.linspace(9.13, 23.13, 29)])
_POINTS = np.concatenate([-_SIZES, _SIZES])
_LOGITS = np.linspace(-9.03, 8.97, 37)
_CONVEX_RANGE = 6.0  # in which no guard may make a convex function concave
_ROUNDING = 1e-6  # constants of the graph are rounded to float32


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _first(x: Any, *_: Any) -> Any:
    return x


IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "expm1", "log", "log1p", "log2")},
    **{name: getattr(np, name) for name in ("exp2", "sign", "sqrt", "square", "tanh")},
    **{name: getattr(np, name) for name in ("sinh", "cosh")},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    "rsqrt": lambda x: x**-0.5,
    **dict.fromkeys(COPIES | {"stop_gradient"}, _first),
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "neg": np.negative},
    **{"mul": np.multiply, "div": np.divide, "pow": np.power, "logistic": _sigmoid},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    "one_minus_square": lambda x: 1 - x * x,
    "fma": lambda a, b, c: a * b + c,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "integer_pow": np.power,
}


class Curve(NamedTuple):
    """The function is `scale` times the one called `name`, plus a linear term."""

    name: str  # "square", "softplus" or "huber"
    scale: float | None  # None if it depends on the other operands
    threshold: float | Var | None = None  # of a Huber function


def slope(fragment: Fragment | Callable[..., Any], x: Any, *others: Any) -> jax.Array:
    """The derivative of each element of a fragment's result with respect to its element of `x`."""
    return jax.jvp(lambda x: fragment(x, *others), (x,), (jnp.ones_like(x),))[1]


def _probe(
    function: Callable[..., Any], fragment: Fragment
) -> tuple[list[np.ndarray], dict[Var, np.ndarray]] | None:
    """The results of `function`, [draw, point], and the draws of the fragment's other inputs."""
    graph = trace(function, [v.aval for v in fragment.inputs]).graph()
    rng = np.random.default_rng(0)
    others = {
        var: rng.uniform(0.1, 0.9, (_DRAWS, 1))
        if var.dtype != bool
        else rng.permutation(_DRAWS)[:, None] % 2.0
        for var in fragment.inputs[1:]
    }
    points = np.concatenate([_POINTS, _LOGITS])
    if (found := _evaluate(graph, [points, *others.values()])) is None:
        return None
    return [np.broadcast_to(a, (_DRAWS, len(points))) for a in found], others


@np.errstate(all="ignore")
def identify(fragment: Fragment) -> Curve | None:
    """What a fragment computes from each element of its first input, if that has a name."""
    if (found := _probe(functools.partial(slope, fragment), fragment)) is None:
        return None
    wide, near = np.split(found[0][0], [len(_POINTS)], 1)
    return _square(wide, near) or _softplus(wide, near) or _huber(wide, found[1])


@np.errstate(all="ignore")
def convexity(function: Callable[..., Any], fragment: Fragment) -> int | None:
    """1 if a `function` of the fragment's inputs is convex in the first, and -1 if it is concave.

    It is 0 for one that is linear between its kinks, and None for any other. Far out, the slope
    may fall as much as a guard such as `log(rate + ε)` makes it.
    """

    def derivatives(x: Any, *others: Any) -> tuple[Any, ...]:
        first = lambda x: slope(function, x, *others)  # noqa: E731
        return function(x, *others), *jax.jvp(first, (x,), (jnp.ones_like(x),))

    if (found := _probe(derivatives, fragment)) is None:
        return None
    points = np.concatenate([_POINTS, _LOGITS])
    order, is_valid = np.argsort(points), np.isfinite(np.asarray(sum(found[0])))
    is_near = np.abs(points[order]) < _CONVEX_RANGE
    slopes, seconds = (np.where(is_valid, a, np.nan)[:, order] for a in found[0][1:])
    if not is_valid[:, order][:, is_near].any():
        return None
    if not np.nan_to_num(seconds).any():
        return 0
    for sign in (1, -1):
        near = np.nan_to_num(sign * seconds[:, is_near])
        rises = np.nan_to_num(np.diff(sign * slopes))
        gain = rises[:, is_near[1:]].sum(1)
        # A pole, as that of `1 / x`, is no fall.
        falls = np.maximum(-rises, 0)[:, np.abs(points[order][1:]) > 1e-3].sum(1)
        if (near >= -_ROUNDING * np.abs(near).max()).all() and (falls <= np.abs(gain)).all():
            return sign
    return None


def _evaluate(graph: Graph, args: list[Any]) -> list[Any] | None:
    """The results of `graph` for one element of each array, or None if it mixes elements."""
    env: dict[Var, Any] = dict(zip(graph.inputs, args))

    def read(var: Var) -> Any:
        if var in env:
            return env[var]
        is_number = var.size == 1 and not isinstance(var.value, jax.core.Tracer | None)
        return np.asarray(var.value, float).reshape(()) if is_number else np.array(math.nan)

    for node in graph.nodes:
        operands = list(map(read, node.inputs))
        if node.name == "custom_jvp_call":
            results = _evaluate(node.bodies[0], operands)
        elif node.name == "integer_pow":
            results = [operands[0] ** node.params["y"]]
        elif node.name == "convert_element_type" and not is_float(node.outputs[0]):
            is_truth = node.outputs[0].dtype == bool
            results = [operands[0] != 0 if is_truth else np.trunc(operands[0])]
        else:
            function = _first if node.name in MOVES else IN_NUMPY.get(node.name)
            results = [function(*operands)] if function and len(node.outputs) == 1 else None
        if results is None:
            return None
        env.update(zip(node.outputs, (np.asarray(a, float) for a in results)))
    return list(map(read, graph.outputs))


def _common(values: np.ndarray, tolerance: float = _ROUNDING) -> float | None:
    """The value that all draws share, if they do."""
    is_same = np.ptp(values) <= tolerance * np.abs(values).max()
    return float(f"{values.mean():.14g}") if is_same else None


def _square(wide: np.ndarray, near: np.ndarray) -> Curve | None:
    scales = (near[:, -1:] - near[:, :1]) / (2 * (_LOGITS[-1] - _LOGITS[0]))
    offsets = near[:, :1] - 2 * scales * _LOGITS[0]
    error = np.abs(wide - 2 * scales * _POINTS - offsets)
    fits = error <= 1e-9 * np.abs(scales) * (1 + np.abs(_POINTS))
    return Curve("square", _common(scales)) if fits.all() and scales.any() else None


def _softplus(wide: np.ndarray, near: np.ndarray) -> Curve | None:
    """A guard such as `log(p + ε)` moves the slope by `ε / p`, which is allowed for.

    It only flattens the function far from zero. Whatever steepens it there is another loss.
    """
    below, above, wanted = 16, 20, _sigmoid(_LOGITS)
    scales = (near[:, [above]] - near[:, [below]]) / (wanted[above] - wanted[below])
    error = np.abs(near - near[:, [below]] - scales * (wanted - wanted[below]))
    fits = error <= np.abs(scales) * LARGEST_GUARD * (10 + 2 * np.exp(np.abs(_LOGITS)))
    excess = wide - near[:, [below]] - scales * (_sigmoid(_POINTS) - wanted[below])
    outward = np.nan_to_num(np.sign(_POINTS * scales) * excess, posinf=0, neginf=0)
    allowed = 20 * LARGEST_GUARD * np.abs(scales)
    is_guarded = (outward <= allowed) & (outward >= -np.abs(scales) - allowed)
    if not fits.all() or not is_guarded.all() or not scales.any():
        return None
    return Curve("softplus", _common(scales, 20 * LARGEST_GUARD))


def _huber(wide: np.ndarray, others: dict[Var, np.ndarray]) -> Curve | None:
    scale = _common(wide[:, len(_SIZES)] / _SIZES[0])
    if not scale:
        return None
    limits = wide[:, -1:] / scale
    # Without a range in which it has curvature, this is an absolute value.
    if (limits < _SIZES[4]).any():
        return None
    if not np.allclose(wide / scale, np.clip(_POINTS, -limits, limits), _ROUNDING, 0):
        return None
    given = (var for var, draws in others.items() if np.allclose(draws, limits, _ROUNDING, 0))
    threshold = _common(limits) or next(given, None)
    return None if threshold is None else Curve("huber", scale, threshold)
