"""Lattice models and networks from NetKet's usual problems, small enough for exact energies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import netket as nk
from jax import Array


class Lattice(NamedTuple):
    hamiltonian: Any
    sampler: Any
    model: nn.Module
    steps: int  # of NetKet's runs


class Perceptron(nn.Module):
    """A positive amplitude. The Hamiltonian holds Marshall's signs."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.gelu(nn.Dense(self.width, param_dtype=float)(x))
        return nn.Dense(1, param_dtype=float)(x)[..., 0]


def _ising() -> Lattice:
    graph, hilbert = nk.graph.Chain(12), nk.hilbert.Spin(1 / 2, 12)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=512)
    return Lattice(
        nk.operator.IsingJax(hilbert, graph, h=1.0), sampler, nk.models.RBM(alpha=2), 200
    )


def _spins(graph: Any, model: nn.Module, steps: int, **couplings: Any) -> Lattice:
    hilbert = nk.hilbert.Spin(1 / 2, graph.n_nodes, total_sz=0)
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=graph, n_chains=512)
    hamiltonian = nk.operator.Heisenberg(hilbert, graph, **couplings).to_jax_operator()
    return Lattice(hamiltonian, sampler, model, steps)


def _symmetric() -> Lattice:
    graph = nk.graph.Chain(8)
    return _spins(graph, nk.models.RBMSymm(graph.translation_group(), alpha=4), 100)


def _frustrated() -> Lattice:
    graph = nk.graph.Chain(16, max_neighbor_order=2)
    return _spins(graph, Perceptron(96), 150, J=[1, 0.3], sign_rule=[True, False])


def _fermions() -> Lattice:
    """Spinless fermions that hop, and repel their neighbours."""
    graph = nk.graph.Chain(10)
    hilbert, f = nk.hilbert.SpinOrbitalFermions(10, n_fermions=5), nk.operator.fermion
    terms = (
        2 * f.number(hilbert, i) @ f.number(hilbert, j)
        - f.create(hilbert, i) @ f.destroy(hilbert, j)
        - f.create(hilbert, j) @ f.destroy(hilbert, i)
        for i, j in graph.edges()
    )
    sampler = nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=512)
    model = nk.models.MultiSlater2nd(hilbert, n_determinants=4, param_dtype=float)
    hamiltonian: Any = sum(terms)
    # Both sides get NetKet's faster form for a fixed number of particles.
    return Lattice(hamiltonian.to_jax_operator().collect(), sampler, model, 100)


LATTICES: dict[str, Callable[[], Lattice]] = {
    "ising": _ising,
    "symmetric": _symmetric,
    "frustrated": _frustrated,
    "fermions": _fermions,
    # No default may be chosen on this one.
    "square": lambda: _spins(nk.graph.Square(4), nk.models.RBM(alpha=2), 150),
}
