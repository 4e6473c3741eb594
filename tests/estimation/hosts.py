"""One of two processes that share a mesh: `python -m tests.estimation.hosts PORT NUMBER FOLDER`.

Each public call must give there what it gives on one device.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from tests.reference import assert_close


def model(p, x):
    return jnp.tanh(x @ p["w"]) @ p["head"]


def loss(p, x):
    return kt.squared_error(model(p, x), 1.0).mean()


def results(p, x, faulty, folder):
    key, found = jax.random.key(0), {}
    rules = {
        "gradient": {"total_steps": 5},
        "layers": {"total_steps": 5, "factors": "layers"},
        "natural": {"mode": "exact"},
        "spring": {"rule": "spring", "learning_rate": 0.1, "damping": 0.1},
    }
    for name, settings in rules.items():
        opt = kt.Optimizer(loss, **settings)
        found[name] = opt.step(p, opt.init(p, x, key=key), x)[0]
    influence = kt.influence(loss, p, [x], mode="exact")
    exact, fitted = kt.ggn(loss, p, [x]), influence.curvature
    posterior = kt.laplace(loss, p, [x], mode="exact").tune()
    found["scores"] = influence.scores(x, [x, x], checkpoints=folder)
    # Only one host has lost a file, and both must score that batch again.
    if jax.process_index():
        (folder / "scores-0-1.npz").unlink()
    found["resumed"] = influence.scores(x, [x, x], checkpoints=folder)
    found["top_k"] = influence.top_k(x, [x], 2).scores
    found["self_influence"] = influence.self_influence([x])
    found["eigenvalues"] = exact.top_eigenvalues(1), fitted.top_eigenvalues(2)
    found["eigenvector"] = jnp.abs(fitted.top_eigenpairs(1)[1][0]["head"])
    found["solve"] = exact.solve(p, 1.0, preconditioner=fitted)
    found["scipy"] = [op.as_scipy() @ np.ones(op.size) for op in (exact, fitted)]
    found["estimates"] = exact.estimate_trace(key, 2), fitted.logdet(0.1), fitted.to_dense()
    found["posterior"] = posterior.predict(model, x), posterior.log_marginal_likelihood()
    assert kt.find_non_finite(loss, p, faulty).what == "input"
    assert "['w']" in str(kt.explain(loss, p, x))
    return found


def main(port, number, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(number), coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )  # fmt: skip
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices(), "data")
    params = {"w": rng.normal(size=(32, 34)) / 6, "head": rng.normal(size=(34, 2)) / 6}
    x = rng.normal(size=(8, 32))
    arguments = params, x, np.where(np.arange(8)[:, None] == 5, np.nan, x)

    def shared(a):
        return jax.make_array_from_callback(a.shape, NamedSharding(mesh, P("data")), a.__getitem__)

    def whole(a):
        is_local = getattr(a, "is_fully_addressable", True)
        return a if is_local else multihost_utils.process_allgather(a, tiled=True)

    own = pathlib.Path(folder, number)
    found = jax.tree.map(whole, results(*jax.tree.map(shared, arguments), own / "shared"))
    assert_close(found, results(*arguments, own / "alone"), 1e-5)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
