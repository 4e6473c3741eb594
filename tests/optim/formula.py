"""The orthogonal rule of docs/tuning.md for one small network, from decompositions.

It is an optax transformation that knows the network's matrices by their names, and shares no code
with the library. It takes any part of the parameters.
"""

import jax
import jax.numpy as jnp
import optax

import kfac_tags as kt
from tests.reference import draw, normal

RATE, BETA, RHO, DECAY = 0.05, 0.8, 0.02, 0.1
SETTINGS = {"momentum": BETA, "damping": RHO, "curvature_period": 2, "inverse_period": 3}


def network(p, x, taps=(0, 0)):
    first = jnp.tanh(x @ p["w"] + p["b"] + taps[0]) * p["scale"]
    second = jnp.tanh(first @ p["v"] + taps[1])
    return first, second @ p["head"]


def model(p, x):
    return network(p, x)[1]


def loss(p, x):
    return kt.squared_error(model(p, x), x[:, :2]).mean()


def problem():
    return draw(w=(3, 5), b=(5,), scale=(5,), v=(5, 4), head=(4, 2)), normal(5, 16, 3)


def msign(matrix):
    u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
    s /= jnp.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt


def root(factor):
    values, vectors = jnp.linalg.eigh(factor)
    return (vectors * (values / values.mean() + RHO) ** -0.25) @ vectors.T


def blocks(p):
    """Each hidden matrix of `p`, with its bias as one more row."""
    found = {k: p[k] for k in ("w", "v") if k in p}
    return found | ({"w": jnp.vstack([p["w"], p["b"]])} if "w" in p and "b" in p else {})


def visible(tree):
    return {k: a for k, a in tree.items() if not isinstance(a, optax.MaskedNode)}


def textbook(learning_rate=RATE):
    """`update` takes the `rows` of the layers' factors, in place of the gradient's."""

    def init(params):
        zeros = jax.tree.map(jnp.zeros_like, visible(params))
        factors = {k: (a @ a.T, a.T @ a) for k, a in blocks(zeros).items()}
        return jnp.zeros((), int), zeros, zeros, factors, factors

    def update(updates, state, params, rows=None):
        g, p, (t, mean, square, factors, roots) = visible(updates), visible(params), state
        decay = 0.95 if rows is None else 0.8
        if rows is None:
            units = {k: a / jnp.linalg.norm(a) for k, a in blocks(g).items()}
            rows = {k: (a.T, a) for k, a in units.items()}
        added = lambda old, a: jnp.where(t % 2 == 0, decay * old + a.T @ a, old)
        factors = jax.tree.map(added, factors, rows)
        roots = jax.tree.map(lambda a, old: jnp.where(t % 3 == 0, root(a), old), factors, roots)
        mean = {k: BETA * mean[k] + (1 - BETA) * g[k] for k in g}
        square = {k: 0.95 * square[k] + 0.05 * g[k] ** 2 for k in g}

        step = {}
        for k in g:
            spread = jnp.sqrt(square[k] / (1 - 0.95 ** (t + 1))) + 1e-8
            step[k] = (4**-0.5 if k == "head" else 0.3) * mean[k] / (1 - BETA ** (t + 1)) / spread
        for k, x in blocks({k: BETA * mean[k] + (1 - BETA) * g[k] for k in g}).items():
            left, right = roots[k]
            z = left @ msign(left @ x @ right) @ right
            z /= jnp.sqrt(jnp.mean(z**2) * len(p[k]))
            step |= {k: z[: len(p[k])]} | ({"b": z[-1]} if len(z) > len(p[k]) else {})
        moves = {k: -learning_rate * (step[k] + DECAY * p[k]) for k in g}
        return updates | moves, (t + 1, mean, square, factors, roots)

    return optax.GradientTransformation(init, update)


def trained(tx, params, xs, state=None):
    """The parameters and the state after a step of `tx` on each of `xs`."""

    @jax.jit
    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for x in xs:
        params, state = step(params, state, x)
    return params, state
