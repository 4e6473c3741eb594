"""The orthogonal rule of docs/tuning.md for one small network, from decompositions.

It is an optax transformation that knows the network's matrices by their names, and shares no code
with the library. It takes any part of the parameters.
"""

import jax
import jax.numpy as jnp
import optax

import kfac_tags as kt
from tests.reference import draw, normal

RATE, BETA, RHO, DECAY, VECTOR = 0.05, 0.8, 0.02, 0.1, 0.3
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


def unit(matrix):
    return matrix / jnp.sqrt(jnp.mean(matrix**2))


def root(factor):
    values, vectors = jnp.linalg.eigh(factor)
    return (vectors * (values / values.mean() + RHO) ** -0.25) @ vectors.T


def blocks(p):
    """Each hidden matrix of `p`, with its bias as one more row."""
    found = {k: p[k] for k in ("w", "v") if k in p}
    return found | ({"w": jnp.vstack([p["w"], p["b"]])} if "w" in p and "b" in p else {})


def visible(tree):
    return {k: a for k, a in tree.items() if not isinstance(a, optax.MaskedNode)}


def usual_rms(name, p):
    """A bias without its weight is a shift like any other."""
    fan_ins = {"w": 3, "v": 5, "head": 4} | ({"b": 3} if "w" in p else {})
    return fan_ins.get(name, 1) ** -0.5


def textbook(learning_rate=RATE, beta=BETA, slow=lambda t: (1, 0), adam_beta=BETA, length=1000):
    """`update` takes the `rows` of the layers' factors, in place of the gradient's.

    `slow` gives the decay and the share of the slow momentum.
    """

    def init(params):
        zeros = jax.tree.map(jnp.zeros_like, visible(params))
        factors = {k: (a @ a.T, a.T @ a) for k, a in blocks(zeros).items()}
        units = {k: jnp.zeros(()) for k in zeros}
        return jnp.zeros((), int), jnp.zeros(()), units, zeros, zeros, zeros, factors, factors

    def update(updates, state, params, rows=None):
        g, p = visible(updates), visible(params)
        t, usual, units, mean, old, square, factors, roots = state
        first = {k: jnp.maximum(jnp.sqrt(jnp.mean(p[k] ** 2)) / usual_rms(k, p), 1) for k in p}
        units = {k: jnp.where(t == 0, first[k], units[k]) for k in p}
        norm = optax.tree.norm({k: units[k] * g[k] for k in g})
        usual = jnp.where(t == 0, norm, usual)
        g = {k: units[k] * g[k] / jnp.maximum(usual, norm / 2) for k in g}
        usual *= jnp.minimum(norm / usual, 10) ** jnp.maximum(1 / (t + 1.0), 0.05)

        decay = 1 - 0.05 * (200 / length) ** 0.5 if rows is None else 0.8
        if rows is None:
            scaled = {k: a / jnp.linalg.norm(a) for k, a in blocks(g).items()}
            rows = {k: (a.T, a) for k, a in scaled.items()}
        added = lambda old, a: jnp.where(t % 2 == 0, decay * old + a.T @ a, old)
        factors = jax.tree.map(added, factors, rows)
        roots = jax.tree.map(lambda a, old: jnp.where(t % 3 == 0, root(a), old), factors, roots)
        (a, c), second = slow(t), jnp.minimum(1 - 10 / length, t / (t + 1.0))
        betas = {k: beta if k in ("w", "v") or (k == "b" and "w" in p) else adam_beta for k in g}
        mean = {k: betas[k] * mean[k] + (1 - betas[k]) * g[k] for k in g}
        old = {k: a * old[k] + (1 - a) * g[k] for k in g}
        square = {k: second * square[k] + (1 - second) * g[k] ** 2 for k in g}

        step = {k: mean[k] / (1 - adam_beta ** (t + 1)) / (square[k] ** 0.5 + 1e-12) for k in g}
        step = {k: (4**-0.5 if k == "head" else VECTOR) * step[k] for k in g}
        mixed = {k: (1 - c) * (beta * mean[k] + (1 - beta) * g[k]) + c * old[k] for k in g}
        for k, x in blocks(mixed).items():
            left, right = roots[k]
            plain, w = msign(left @ x @ right), min(1000 / length, 1) ** (1 / 3)
            z = unit(w * unit(left @ plain @ right) + (1 - w) * unit(plain)) / len(p[k]) ** 0.5
            active = blocks(g)[k] != 0
            z *= active.any(0) & active.any(1, keepdims=True)  # idle rows and columns stay
            step |= {k: z[: len(p[k])]} | ({"b": z[-1]} if len(z) > len(p[k]) else {})
        moves = {k: -learning_rate * (units[k] * step[k] + DECAY * p[k]) for k in g}
        return updates | moves, (t + 1, usual, units, mean, old, square, factors, roots)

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
