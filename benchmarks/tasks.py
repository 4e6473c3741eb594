"""The tasks that optimizers race on, each with its tuned baselines."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import kfac_tags as kt
from examples import autoencoder, data, models, race, transformer


class Baseline(NamedTuple):
    make: Callable[[float], optax.GradientTransformation]
    batch: int
    rate: float  # the best of its sweep
    sweep: tuple[float, ...]
    steps: int  # of each run in the sweep: about as many as the race leaves time for


class Task(NamedTuple):
    loss: race.Loss
    init: Callable[[int], Any]  # takes a seed
    batches: Callable[[int, int], Iterator[Any]]  # takes a size and a seed
    measure: Callable[[Any], float]  # lower is better
    held_out: Callable[[Any], float]
    label: str
    kfac_batch: int
    baselines: dict[str, Baseline]


def _muon(rate: float) -> optax.GradientTransformation:
    """As its authors advise, embeddings and the head are left to Adam."""

    def axes(path: Any, leaf: Any) -> Any:
        outer = getattr(path[0], "key", None) in ("embedding", "position", "head")
        return None if outer or leaf.ndim != 2 else optax.contrib.MuonDimensionNumbers()

    return optax.contrib.muon(
        rate,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )


def _autoencoder() -> Task:
    x, rest = np.split(data.digits()[0], [4500])
    return Task(
        autoencoder.loss,
        models.init_autoencoder,
        lambda size, seed: (x[rows] for rows in data.shuffled(len(x), size, seed)),
        lambda params: autoencoder.error(params, x),
        lambda params: autoencoder.error(params, rest),
        "squared error per training image",
        autoencoder.KFAC_BATCH,
        {
            "Adam": Baseline(optax.adam, 256, 6e-3, (2e-3, 4e-3, 6e-3, 9e-3, 1.4e-2), 3200),
            "Muon": Baseline(_muon, 500, 2e-2, (2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2), 260),
        },
    )


def _transformer() -> Task:
    train, rest = data.text()
    windows, loss = next(data.windows(rest, 128, transformer.LENGTH)), jax.jit(transformer.loss)

    def held_out(params: Any) -> float:
        return float(loss(params, windows))

    size = transformer.BATCH
    return Task(
        transformer.loss,
        models.init_transformer,
        lambda size, seed: data.windows(train, size, transformer.LENGTH, seed),
        held_out,
        held_out,
        "held-out loss, nats per byte",
        size,
        {
            "AdamW": Baseline(optax.adamw, size, 4e-3, (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2), 500),
            "Muon": Baseline(_muon, size, 1.6e-2, (2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2), 420),
        },
    )


def _convnet() -> Task:
    pixels, labels = data.digits()
    x, logits = pixels.reshape(-1, 28, 28, 1), jax.jit(models.convnet)

    def mistakes(params: Any) -> float:
        return float(100 * (logits(params, x[4000:]).argmax(-1) != labels[4000:]).mean())

    return Task(
        lambda params, b: kt.softmax_cross_entropy(models.convnet(params, b[0]), b[1]).mean(),
        lambda seed: models.init_convnet(seed, (1, 32, 64, 64, 128)),
        lambda size, seed: ((x[rows], labels[rows]) for rows in data.shuffled(4000, size, seed)),
        mistakes,
        mistakes,
        "held-out error, %",
        64,
        {"Adam": Baseline(optax.adam, 64, 2e-2, (2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2), 600)},
    )


TASKS = {"autoencoder": _autoencoder, "transformer": _transformer, "convnet": _convnet}
