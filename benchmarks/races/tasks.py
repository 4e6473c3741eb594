"""The tasks that optimizers race on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import kfac_tags as kt
from benchmarks.races.baselines import Settings
from examples import autoencoder, data, gpt2, models, race, transformer

TRANSFORMERS: dict[str, dict[str, Any]] = {
    "small": {"blocks": 2, "width": 64},
    "tied": {"blocks": 3, "width": 96, "tied": True},
}


class Plan(NamedTuple):
    """How a baseline runs on a task. The baselines of one task take about equally long."""

    batch: int
    steps: int
    first: Settings  # where its sweep starts


class Task(NamedTuple):
    loss: race.Loss
    init: Callable[[int], Any]  # takes a seed
    batches: Callable[[int, int], Iterator[Any]]  # takes a size and a seed
    measure: Callable[[Any], float]  # lower is better
    label: str
    baselines: dict[str, Plan]


def _autoencoder() -> Task:
    x = data.digits()[0][:4500]
    return Task(
        autoencoder.loss,
        models.init_autoencoder,
        lambda size, seed: (x[rows] for rows in data.shuffled(len(x), size, seed)),
        lambda params: autoencoder.error(params, x),
        "squared error per training image",
        {"AdamW": Plan(256, 800, Settings(4e-3))},
    )


def language(init: Callable[[int], Any], baselines: dict[str, Plan], held_out: int = 256) -> Task:
    train, rest = data.text()
    windows, loss = (
        next(data.windows(rest, held_out, transformer.LENGTH)),
        jax.jit(transformer.loss),
    )
    return Task(
        transformer.loss,
        init,
        lambda size, seed: data.windows(train, size, transformer.LENGTH, seed),
        lambda params: float(loss(params, windows)),
        "held-out loss, nats per byte",
        baselines,
    )


def _transformer() -> Task:
    return language(
        models.init_transformer,
        {
            "AdamW": Plan(32, 280, Settings(4e-3)),
            "Muon": Plan(32, 250, Settings(1e-2)),
            "SOAP": Plan(32, 240, Settings(1e-2)),
        },
    )


def _against_muon(name: str) -> Task:
    init = functools.partial(models.init_transformer, **TRANSFORMERS[name.split("-")[0]])
    return language(init, {"Muon": LENGTHS[name]}, held_out=2048)


def _classification(model: Callable[[Any, Any], jax.Array]) -> race.Loss:
    return lambda params, batch: kt.softmax_cross_entropy(model(params, batch[0]), batch[1]).mean()


def _convnet() -> Task:
    pixels, labels = data.digits()
    x, logits = pixels.reshape(-1, 28, 28, 1), jax.jit(models.convnet)
    return Task(
        _classification(models.convnet),
        lambda seed: models.init_convnet(seed, (1, 32, 64, 64, 128)),
        lambda size, seed: ((x[rows], labels[rows]) for rows in data.shuffled(4000, size, seed)),
        lambda params: float(100 * (logits(params, x[4000:]).argmax(-1) != labels[4000:]).mean()),
        "held-out error, %",
        {"AdamW": Plan(64, 200, Settings(1e-2))},
    )


def _resnet() -> Task:
    """Digits are shifted and made noisy, so that a run does not learn them by heart."""
    pixels, labels = data.digits()
    padded = np.pad(pixels.reshape(-1, 28, 28, 1), [(0, 0), (3, 3), (3, 3), (0, 0)])

    def distorted(rows: np.ndarray, rng: np.random.Generator) -> Any:
        corners = rng.integers(7, size=(len(rows), 2))
        x = np.stack([padded[n, i : i + 28, j : j + 28] for n, (i, j) in zip(rows, corners)])
        return x + 0.5 * rng.standard_normal(x.shape, np.float32), labels[rows]

    def batches(size: int, seed: int) -> Iterator[Any]:
        rng = np.random.default_rng(seed)
        return (distorted(rows, rng) for rows in data.shuffled(4000, size, seed))

    held_out = distorted(np.tile(np.arange(4000, 5000), 3), np.random.default_rng(0))
    loss = _classification(models.resnet)
    compiled = jax.jit(loss)
    return Task(
        loss,
        models.init_resnet,
        batches,
        lambda params: float(compiled(params, held_out)),
        "held-out loss",
        {
            "AdamW": Plan(64, 2400, Settings(0.025, 0.9, 0.03)),
            "Muon": Plan(64, 2200, Settings(0.025, 0.95, 0.1)),
            "SOAP": Plan(64, 2100, Settings(0.016, 0.9, 0.03)),
        },
    )


def _lora() -> Task:
    """Adapters of rank 8 teach distilgpt2 Python. Its own weights ride in the batch."""
    weights, heads, encode, _ = gpt2.load()
    train, rest = (
        np.array(encode(bytes(part[:400_000].astype(np.uint8)).decode(errors="ignore")))
        for part in data.text()
    )

    def loss(adapters: Any, batch: Any) -> jax.Array:
        base, tokens = batch
        logits = gpt2.logits(base, adapters, tokens[:, :-1], heads)
        return kt.softmax_cross_entropy(logits, tokens[:, 1:]).mean()

    held_out, compiled = next(data.windows(rest, 32, 64)), jax.jit(loss)
    return Task(
        loss,
        functools.partial(gpt2.init_adapters, weights),
        lambda size, seed: ((weights, tokens) for tokens in data.windows(train, size, 64, seed)),
        lambda adapters: float(compiled(adapters, (weights, held_out))),
        "held-out loss, nats per token",
        {"AdamW": Plan(2, 100, Settings(4e-3))},
    )


TASKS: dict[str, Callable[[], Task]] = {
    "transformer": _transformer,
    "resnet": _resnet,
    "autoencoder": _autoencoder,
    "convnet": _convnet,
    "lora": _lora,
}
# Muon's plans in a short run, a run of large batches and a long run of each transformer.
LENGTHS = {
    "small-short": Plan(16, 800, Settings(0.016, 0.9, 0.1)),
    "small-large": Plan(64, 650, Settings(0.04, 0.8, 0.1)),
    "small-long": Plan(16, 5200, Settings(0.016, 0.9, 0.1)),
    "tied-short": Plan(16, 800, Settings(0.025, 0.8, 0.1)),
    "tied-large": Plan(64, 650, Settings(0.04, 0.8, 0.1)),
    "tied-long": Plan(16, 5200, Settings(0.025, 0.9, 0.1)),
}
TASKS |= {name: functools.partial(_against_muon, name) for name in LENGTHS}
