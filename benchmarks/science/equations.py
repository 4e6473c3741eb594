"""Three partial differential equations on a rectangle, with reference solutions in NumPy."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import integrate, interpolate, special

Field = Callable[[Array], Array]  # of one point
VISCOSITY, DIFFUSION = 0.01 / np.pi, 1e-3


class Equation(NamedTuple):
    """The first coordinate lies in [-1, 1]. The second is a time in [0, 1], or lies there too."""

    residual: Callable[[Field, Array], Array]
    solution: Callable[[np.ndarray, np.ndarray], np.ndarray]  # on the grid of two axes
    on_edge: Callable[[np.ndarray], np.ndarray]
    has_time: bool = True
    has_shock: bool = False  # if so, half of the inner points gather near x = 0

    def points(self, rng: np.random.Generator, inside: int, edge: int) -> tuple[np.ndarray, ...]:
        """The inner points, those on the edge, and the values there."""
        low = -1.0 + self.has_time
        inner = rng.uniform([-1, low], 1, (inside, 2))
        if self.has_shock:
            inner[::2, 0] = 0.03 * rng.standard_normal(len(inner[::2]))
        along, ends = np.linspace(low, 1, edge // 4), [low] if self.has_time else [-1, 1]
        across = np.linspace(-1, 1, edge // 2 // len(ends))
        sides = [np.c_[0 * along + x, along] for x in (-1, 1)]
        outer = np.concatenate([*sides, *(np.c_[across, 0 * across + t] for t in ends)])
        return inner, outer, self.on_edge(outer)

    def loss(self, params: Any, batch: Any) -> Array:
        inner, outer, values = batch
        residuals = jax.vmap(lambda z: self.residual(lambda z: network(params, z), z))(inner)
        return (residuals**2).mean() + ((network(params, outer) - values) ** 2).mean()

    def error(self) -> Callable[[Any], float]:
        """The relative error of a network in the 2-norm, on a regular grid of 256 by 50 points."""
        axes = np.linspace(-1, 1, 256), np.linspace(-1.0 + self.has_time, 1, 50)
        grid, exact = np.stack(np.meshgrid(*axes, indexing="ij"), -1), self.solution(*axes)
        found = jax.jit(network)
        return lambda p: float(np.linalg.norm(found(p, grid) - exact) / np.linalg.norm(exact))


def init(rng: np.random.Generator, widths: Sequence[int]) -> Any:
    """Glorot's normal weights, and biases of zero."""
    return [
        (jnp.asarray(rng.normal(0, (2 / (m + n)) ** 0.5, (m, n))), jnp.zeros(n))
        for m, n in itertools.pairwise([2, *widths, 1])
    ]


def network(params: Any, z: Array) -> Array:
    for w, b in params[:-1]:
        z = jnp.tanh(z @ w + b)
    return (z @ params[-1][0] + params[-1][1])[..., 0]


def _along(u: Field, axis: int) -> Field:
    return lambda z: jax.jvp(u, (z,), (jnp.eye(2)[axis],))[1]


def _twice(u: Field, axis: int, z: Array) -> tuple[Array, Array, Array]:
    """The value and the first two derivatives along one axis, from one nested pass."""
    unit = (jnp.eye(2)[axis],)
    (value, slope), (_, bend) = jax.jvp(lambda z: jax.jvp(u, (z,), unit), (z,), unit)
    return value, slope, bend


def _burgers(u: Field, z: Array) -> Array:
    value, slope, bend = _twice(u, 0, z)
    return _along(u, 1)(z) + value * slope - VISCOSITY * bend


def _cole_hopf(x: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The trapezoid rule converges geometrically on this integrand."""

    def at(t: float, s: np.ndarray) -> np.ndarray:
        y = np.pi * (x[:, None] - (4 * VISCOSITY * t) ** 0.5 * s)
        weights = special.softmax(-np.cos(y) / (2 * np.pi * VISCOSITY) - s**2, 1)
        return -(weights * np.sin(y)).sum(1)

    return np.stack([at(t, np.linspace(-16, 16, 641)) for t in times], 1)


def _allen_cahn(u: Field, z: Array) -> Array:
    value, _, bend = _twice(u, 0, z)
    return _along(u, 1)(z) - DIFFUSION * bend - 5 * (value - value**3)


def _first_phase(x: np.ndarray) -> np.ndarray:
    return x**2 * np.cos(np.pi * x)


def _by_collocation(x: np.ndarray, times: np.ndarray, count: int = 400) -> np.ndarray:
    """Chebyshev's points in space, and an implicit Runge-Kutta method in time."""
    nodes = np.cos(np.linspace(0, np.pi, count + 1))
    weights = np.r_[0.5, np.ones(count - 1), 0.5] * (-1) ** np.arange(count + 1)
    first = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(count + 1))
    first -= np.diag(first.sum(1))
    linear = DIFFUSION * (abs(nodes) < 1)[:, None] * (first @ first)
    found = integrate.solve_ivp(
        lambda _, u: linear @ u + 5 * (u - u**3),
        (0, 1),
        _first_phase(nodes),
        "Radau",
        times,
        jac=lambda _, u: linear + np.diag(5 - 15 * u**2),
        rtol=1e-10,
        atol=1e-11,
    )
    return interpolate.BarycentricInterpolator(nodes, found.y, wi=weights)(x)


def _helmholtz(u: Field, z: Array) -> Array:
    (value, _, across), (*_, along) = _twice(u, 0, z), _twice(u, 1, z)
    wave = jnp.sin(jnp.pi * z[0]) * jnp.sin(4 * jnp.pi * z[1])
    return across + along + value - (1 - 17 * jnp.pi**2) * wave


EQUATIONS = {
    "burgers": Equation(_burgers, _cole_hopf, lambda z: -np.sin(np.pi * z[:, 0]), has_shock=True),
    "helmholtz": Equation(
        _helmholtz,
        lambda x, y: np.outer(np.sin(np.pi * x), np.sin(4 * np.pi * y)),
        lambda z: np.zeros(len(z)),
        has_time=False,
    ),
    # No default may be chosen on this one.
    "allen-cahn": Equation(_allen_cahn, _by_collocation, lambda z: _first_phase(z[:, 0])),
}
