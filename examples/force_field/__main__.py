"""Trains a force field, gives its forces error bars, picks new structures and finds bad labels."""

import argparse
import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jraph
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import kfac_tags as kt
from examples.force_field import model, structures
from examples.force_field.structures import BATCH

Graphs = Sequence[jraph.GraphsTuple]
SHAKING, HOTTEST = 0.1, 0.22  # Å, in the training set and in the pool of candidates
PLANTED, PICKED = 6, 16
SPRING = kt.Optimizer(model.loss, rule="spring")


def train(graphs: Graphs, steps: int, seed: int, opt: kt.Optimizer = SPRING) -> Any:
    params = model.init(seed)
    state = opt.init(params, structures.batch(graphs[:BATCH]), key=jax.random.key(seed))
    for batch in tqdm(itertools.islice(structures.shuffled(graphs, seed), steps), "train", steps):
        params, state, _ = opt.step(params, state, batch)
    return params


def of_atoms(function: Callable[[Any], Any], graphs: Graphs) -> np.ndarray:
    """A function of batches that gives [atom, 3], on the real atoms of all `graphs`."""
    batches = structures.in_order(graphs)
    return np.vstack([function(b)[np.asarray(jraph.get_node_padding_mask(b))] for b in batches])


def errors(params: Any, graphs: Graphs) -> np.ndarray:
    forces = jax.jit(model.forces)
    return of_atoms(lambda batch: forces(params, batch) - batch.nodes["forces"], graphs)


def variances(posterior: kt.Posterior, graphs: Graphs) -> np.ndarray:
    return of_atoms(lambda batch: posterior.predict(model.forces, batch).variance, graphs)


def by_graph(values: np.ndarray, graphs: Graphs) -> np.ndarray:
    """The largest of each graph's `values` [atom, 3]."""
    starts = np.cumsum([0, *(graph.n_node[0] for graph in graphs[:-1])])
    return np.maximum.reduceat(values.max(1), starts)


def pick(posterior: kt.Posterior, pool: Graphs) -> list[int]:
    """The least certain structures. Each half is chosen as if the one before had been labelled."""
    first = np.argsort(-by_graph(variances(posterior, pool), pool))[: PICKED // 2].tolist()
    posterior = posterior.update(structures.in_order([pool[i] for i in first]))
    order = np.argsort(-by_graph(variances(posterior, pool), pool)).tolist()
    return [*first, *(i for i in order if i not in first)][:PICKED]


def suspects(graphs: Graphs, steps: int, seed: int) -> np.ndarray:
    """Spoils the forces of the first few `graphs`, trains, and ranks all by self-influence."""
    wrong = [g._replace(nodes=g.nodes | {"forces": 0.7 * g.nodes["forces"]}) for g in graphs]
    graphs = [*wrong[:PLANTED], *graphs[PLANTED:]]
    # Exact steps would fit the bad labels too, and so hide them.
    params = train(graphs, steps, seed, kt.Optimizer(model.loss, total_steps=steps))
    batches = structures.in_order(graphs)
    scores = kt.influence(model.loss, params, batches).self_influence(batches)
    return np.argsort(-scores.reshape(-1, BATCH + 1)[:, :BATCH].ravel())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.force_field", description=__doc__)
    parser.add_argument("--structures", type=int, default=128)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", type=pathlib.Path, default="out/force_field.png")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)  # the labels pin some weights to six digits
    rng, count = np.random.default_rng(args.seed), args.structures
    known, held_out = ([structures.cluster(rng, SHAKING) for _ in range(count)] for _ in range(2))
    pool, hot = (
        [structures.cluster(rng, rng.uniform(SHAKING, HOTTEST)) for _ in range(count)]
        for _ in range(2)
    )

    params = train(known, args.steps, args.seed)
    # Energies and forces have different units, so each gets a noise of its own. The last layer
    # suffices to find those, but only the whole network knows how little it knows.
    batches = structures.in_order(known)
    head = kt.laplace(model.loss, params, batches, noise=(0.01, 0.01), subset="head").tune()
    noise = np.asarray(head.noise)
    posterior = kt.laplace(model.loss, params, batches, noise=tuple(noise)).tune(noise=False)
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    print(f"noise: {noise[0]:.4f} eV, {noise[1]:.4f} eV/Å")
    for name, graphs in (("shaken harder", hot), ("held out", held_out)):
        found, bars = (
            abs(errors(params, graphs)),
            np.sqrt(variances(posterior, graphs) + noise[1] ** 2),
        )
        covered, size = (found < 1.645 * bars).mean(), np.sqrt((found**2).mean())
        print(f"{name}: forces are off by {size:.4f} eV/Å, and 90% intervals cover {covered:.0%}")
        axes.loglog(by_graph(bars, graphs), by_graph(found, graphs), ".", label=name)
    axes.set(xlabel="a structure's largest error bar, eV/Å", ylabel="its largest error, eV/Å")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)

    for name, chosen in (("picked", pick(posterior, pool)), ("random", range(PICKED))):
        again = train([*known, *(pool[i] for i in chosen)], args.steps, args.seed)
        size = np.sqrt((errors(again, hot) ** 2).mean())
        print(
            f"with {PICKED} {name} structures more, those shaken harder are off by {size:.4f} eV/Å"
        )
    caught = (suspects(known, 8 * args.steps, args.seed)[:PLANTED] < PLANTED).sum()
    print(f"the {PLANTED} highest self-influences hold {caught} of the {PLANTED} bad labels")
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
