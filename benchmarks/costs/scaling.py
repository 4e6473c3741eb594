"""How time and memory grow with the transformer's batch and depth, up to GPT-2's shapes."""

import argparse
import time
from typing import Any

import jax
import numpy as np

import kfac_tags as kt
from benchmarks.costs.contestant import peak_bytes, started
from examples import models

CASES: dict[str, dict[str, Any]] = {
    "4 blocks": {},
    "10 times the batch": {"scale": 10},
    "48 blocks": {"blocks": 48},
}


def growth() -> None:
    print("| Transformer | Optimizer | First step | Step | Peak memory |\n|---|---|---|---|---|")
    for label, options in CASES.items():
        for name in ("adam", "orthogonal", "natural"):
            with started(name, name="transformer", **options) as contestant:
                step = f"{contestant():.2f} s"
                memory = f"{contestant.peak_bytes / 2**20:,.0f} MiB"
                print(
                    f"| {label} | {name} | {contestant.first:.1f} s | {step} | {memory} |",
                    flush=True,
                )


def gpt2() -> None:
    """Two steps with no settings, on 124 million parameters and 256 tokens."""
    params = models.init_transformer(0, 12, width=768, length=1024, vocabulary=50257, tied=True)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = models.transformer(params, tokens[:, :-1], heads=12)
        return kt.softmax_cross_entropy(logits, tokens[:, 1:]).mean()

    tokens = np.random.default_rng(0).integers(50257, size=(2, 129))
    opt, start = kt.Optimizer(loss, strict=True, donate=True), time.perf_counter()
    state = opt.init(params, tokens, key=jax.random.key(0))
    for step in (1, 2):
        params, state, stats = jax.block_until_ready(opt.step(params, state, tokens))
        print(
            f"GPT-2's shapes, step {step}: loss {stats.loss:.2f}, skipped {stats.skipped}, "
            f"{time.perf_counter() - start:.0f} s, peak memory {peak_bytes() / 2**30:.1f} GiB",
            flush=True,
        )
        start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("growth", "gpt2"))
    only = parser.parse_args().only
    if only != "gpt2":
        growth()
    if only != "growth":
        gpt2()


if __name__ == "__main__":
    main()
