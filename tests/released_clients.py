"""Stored states of the transformations, of `Estimator`, of Keras and of the NetKet driver.

At commit b62f6b4, `python -m tests.released_clients FOLDER KIND` made `fixtures/format_3` for each
of the kinds "optax", "keras" and "netket". It must never be made again: it stands for what users
have stored. Each result is the change of the parameters in the steps after the save.
"""

import json
import os
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests import released
from tests.checkpointed import save
from tests.released import STEPS, batch, first_params, loss, wave

KEY = jax.random.key(0)
OPTIMIZERS = {
    "optimizer": {"total_steps": 40},
    "optimizer_layers": {"total_steps": 40, "factors": "layers"},
    "optimizer_blocks": {"total_steps": 40, **released.CUT},
}


def _plain(**settings):
    return kt.orthogonal(loss, first_params(), batch(0), total_steps=40, **settings)


def _directions(rule, **settings):
    return optax.chain(kt.scale_by_kfac(loss, batch(0), key=KEY, rule=rule, **settings), _SGD)


_SGD, _MASK = optax.scale(-0.02), {name: name != "stack" for name in first_params()}
TRANSFORMATIONS = {
    "plain": _plain,
    "bfloat16": _plain,
    "pretrained": _plain,
    "wrapped": lambda: optax.apply_if_finite(optax.masked(_plain(), _MASK), 3),
    "scale_by_orthogonal": lambda: _directions("orthogonal"),
    "scale_by_natural": lambda: _directions("natural", damping=0.1),
    "scale_by_spring": lambda: _directions("spring", damping=0.1),
}


def start(name, tx):
    dtype = jnp.bfloat16 if name == "bfloat16" else jnp.float32
    params = jax.tree.map(lambda a: a.astype(dtype), first_params())
    return params, tx.init(params)


def advance(name, tx, params, state, first):
    @jax.jit
    def step(params, state, x):
        extra = {"batch": x} if name.startswith("scale_by") else {}
        updates, state = tx.update(jax.grad(loss)(params, x), state, params, **extra)
        return optax.apply_updates(params, updates), state

    for i in range(first, first + STEPS):
        params, state = step(params, state, batch(i))
    return params, state


def change(before, after):
    before, after = (np.asarray(ravel_pytree(a)[0]) for a in (before, after))
    return after.astype(float) - before.astype(float)


def estimator():
    made = kt.Estimator(loss, mode="exact")
    return made, made.init(first_params(), batch(0))


def keras_model():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from kfac_tags.integrations.keras import Orthogonal

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="tanh") for width in (6, 3)]
    layers = [keras.Input((4,)), *hidden, keras.layers.LayerNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.compile(Orthogonal(model, total_steps=40), "mse")
    return model


def fit(model, first):
    """The change of the weights in `STEPS` steps."""
    x, before = np.array(wave(12 * STEPS, 4, phase=first)), model.get_weights()
    model.fit(x, x[:, :2], batch_size=12, shuffle=False, verbose=0)
    return change(before, model.get_weights())


def netket_driver(**settings):
    import netket as nk

    from kfac_tags.integrations.netket import VMC

    hilbert = nk.hilbert.Spin(0.5, 4)
    sampler, model = nk.sampler.ExactSampler(hilbert), nk.models.RBM()
    state = nk.vqs.MCState(sampler, model, n_samples=32, seed=0, sampler_seed=0)
    return VMC(
        nk.operator.Ising(hilbert, nk.graph.Chain(4), h=1.0), variational_state=state, **settings
    )


def drive(driver):
    before = driver.state.parameters
    driver.run(STEPS, show_progress=False)
    return change(before, driver.state.parameters)


def _store_optax(folder):
    for name, settings in OPTIMIZERS.items():
        opt = kt.Optimizer(loss, **settings)
        save(folder / name, half := released.advance(opt, *released.start(opt)))
        yield name, change(half[0], released.advance(opt, *half)[0])
    for name, make in TRANSFORMATIONS.items():
        params, state = advance(name, tx := make(), *start(name, tx), 0)
        if name == "pretrained":  # The model is too small for the test to find this by itself.
            found = {k: a._replace(origin=jnp.int32(2)) for k, a in state.starts.items()}
            state = state._replace(starts=state.starts | {"params['w']": found["params['w']"]})
        save(folder / name, (params, state))
        yield name, change(params, advance(name, tx, params, state, STEPS)[0])
    made, state = estimator()
    save(folder / "estimator", state := made.update(state, first_params(), batch(0), key=KEY))
    yield "estimator", ravel_pytree(made.operator(state) @ first_params())[0]


def _store_keras(folder):
    fit(model := keras_model(), 0)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    yield "keras", fit(model, 1)


def _store_netket(folder):
    from flax import serialization

    drive(driver := netket_driver())
    (folder / "driver.mpack").write_bytes(serialization.to_bytes(driver))
    yield "netket", drive(driver)


if __name__ == "__main__":
    stores = {"optax": _store_optax, "keras": _store_keras, "netket": _store_netket}
    found = dict(stores[sys.argv[2]](pathlib.Path(sys.argv[1])))
    text = json.dumps({name: a.tolist() for name, a in found.items()})
    pathlib.Path(sys.argv[1], f"{sys.argv[2]}.json").write_text(text)
