"""Shaken copper clusters, labelled by ASE's effective-medium theory, as padded jraph batches."""

from collections.abc import Iterator, Sequence

import jraph
import numpy as np
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron

CUTOFF = 5.5  # Å; the labels depend on neighbours about this far away
MOST_ATOMS, BATCH = 8, 8
ENERGY_PER_ATOM = 1.4  # eV, about that of these clusters


def cluster(rng: np.random.Generator, shaking: float) -> jraph.GraphsTuple:
    """Five to eight atoms of an icosahedron, each moved by `shaking` Å along each axis."""
    whole = Icosahedron("Cu", 2, latticeconstant=3.45)
    corner = rng.normal(size=3)
    nearest = np.argsort(np.linalg.norm(whole.positions - whole.positions[0] - corner, axis=1))
    atoms = whole[nearest[: rng.integers(5, MOST_ATOMS + 1)]]
    atoms.positions += shaking * rng.normal(size=(len(atoms), 3))
    atoms.calc = EMT()
    senders, receivers = np.nonzero(
        (atoms.get_all_distances() < CUTOFF) ^ np.eye(len(atoms), dtype=bool)
    )
    return jraph.GraphsTuple(
        nodes={"places": atoms.positions, "forces": atoms.get_forces()},
        edges=None,
        senders=senders,
        receivers=receivers,
        globals=np.array([atoms.get_potential_energy() - ENERGY_PER_ATOM * len(atoms)]),
        n_node=np.array([len(atoms)]),
        n_edge=np.array([len(senders)]),
    )


def batch(graphs: Sequence[jraph.GraphsTuple]) -> jraph.GraphsTuple:
    """Up to `BATCH` graphs, and one more that pads them to a fixed shape."""
    nodes = BATCH * MOST_ATOMS
    return jraph.pad_with_graphs(
        jraph.batch_np(graphs), nodes + 1, nodes * (MOST_ATOMS - 1), BATCH + 1
    )


def in_order(graphs: Sequence[jraph.GraphsTuple]) -> list[jraph.GraphsTuple]:
    return [batch(graphs[i : i + BATCH]) for i in range(0, len(graphs), BATCH)]


def shuffled(graphs: Sequence[jraph.GraphsTuple], seed: int) -> Iterator[jraph.GraphsTuple]:
    rng = np.random.default_rng(seed)
    while True:
        yield from in_order([graphs[i] for i in rng.permutation(len(graphs))])
