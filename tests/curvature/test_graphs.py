"""Losses of energies and forces on padded graphs, against dense Jacobians of each molecule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, gauss_newton

pytestmark = pytest.mark.usefixtures("x64")


def graphs(seed, sizes, nodes=9):
    """Rings of atoms in jraph's layout: the last graph pads the batch."""
    rng, starts = np.random.default_rng(seed), np.cumsum([0, *sizes])
    counts = np.array([*sizes, nodes - sum(sizes), *[0] * (3 - len(sizes))])
    rings = [start + np.roll(np.arange(n), 1) for start, n in zip(starts, counts)]
    return {
        "places": rng.normal(size=(nodes, 3)),
        "counts": counts,
        "real": np.array(len(sizes)),
        "senders": np.r_[np.arange(nodes), nodes - 1],
        "receivers": np.concatenate([*rings, [nodes - 1]]),
        "energies": rng.normal(size=4),
        "atom_forces": rng.normal(size=(nodes, 3)),
    }


def owners(g):
    numbers = jnp.arange(len(g["counts"]))
    return jnp.repeat(numbers, g["counts"], total_repeat_length=len(g["places"]))


def outputs(p, g):
    def energies(places):
        messages = jnp.tanh((places[g["senders"]] - places[g["receivers"]]) @ p["w"])
        h = jnp.sin(jax.ops.segment_sum(messages, g["receivers"], len(places)))
        return jax.ops.segment_sum(h @ p["v"], owners(g), len(g["counts"]))

    return energies(g["places"]), -jax.grad(lambda x: energies(x).sum())(g["places"])


def masks(g):
    return jnp.arange(len(g["counts"])) < g["real"], (owners(g) < g["real"])[:, None]


def terms(out, g):
    pairs = zip(masks(g), out, (g["energies"], g["atom_forces"]))
    return [jnp.where(mask, (a - b) ** 2, 0) for mask, a, b in pairs]


# Each gives the loss from the sums of its two terms, of their masks, and of their lengths.
REDUCTIONS = {
    "sum": lambda sums, reals, lengths: sums[0] + 3 * sums[1],
    "mean": lambda sums, reals, lengths: sums[0] / lengths[0] + sums[1] / lengths[1],
    "masked": lambda sums, reals, lengths: sums[0] / reals[0] + sums[1] / reals[1],
}


def totals(out, g):
    errors = terms(out, g)
    return [a.sum() for a in errors], [m.sum() for m in masks(g)], [len(a) for a in errors]


def loss_of(name):
    return lambda p, g: REDUCTIONS[name](*totals(outputs(p, g), g))


def curvature(name, params, loader):
    def outer(outs):
        return REDUCTIONS[name](*jax.tree.map(lambda *a: sum(a), *map(totals, outs, loader)))

    return gauss_newton(lambda p: [outputs(p, g) for g in loader], outer, params)


def rows(params, loader):
    """The Jacobians of the real energies and of the real forces."""
    flat, unravel = ravel_pytree(params)
    jacobian = jax.jit(jax.jacfwd(lambda a, g: outputs(unravel(a), g)))
    each = [[a[mask.ravel()] for a, mask in zip(jacobian(flat, g), masks(g))] for g in loader]
    return [np.concatenate(term).reshape(-1, flat.size) for term in zip(*each)]


LOADER = [graphs(0, [3, 4]), graphs(1, [2, 3, 3])]
RAGGED = [graphs(0, [3, 4]), graphs(1, [5, 3, 3], 12)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loader"), [("masked", RAGGED), ("sum", RAGGED), ("mean", LOADER), ("masked", LOADER)]
)
def test_a_loader_of_graphs_has_the_curvature_of_their_union(name, loader):
    params = draw(w=(3, 2), v=(2,))
    found = kt.ggn(loss_of(name), params, loader).to_dense()
    assert_close(found, curvature(name, params, loader))


def test_means_over_other_numbers_of_nodes_are_refused():
    with pytest.raises(ValueError, match=r"test_graphs.py:\d+.*pad the batches"):
        kt.ggn(loss_of("mean"), draw(w=(3, 2), v=(2,)), RAGGED).to_dense()


def test_graphs_are_never_cut():
    with pytest.raises(ValueError, match=r"test_graphs.py:\d+.*batches of fewer graphs"):
        kt.kfac(loss_of("sum"), draw(w=(3, 2), v=(2,)), LOADER, micro_batch_size=2)


@pytest.mark.slow
def test_each_term_has_its_own_noise_whatever_the_loss_divides_it_by():
    params, noise = draw(w=(3, 2), v=(2,)), (0.1, 0.5)
    posterior = kt.laplace(loss_of("masked"), params, LOADER, noise=noise)
    precision = np.eye(8) + sum(j.T @ j / s**2 for j, s in zip(rows(params, LOADER), noise))
    j = rows(params, LOADER[:1])[1]
    variance = posterior.predict(lambda p, g: outputs(p, g)[1], LOADER[0]).variance
    assert_close(variance[:7].ravel(), np.diag(j @ np.linalg.solve(precision, j.T)), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_a_graph_is_an_example_with_its_energy_and_its_forces(name):
    params, loss = draw(w=(3, 2), v=(2,)), loss_of(name)

    def share(p, g, number):
        energies, forces = terms(outputs(p, g), g)
        sums = energies[number], jnp.where(owners(g)[:, None] == number, forces, 0).sum()
        return REDUCTIONS[name](sums, None, (8, 18))

    gradient = jax.jit(lambda *args: ravel_pytree(jax.grad(share)(params, *args))[0])
    each = np.stack([gradient(g, number) for g in LOADER for number in range(4)])
    inverse = np.linalg.inv(curvature(name, params, LOADER) + 0.1 * np.eye(8))
    # A query's loss is its share times the real graphs of its batch, if the loss is a mean.
    queries = each[:4] * (1 if name == "sum" else 2 * 2)
    refined = kt.influence(loss, params, LOADER, damping=0.1).refined(LOADER, tolerance=1e-10)
    assert_close(refined.scores(LOADER[0], LOADER), queries @ inverse @ each.T, 1e-6)
