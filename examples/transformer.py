"""Trains a byte-level language model on Python's library: K-FAC, then AdamW for as long."""

import argparse
import functools
import math
import pathlib
import sys

import jax
import optax
from matplotlib.figure import Figure

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import kfac_tags as kt
from examples import data, models, race
from examples.checkpoints import Checkpoints

BATCH, LENGTH, ADAMW_RATE = 32, 64, 6.3e-3  # the rate is from benchmarks/sweeps


def loss(params: models.Params, tokens: jax.Array) -> jax.Array:
    logits = models.transformer(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="K-FAC's `total_steps`")
    parser.add_argument("--seconds", type=float, help="run the self-tuned optimizer for so long")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--plot", type=pathlib.Path, default="out/transformer.png")
    parser.add_argument("--checkpoints", type=pathlib.Path, help="a folder to save to and resume")
    args = parser.parse_args()

    train, rest = data.text()
    held_out = next(data.windows(rest, 128, LENGTH))
    evaluate = functools.partial(jax.jit(loss), tokens=held_out)
    print(kt.explain(loss, models.init_transformer(0, args.blocks), held_out[:BATCH]))

    def run(name: str, trainer: race.Trainer, seconds: float, steps: int | None) -> race.Run:
        params = models.init_transformer(0, args.blocks)
        batches = data.windows(train, BATCH, LENGTH)
        given = {key: getattr(args, key) for key in ("steps", "seconds", "blocks")}
        saved = args.checkpoints and Checkpoints(
            args.checkpoints / name, example="transformer", **given
        )
        return race.train(
            name, trainer, params, batches, seconds, evaluate, 25, saved, total_steps=steps
        )

    steps = None if args.seconds else args.steps
    ours = run("K-FAC", race.kfac(loss, total_steps=steps), args.seconds or math.inf, steps)
    adamw = race.scheduled(loss, optax.adamw(ADAMW_RATE, 0.7, 0.99))
    runs = [ours, run("AdamW", adamw, args.seconds or ours.seconds[-1], None)]
    for found in runs:
        print(f"{found.name}: held-out loss {found.values[-1]:.3f} after {found.steps[-1]} steps")

    figure = Figure(figsize=(9, 4), layout="constrained")
    by_time, by_step = figure.subplots(1, 2)
    race.plot_curves(by_time, by_step, runs, "held-out loss, nats per byte")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
