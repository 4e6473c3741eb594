"""Fine-tunes all weights of a pretrained model with no setting, beside AdamW at several rates.

distilgpt2 learns Python's manual, and its loss on Python's licence shows what it forgets. ResNet-18
learns MNIST with a fresh head.
"""

import argparse
import pathlib
import sysconfig
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import kfac_tags as kt
from benchmarks.races import baselines
from examples import data, gpt2, models, race

STEPS = 30


class Job(NamedTuple):
    loss: race.Loss
    params: Any
    batches: Callable[[int], Sequence[Any]]  # takes a seed
    tests: dict[str, Any]  # a batch for each loss that is reported
    rates: tuple[float, ...]  # AdamW's


def distilgpt2() -> Job:
    model = gpt2.load()
    manual = np.random.default_rng(0).permutation(gpt2.passages(model, None, 64))
    licence = gpt2.passages(model, pathlib.Path(sysconfig.get_path("stdlib"), "LICENSE.txt"), 64)

    def loss(weights: Any, tokens: Any) -> Array:
        logits = gpt2.logits(weights, {}, tokens[:, :-1], model.heads)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return Job(
        loss,
        {name: a for name, a in model.weights.items() if not name.endswith(".attn.bias")},
        lambda seed: list(np.random.default_rng(seed).choice(manual[24:], (STEPS, 2), False)),
        {"held out": manual[:24], "unrelated": licence[:16]},
        (5e-5, 1e-4, 2e-4, 4e-4),
    )


def _resnet18(weights: Any, x: Array) -> Array:
    """The logits of timm's ResNet-18, with the batch's own statistics."""

    def unit(convolution: str, norm: str, x: Array, stride: int = 1) -> Array:
        kernel = weights[f"{convolution}.weight"]
        padding, layout = [(kernel.shape[0] // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)
        return (
            jax.nn.standardize(x, (0, 1, 2)) * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]
        )

    x = jnp.pad(jax.nn.relu(unit("conv1", "bn1", x, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
    for at in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        halves = f"{at}.downsample.0.weight" in weights
        h = jax.nn.relu(unit(f"{at}.conv1", f"{at}.bn1", x, 1 + halves))
        x = unit(f"{at}.downsample.0", f"{at}.downsample.1", x, 2) if halves else x
        x = jax.nn.relu(x + unit(f"{at}.conv2", f"{at}.bn2", h))
    return x.mean((1, 2)) @ weights["head"]["w"] + weights["head"]["b"]


def resnet18() -> Job:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights: dict[str, Any] = {
        name: a.transpose(2, 3, 1, 0) if a.ndim == 4 else a
        for name, a in stored.items()
        if name.endswith((".weight", ".bias")) and not name.startswith("fc.")
    }
    pixels, labels = data.digits()

    def batch(rows: np.ndarray) -> Any:
        return np.kron(pixels[rows].reshape(-1, 28, 28, 1), np.ones((2, 2, 3), "f")), labels[rows]

    def loss(weights: Any, batch: Any) -> Array:
        logits = _resnet18(weights, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return Job(
        loss,
        weights | {"head": models.layer(np.random.default_rng(0), 512, 10)},
        lambda seed: [
            batch(r) for r in np.random.default_rng(seed).choice(4000, (STEPS, 32), False)
        ],
        {"held out": batch(np.arange(4000, 5000))},
        (1e-3, 3e-3, 1e-2, 3e-2),
    )


JOBS = {"distilgpt2": distilgpt2, "resnet18": resnet18}


def losses(job: Job, trainer: race.Trainer | None, seed: int) -> str:
    """The losses on the tests after a run of `trainer`, or with None before any, and its time."""
    params, batches = jax.tree.map(jnp.array, job.params), job.batches(seed)
    began = time.perf_counter()
    if trainer is not None:
        state = trainer[0](params, batches[0])
        for i, batch in enumerate(batches):
            params, state = trainer[1](params, state, batch, (i + 0.5) / STEPS)
    jax.block_until_ready(params)
    loss, seconds = jax.jit(job.loss), time.perf_counter() - began
    found = (f"{name} {loss(params, batch):.3f}" for name, batch in job.tests.items())
    return f"{' | '.join(found)} | {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=JOBS)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    job = JOBS[args.model]()
    trainers: dict[str, race.Trainer | None] = {"No training": None}
    for rate in job.rates:
        tx = baselines.adamw(baselines.Settings(rate, decay=0.01))
        trainers[f"AdamW at {rate}"] = race.scheduled(job.loss, tx)
    axes = kt.muon_dimension_numbers(job.loss, job.params, job.batches(args.seed)[0])
    muon = optax.contrib.muon(job.rates[1], consistent_rms=0.2, muon_weight_dimension_numbers=axes)
    trainers[f"Muon at {job.rates[1]}"] = race.scheduled(job.loss, muon)
    trainers["kfac_tags"] = race.kfac(job.loss, total_steps=STEPS)
    for name, trainer in trainers.items():
        print(f"| {name} | {losses(job, trainer, args.seed)} |", flush=True)


if __name__ == "__main__":
    main()
