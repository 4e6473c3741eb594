"""Races the NetKet driver's defaults against NetKet's tuned `VMC_SR` on a J1-J2 chain.

NetKet takes a fixed number of steps with each setting, and then with the best one for each seed.
Ours runs until it has that energy. Energies are exact sums, which stop the clock.
"""

import argparse
import time
from typing import Any

import flax.linen as nn
import jax
import netket as nk
import numpy as np
import optax
import scipy.sparse.linalg
from jax import Array

from kfac_tags.integrations.netket import VMC

SPINS, FRUSTRATION, WIDTH, STEPS, PERIOD = 16, 0.3, 224, 150, 10
# The rate, the diagonal shift and the momentum.
SETTINGS = [(rate, 1e-4, 0.8) for rate in (0.005, 0.015, 0.04, 0.1)] + [(0.015, 1e-3, 0.8)]


class Network(nn.Module):
    """A positive amplitude with 54,433 parameters. The Hamiltonian holds Marshall's signs."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.gelu(nn.Dense(WIDTH, param_dtype=float)(x))
        return nn.Dense(1, param_dtype=float)(x)[..., 0]


class Chain:
    def __init__(self) -> None:
        self.graph = nk.graph.Chain(SPINS, max_neighbor_order=2)
        self.hilbert = nk.hilbert.Spin(1 / 2, SPINS, total_sz=0)
        self.hamiltonian = nk.operator.Heisenberg(
            self.hilbert, self.graph, J=[1, FRUSTRATION], sign_rule=[True, False]
        ).to_jax_operator()
        self.matrix = self.hamiltonian.to_sparse()
        self.exact = scipy.sparse.linalg.eigsh(self.matrix, 1, which="SA")[0][0]

    def state(self, seed: int) -> Any:
        sampler = nk.sampler.MetropolisExchange(self.hilbert, graph=self.graph, n_chains=512)
        return nk.vqs.MCState(
            sampler, Network(), n_samples=512, n_discard_per_chain=1, seed=seed, sampler_seed=seed
        )

    def error(self, state: Any) -> float:
        psi = np.asarray(state.to_array())
        return float(np.nan_to_num(1 - psi @ (self.matrix @ psi) / self.exact, nan=np.inf))

    def theirs(self, seed: int, rate: float, shift: float, momentum: float) -> tuple[float, float]:
        """The relative error and the seconds, with a rate that falls to a fifth."""
        state, start = self.state(seed), _cold_start()
        tx = optax.sgd(optax.linear_schedule(rate, rate / 5, STEPS))
        # On a CPU, the whole Jacobian is a little faster than NetKet's default.
        settings = {"diag_shift": shift, "momentum": momentum, "on_the_fly": False}
        driver = nk.driver.VMC_SR(self.hamiltonian, tx, variational_state=state, **settings)
        driver.run(STEPS, show_progress=False)
        jax.block_until_ready(state.parameters)
        seconds = time.perf_counter() - start
        return self.error(state), seconds

    def ours(self, seed: int, target: float) -> tuple[float, float, int]:
        """The relative error, the seconds and the steps at which it first reaches `target`."""
        state, start, seconds = self.state(seed), _cold_start(), 0.0
        driver, error = VMC(self.hamiltonian, variational_state=state), np.inf
        while error > target and driver.step_count < 4 * STEPS:
            driver.run(PERIOD, show_progress=False)
            jax.block_until_ready(state.parameters)
            seconds += time.perf_counter() - start
            error, start = self.error(state), time.perf_counter()
        return error, seconds, driver.step_count


def _cold_start() -> float:
    jax.clear_caches()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args, chain, swept = parser.parse_args(), Chain(), {}
    for setting in SETTINGS:
        swept[setting] = chain.theirs(0, *setting)
        print("sweep", setting, swept[setting], flush=True)
    for seed in range(1, args.seeds + 1):
        target, their_seconds = chain.theirs(seed, *min(swept, key=swept.__getitem__))
        error, seconds, steps = chain.ours(seed, target)
        cells = f"{target:.1e} | {their_seconds:.0f} | {error:.1e} | {steps} | {seconds:.0f}"
        print(f"| {seed} | {cells} | {their_seconds / seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
