"""The ground state of a transverse-field Ising chain with NetKet, and no optimizer setting."""

import argparse
import pathlib
from typing import Any

import netket as nk
import numpy as np
from matplotlib.figure import Figure

from kfac_tags.integrations.netket import VMC

SPINS = 12
# The periodic chain at its critical field maps to free fermions.
EXACT = -2 / np.sin(np.pi / (2 * SPINS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--complex", action="store_true", help="give the RBM complex weights")
    parser.add_argument("--rule", choices=["spring", "natural"], default="spring")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", type=pathlib.Path, default="out/spin_chain.png")
    args = parser.parse_args()

    hilbert = nk.hilbert.Spin(1 / 2, SPINS)
    hamiltonian = nk.operator.IsingJax(hilbert, nk.graph.Chain(SPINS), h=1.0)
    state = nk.vqs.MCState(
        nk.sampler.MetropolisLocal(hilbert, n_chains=64),
        nk.models.RBM(alpha=2, param_dtype=complex if args.complex else float),
        n_samples=512,
        seed=args.seed,
        sampler_seed=args.seed,
    )
    matrix, errors = hamiltonian.to_sparse(), {}

    def error() -> float:
        """The relative error of the state's energy, summed over all 4,096 configurations."""
        psi = np.asarray(state.to_array())
        return 1 - np.vdot(psi, matrix @ psi).real / EXACT

    def record(step: int, *_: Any) -> bool:
        if step % 10 == 0:
            errors[step] = error()
        return True

    VMC(hamiltonian, variational_state=state, rule=args.rule).run(args.steps, callback=record)
    errors[args.steps] = error()

    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(list(errors), list(errors.values()))
    axes.set(xlabel="step", ylabel="relative error of the energy")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)
    print(f"relative error {errors[args.steps]:.1e}; wrote {args.plot}")


if __name__ == "__main__":
    main()
