"""Small networks that reach each way of finding the gradients of examples."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.reference import draw, normal


def mlp():
    def model(p, x):
        return jnp.tanh((x @ p["w"] + p["b"]) * p["s"]) @ p["v"]

    return model, draw(w=(3, 4), b=(4,), s=(4,), v=(4, 2)), normal(5, 3), [("w", "b"), ("v",)]


def convnet():
    def model(p, x):
        return jnp.tanh(lax.conv(x, p["k"], (1,), "SAME")).mean(-1) @ p["v"]

    return model, draw(k=(3, 2, 3), v=(3, 2)), normal(4, 2, 6), [("k",), ("v",)]


def tied_recurrent():
    """Time comes first inside, and the table of positions is shared by all examples."""

    def model(p, ids):
        x = p["e"][ids] + p["at"][np.arange(3)[::-1] % 2]
        step = lambda h, x: (jnp.tanh(h @ p["r"] + x),) * 2
        return (lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1] @ p["e"].T).swapaxes(0, 1)

    ids = np.random.default_rng(0).integers(4, size=(5, 3))
    return model, draw(e=(4, 2), r=(2, 2), at=(2, 2)), ids, [("e",), ("r",), ("at",)]


def batch_norm():
    def model(p, x):
        return jnp.tanh(jax.nn.standardize(x @ p["w"], 0) * p["s"]) @ p["v"]

    return model, draw(w=(3, 3), s=(3,), v=(3, 2)), normal(4, 3), [("w",), ("v",)]


def packed():
    """One leaf holds a weight and a shift."""

    def model(p, x):
        return jnp.tanh(x @ p["w"][:3]) * jnp.sin(x[:, :2] + p["w"][3])

    return model, draw(w=(4, 2)), normal(4, 3), None


ALL = [mlp, convnet, tied_recurrent, batch_norm]
