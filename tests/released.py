"""Stored states and curvature of the kinds that `tests/checkpointed.py` does not cover.

`python -m tests.released FOLDER` saves each of them, with the results that it gives. At commit
2a5bf73 that made `fixtures/format_1_kinds`, and `fixtures/format_2` holds the first orthogonal
state of that format, and the first posterior of eigenpairs. `fixtures/format_1_diagonals` holds a
natural run without momentum whose wide factors are diagonal, also from commit 2a5bf73.
They must never be made again: they stand for what users have stored.
"""

import json
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.checkpointed import save

STEPS = 6  # before the save, and again after it
CUT = {"max_factor_size": 3, "wide_factors": "blocks"}
RUNS = {
    "orthogonal": {"total_steps": 40},
    "orthogonal_blocks": {"total_steps": 40, **CUT},
    "natural_blocks": {"learning_rate": 0.1, "momentum": 0.5, "damping": 0.1, **CUT},
    "natural_diagonals": {
        "learning_rate": 0.1,
        "momentum": 0.0,
        "damping": 0.1,
        "max_factor_size": 3,
    },
    "spring": {"rule": "spring", "learning_rate": 0.1, "damping": 0.1},
}


def wave(*shape, phase=0):
    return jnp.asarray(np.sin(np.arange(1, np.prod(shape) + 1) ** 2 + phase).reshape(shape), "f")


def model(p, x):
    """It has a bias, a scale, a stack, and a hidden weight that is also used transposed."""
    h = jnp.tanh(x @ p["w"] + p["b"]) * p["scale"]
    h = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), h, p["stack"])[0]
    return jnp.tanh(jnp.tanh(h @ p["tied"]) @ p["tied"].T) @ p["head"]


def loss(p, x):
    return kt.squared_error(model(p, x), x[:, :2]).mean()


def batch(step):
    return wave(12, 4, phase=step)


def first_params():
    shapes = {"w": (4, 5), "b": (5,), "scale": (5,), "stack": (2, 5, 5), "tied": (5, 3)}
    return {k: wave(*s, phase=len(k)) / 2 for k, s in (shapes | {"head": (5, 2)}).items()}


def start(opt):
    return first_params(), opt.init(first_params(), batch(0), key=jax.random.key(0))


def advance(opt, params, state):
    for _ in range(STEPS):
        params, state, _ = opt.step(params, state, batch(int(state.preconditioner.steps)))
    return params, state


def _predicted(posterior):
    variance = posterior.predict(model, batch(2)).variance
    return {"noise": posterior.noise, "variance": variance}


def _fit(make, **options):
    return lambda: make(loss, first_params(), [batch(0), batch(1)], mode="exact", **options)


# How each is fitted, and one use of it.
CURVATURES = {
    "kfac_blocks": (
        _fit(kt.kfac, **CUT),
        lambda op: {"solution": ravel_pytree(op.solve(first_params(), 0.1))[0]},
    ),
    "posterior_noises": (
        _fit(kt.laplace, method="kfac", noise=np.float32([0.5, 2.0])),
        lambda found: _predicted(found) | {"evidence": found.log_marginal_likelihood()},
    ),
    "influence": (
        _fit(kt.influence, **CUT),
        lambda found: {"scores": found.scores(batch(2)[:2], [batch(0)])},
    ),
}
EIGENPAIRS = _fit(kt.laplace, method="low_rank", rank=3), _predicted

if __name__ == "__main__":
    folder, results = pathlib.Path(sys.argv[1]), {}
    for name, settings in RUNS.items():
        opt = kt.Optimizer(loss, **settings)
        save(folder / name, half := advance(opt, *start(opt)))
        results[name] = ravel_pytree(advance(opt, *half)[0])[0]
    for name, (fit, use) in (CURVATURES | {"eigenpairs": EIGENPAIRS}).items():
        save(folder / name, fitted := fit())
        results[name] = use(fitted)
    (folder / "results.json").write_text(json.dumps(jax.tree.map(lambda a: a.tolist(), results)))
