"""A run that is saved. `python -m tests.checkpointed SOURCE TARGET` resumes it and saves again.

With "new" as the source it starts from the beginning, and saves fitted curvature too. That made
`fixtures/format_1`, which must never be made again: it stands for what users have stored. Its
`results.json` holds what `continuation` and `results` made of it at commit aab6ebd.
"""

import functools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import kfac_tags as kt

STEPS = 6


def loss(p, ids):
    h = p["table"][ids[:, 0]] * p["scale"]
    h = jnp.tanh(h @ p["layer/1"]["w"] + p["layer/1"]["b"])
    return kt.softmax_cross_entropy(h @ p["table"].T, ids[:, 1]).mean()


def batch(step):
    return (np.arange(16).reshape(8, 2) ** 2 + step * np.arange(8)[:, None]) % 5


def first_params():
    wave = lambda *shape: jnp.asarray(
        np.sin(np.arange(1, np.prod(shape) + 1) ** 2).reshape(shape), "f"
    )
    return {"table": wave(5, 3), "scale": wave(3), "layer/1": {"w": wave(3, 3), "b": wave(3)}}


opt = kt.Optimizer(loss)


def start(place=lambda a: a):
    params = place(first_params())
    return params, opt.init(params, batch(0), key=jax.random.key(0))


def advance(params, state):
    for _ in range(STEPS):
        params, state, _ = opt.step(params, state, batch(int(state.preconditioner.steps)))
    return params, state


def curvatures():
    makers = {make.__name__: make for make in (kt.kfac, kt.ekfac, kt.influence)}
    makers["laplace"] = functools.partial(kt.laplace, method="kfac")
    return {k: make(loss, first_params(), [batch(1)], mode="exact") for k, make in makers.items()}


def continuation(params, state):
    """The parameters and the damping after `STEPS` more steps."""
    params, state = jax.device_get(advance(params, state))
    flat = np.concatenate([a.ravel() for a in jax.tree.leaves(params)])
    return {"parameters": flat, "damping": state.tuning.damping}


def results(fitted):
    """One use of each of `curvatures`."""
    return {
        "kfac": (fitted["kfac"] @ first_params())["table"],
        "ekfac": fitted["ekfac"].solve(first_params(), 0.1)["table"],
        "laplace": fitted["laplace"].log_marginal_likelihood(),
        "influence": fitted["influence"].self_influence([batch(1)]),
    }


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(pathlib.Path(folder).resolve(), tree)


def restore(folder, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(pathlib.Path(folder).resolve(), like)


if __name__ == "__main__":
    source, target = sys.argv[1:]
    if source == "new":
        save(f"{target}/run", advance(*start()))
        save(f"{target}/curvature", curvatures())
    else:
        save(target, advance(*restore(source, start())))
