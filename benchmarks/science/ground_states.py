"""Races the NetKet driver's defaults against NetKet's `VMC_SR` at its best of a sweep.

NetKet takes a fixed number of steps with each setting and seed 0, and then with the best one for
each seed. Ours runs until it has that energy. Energies are exact sums, which stop the clock.
"""

import argparse
import time
from typing import Any

import jax
import netket as nk
import numpy as np
import optax
import scipy.sparse.linalg

from benchmarks.science.lattices import LATTICES, Lattice
from kfac_tags.integrations.netket import VMC

PERIOD, PATIENCE = 10, 4  # steps between our energies, and our most steps in NetKet's
EXACT = 1e-12  # a smaller relative error counts as this one
RATES = (0.005, 0.015, 0.04, 0.1)
SHIFTS_AND_MOMENTA = ((1e-4, 0.8), (1e-3, 0.8), (1e-4, None), (1e-6, None))


class Race:
    def __init__(self, lattice: Lattice) -> None:
        self.lattice, self.matrix = lattice, lattice.hamiltonian.to_sparse()
        self.exact = scipy.sparse.linalg.eigsh(self.matrix, 1, which="SA")[0][0]

    def state(self, seed: int) -> Any:
        _, sampler, model, _ = self.lattice
        return nk.vqs.MCState(
            sampler, model, n_samples=512, n_discard_per_chain=1, seed=seed, sampler_seed=seed
        )

    def error(self, state: Any) -> float:
        psi = np.asarray(state.to_array())
        found = 1 - (psi.conj() @ (self.matrix @ psi)).real / self.exact
        return max(float(np.nan_to_num(found, nan=np.inf)), EXACT)

    def theirs(self, seed: int, rate: float, shift: float, momentum: Any) -> tuple[float, float]:
        """The relative error and the seconds, with a rate that falls to a fifth."""
        (hamiltonian, *_, steps), state = self.lattice, self.state(seed)
        start, tx = time.perf_counter(), optax.sgd(optax.linear_schedule(rate, rate / 5, steps))
        # On a CPU, the whole Jacobian is a little faster than NetKet's default.
        settings = {"diag_shift": shift, "momentum": momentum, "on_the_fly": False}
        settings["mode"] = "real"  # as all these states are; it would take fermions to be complex
        driver = nk.driver.VMC_SR(hamiltonian, tx, variational_state=state, **settings)
        driver.run(steps, show_progress=False)
        jax.block_until_ready(state.parameters)
        seconds = time.perf_counter() - start
        return self.error(state), seconds

    def best_settings(self) -> tuple[Any, ...]:
        """Sweeps the rate, and then the diagonal shift and the momentum at the best rate."""
        first: list[tuple[Any, ...]] = [(rate, *SHIFTS_AND_MOMENTA[0]) for rate in RATES]
        swept = {settings: self.theirs(0, *settings)[0] for settings in first}
        rate = min(swept, key=swept.__getitem__)[0]
        swept |= {(rate, *rest): self.theirs(0, rate, *rest)[0] for rest in SHIFTS_AND_MOMENTA[1:]}
        return min(swept, key=swept.__getitem__)

    def ours(self, seed: int, target: float) -> tuple[float, float, int]:
        """The relative error, the seconds and the steps at which it first reaches `target`."""
        state, start, seconds = self.state(seed), time.perf_counter(), 0.0
        driver, error = VMC(self.lattice.hamiltonian, variational_state=state), np.inf
        while error > target and driver.step_count < PATIENCE * self.lattice.steps:
            driver.run(PERIOD, show_progress=False)
            jax.block_until_ready(state.parameters)
            seconds += time.perf_counter() - start
            error, start = self.error(state), time.perf_counter()
        return error, seconds, driver.step_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LATTICES, default=list(LATTICES))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print("| Model | Settings | Seed | Its error | Its seconds | Ours | Our steps | Our seconds |")
    for name in args.only:
        race = Race(LATTICES[name]())
        settings = race.best_settings()
        for seed in range(1, args.seeds + 1):
            jax.clear_caches()
            target, theirs = race.theirs(seed, *settings)
            jax.clear_caches()
            error, seconds, steps = race.ours(seed, target)
            cells = f"{target:.1e} | {theirs:.1f} | {error:.1e} | {steps} | {seconds:.1f}"
            print(f"| {name} | {settings} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
