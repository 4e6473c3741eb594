"""The orthogonal rule of docs/mathematics.md for one small network, from decompositions.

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
    s, least = s / (s**4).sum() ** 0.25, 0.02
    for _ in range(4):
        a = (3 / (1 + least + least**2)) ** 0.5 / 1.01
        s, least = (1.5 * a * x - 0.5 * (a * x) ** 3 for x in (s, least))
    return (u * s) @ vt


def unit(matrix):
    return matrix / jnp.sqrt(jnp.mean(matrix**2))


def root(factor):
    values, vectors = jnp.linalg.eigh(factor)
    return (vectors * (values / values.mean() + RHO) ** (-1 / 3)) @ vectors.T


def hidden(p):
    return {k: p[k] for k in ("w", "v") if k in p}


def whitened_step(x, left, right, share):
    """Of the two factors, the wider keeps only its diagonal."""
    if x.shape[0] > x.shape[1]:
        return whitened_step(x.T, right, left, share).T
    left, right = root(left), root(jnp.diag(jnp.diag(right)))
    again = share * left + (1 - share) * 1.5 * jnp.eye(len(x))
    return unit(again @ msign(left @ x @ right) @ right)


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
        factors = {k: (a @ a.T, a.T @ a) for k, a in hidden(zeros).items()}
        units = {k: jnp.zeros(()) for k in zeros}
        norms = jnp.zeros(()), jnp.ones(())
        return jnp.zeros((), int), norms, units, zeros, zeros, zeros, factors, factors

    def update(updates, state, params, rows=None):
        g, p = visible(updates), visible(params)
        t, (usual, brake), units, mean, old, square, factors, used = state
        first = {k: jnp.maximum(jnp.sqrt(jnp.mean(p[k] ** 2)) / usual_rms(k, p), 1) for k in p}
        units = {k: jnp.where(t == 0, 1.0 if k == "b" else first[k], units[k]) for k in p}
        norm = optax.tree.norm({k: units[k] * g[k] for k in g})
        usual = jnp.where(t == 0, norm, usual)
        g = {k: units[k] * g[k] / jnp.maximum(usual, norm / 2) for k in g}
        brake = jnp.where(norm > 4 * usual, brake / 2, brake**0.98)
        usual *= jnp.minimum(norm / usual, 10) ** jnp.maximum(1 / (t + 1.0), 0.05)

        decay = (1 - 0.05 * (200 / length) ** 0.5) ** 2 if rows is None else 0.8
        if rows is None:
            scaled = {k: a / jnp.linalg.norm(a) for k, a in hidden(g).items()}
            rows = {k: (a.T, a) for k, a in scaled.items()}
        added = lambda old, a: jnp.where(t % 2 == 0, decay * old + a.T @ a, old)
        factors = jax.tree.map(added, factors, rows)
        used = jax.tree.map(lambda a, old: jnp.where(t % 3 == 0, a, old), factors, used)
        (a, c), second = slow(t), jnp.minimum(1 - 20 / length, t / (t + 1.0))
        betas = {k: beta if k in hidden(p) else adam_beta for k in g}
        mean = {k: betas[k] * mean[k] + (1 - betas[k]) * g[k] for k in g}
        old = {k: a * old[k] + (1 - a) * g[k] for k in g}
        square = {k: second * square[k] + (1 - second) * g[k] ** 2 for k in g}

        step = {}
        for k in g:
            if k in hidden(p):
                x = (1 - c) * (beta * mean[k] + (1 - beta) * g[k]) + c * old[k]
                z = whitened_step(x, *used[k], 0.75 * min(1000 / length, 1) ** (1 / 3))
                step[k] = jnp.where(g[k] == 0, 0, z / len(x) ** 0.5)  # idle elements stay
            else:
                ahead = adam_beta * mean[k] / (1 - adam_beta ** (t + 1)) + (1 - adam_beta) * g[k]
                size = usual_rms(k, p) if usual_rms(k, p) < 1 else VECTOR
                step[k] = size * ahead / (square[k] ** 0.5 + 1e-12)
        moves = {k: -learning_rate * (brake * units[k] * step[k] + DECAY * p[k]) for k in g}
        return updates | moves, (t + 1, (usual, brake), units, mean, old, square, factors, used)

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
