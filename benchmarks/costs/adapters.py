"""The peak memory of LoRA steps on distilgpt2, each contestant in a process of its own."""

import argparse
import subprocess
import sys
from typing import Any

import jax
import numpy as np
import optax

import kfac_tags as kt
from benchmarks.costs.contestant import peak_bytes
from examples import gpt2

CONTESTANTS = {"AdamW": None, "total_steps": {"total_steps": 100}, "self-tuned": {}}


def run(settings: Any, frozen: bool) -> None:
    """The base model is an argument of its own, or else a `frozen` part of the parameters."""
    weights, heads, *_ = gpt2.load()
    adapters, tokens = gpt2.init_adapters(weights, 0), np.arange(130).reshape(2, 65)
    params, base = ({"base": weights, "own": adapters}, None) if frozen else (adapters, weights)

    def loss(params: Any, base: Any, tokens: Any) -> jax.Array:
        both = (params["base"], params["own"]) if frozen else (base, params)
        logits = gpt2.logits(both[0], both[1], tokens[:, :-1], heads)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tx = optax.adamw(1e-3)

    @jax.jit
    def adamw(params: Any, state: Any, *args: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, *args), state, params)
        return optax.apply_updates(params, updates), state

    step: Any = adamw
    if settings is None:
        state = tx.init(params)
    else:
        opt = kt.Optimizer(loss, frozen="base" if frozen else (), **settings)
        step, state = opt.step, opt.init(params, base, tokens, key=jax.random.key(0))
    for _ in range(3):
        params, state, *_ = jax.block_until_ready(step(params, state, base, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", nargs="?", choices=CONTESTANTS)
    parser.add_argument("--frozen", action="store_true")
    args = parser.parse_args()
    if args.contestant:
        run(CONTESTANTS[args.contestant], args.frozen)
        print(peak_bytes())
        return
    for words in (["AdamW"], ["total_steps"], ["total_steps", "--frozen"], ["self-tuned"]):
        found = subprocess.check_output([sys.executable, "-m", "benchmarks.costs.adapters", *words])
        print(f"{' '.join(words)}: {int(found) / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
