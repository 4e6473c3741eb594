"""A force field in the manner of MACE (Batatia et al., 2022), written with e3nn-jax and jraph."""

from typing import Any

import e3nn_jax as e3nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax import Array

from examples import models
from examples.force_field.structures import BATCH, CUTOFF

BASIS, CHANNELS, WIDTH, DEGREE = 8, 8, 24, 2


def init(seed: int) -> Any:
    rng = np.random.default_rng(seed)
    params = {
        "radial": models.layer(rng, BASIS, CHANNELS * (DEGREE + 1))["w"],
        "hidden": models.layer(rng, CHANNELS * (DEGREE + 1), WIDTH),
        "mixing": models.layer(rng, WIDTH, WIDTH),
        "head": models.layer(rng, WIDTH, 1, gain=0.1),
    }
    return jax.tree.map(lambda a: jnp.asarray(a, float), params)


def _energies(params: Any, graphs: jraph.GraphsTuple, places: Array) -> Array:
    bonds = places[graphs.senders] - places[graphs.receivers]
    bonds = jnp.where(jraph.get_edge_padding_mask(graphs)[:, None], bonds, CUTOFF)
    lengths = jnp.linalg.norm(bonds, axis=1) / CUTOFF
    basis = e3nn.bessel(lengths, BASIS) * e3nn.poly_envelope(5, 2)(lengths)[:, None]
    radial = (basis @ params["radial"]).reshape(len(bonds), DEGREE + 1, CHANNELS)
    harmonics = e3nn.spherical_harmonics(e3nn.s2_irreps(DEGREE), bonds, True).chunks

    # Each atom's density of neighbours, by degree. Its squared lengths do not turn with the atoms.
    densities = [
        jraph.segment_sum(radial[:, i, :, None] * y, graphs.receivers, len(places)) / 6
        for i, y in enumerate(harmonics)
    ]
    h = jnp.concatenate([densities[0][..., 0], *((a**2).mean(2) for a in densities[1:])], 1)
    for name in ("hidden", "mixing"):
        h = jax.nn.silu(h @ params[name]["w"] + params[name]["b"])
    atoms = (h @ params["head"]["w"] + params["head"]["b"])[:, 0]
    count = len(graphs.n_node)
    owners = jnp.repeat(jnp.arange(count), graphs.n_node, total_repeat_length=len(places))
    return jraph.segment_sum(atoms, owners, count)


def predict(params: Any, graphs: jraph.GraphsTuple) -> tuple[Array, Array]:
    """The energies [graph] in eV, and the forces [atom, 3] in eV/Å."""
    energies, pull = jax.vjp(lambda at: _energies(params, graphs, at), graphs.nodes["places"])
    return energies, pull(-jnp.ones_like(energies))[0]


def forces(params: Any, graphs: jraph.GraphsTuple) -> Array:
    return predict(params, graphs)[1]


def loss(params: Any, graphs: jraph.GraphsTuple) -> Array:
    energies, found = predict(params, graphs)
    of_graphs = jraph.get_graph_padding_mask(graphs) * (energies - graphs.globals) ** 2
    of_atoms = jraph.get_node_padding_mask(graphs)[:, None] * (found - graphs.nodes["forces"]) ** 2
    return (of_graphs.sum() + of_atoms.sum()) / BATCH
