"""The NetKet driver. NetKet changes JAX's configuration, so each test is a process of its own."""

import pathlib
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[2]
CHECKS = """
import jax, numpy as np, pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

exact = np.linalg.eigvalsh(hamiltonian.to_dense())[0]
psi = state.to_array()
assert 1 - np.vdot(psi, hamiltonian.to_dense() @ psi).real / exact < 1e-3
assert len(log["Energy"].iters) == len(log["Sx"].iters) == driver.step_count == 100

def first_step(operator, **settings):
    own = nk.vqs.MCState(state.sampler, model, n_samples=64, seed=1, sampler_seed=1)
    own.chunk_size = settings.pop("chunk_size", None)
    return own, VMC(operator, variational_state=own, **settings).compute_loss_and_update()[1]

# The step is NetKet's stochastic reconfiguration, here from its own dense tensor and forces.
settings = dict(learning_rate=0.4, damping=0.04, norm_constraint=None, chunk_size=32)
own, step = first_step(hamiltonian, **settings)
own.chunk_size = None
tensor = nk.optimizer.qgt.QGTJacobianDense(own, holomorphic=True).to_dense()
forces = ravel_pytree(own.expect_and_grad(hamiltonian)[1])[0]
expected = 0.1 * np.linalg.solve(tensor + 0.01 * np.eye(len(forces)), forces)
np.testing.assert_allclose(ravel_pytree(step)[0], expected, atol=1e-8)

# The default rate does not depend on the unit of energy.
steps = [first_step(c * hamiltonian, rule="natural", norm_constraint=None)[1] for c in (1, 1e3)]
np.testing.assert_allclose(*(ravel_pytree(a)[0] for a in steps), atol=1e-8)

class Linear(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jax.numpy.ones(8) / 4)

    def __call__(self, x):
        return x @ self.w[...]

model = Linear()
assert (ravel_pytree(first_step(hamiltonian)[1])[0] != 0).all()

with pytest.raises(TypeError, match="MCState"):
    VMC(hamiltonian, variational_state=nk.vqs.FullSumState(hilbert, nk.models.RBM()))
"""


def test_the_manuals_recipe_finds_the_ground_state_by_stochastic_reconfiguration(tmp_path):
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/wavefunctions.md").read_text(), re.S)
    (tmp_path / "recipe.py").write_text(recipe + CHECKS)
    subprocess.run([sys.executable, tmp_path / "recipe.py"], check=True)


RESUME = """
import json, pathlib, numpy as np
from flax import serialization
from kfac_tags.integrations.netket import _energy_scale
from tests.released_clients import STEPS, drive, netket_driver

folder = pathlib.Path("tests/fixtures/format_3")
stored, tuned = (folder / "driver.mpack").read_bytes(), netket_driver()
# These were the defaults when it was stored.
peak = 0.25 / _energy_scale(tuned.hamiltonian)
settings = {"momentum": 0.8, "damping": 2e-4, "norm_constraint": 0.05}
driver = netket_driver(learning_rate=lambda step: peak / (1 + step / 150), **settings)
driver = serialization.from_bytes(driver, stored)
assert driver.step_count == STEPS
expected = json.loads((folder / "netket.json").read_text())["netket"]
np.testing.assert_allclose(drive(driver), expected, atol=1e-6)

tuned = serialization.from_bytes(tuned, stored)
tuned.run(100, show_progress=False)
psi, matrix = tuned.state.to_array(), tuned.hamiltonian.to_dense()
np.testing.assert_allclose(psi @ matrix @ psi, np.linalg.eigvalsh(matrix)[0], rtol=1e-3)
"""


def test_a_stored_driver_goes_on_as_it_did_when_it_was_released():
    subprocess.run([sys.executable, "-c", RESUME], check=True, cwd=ROOT)


def test_it_works_wherever_netkets_own_driver_does():
    subprocess.run(
        [sys.executable, "-m", "tests.integrations.netket_promise"], check=True, cwd=ROOT
    )
