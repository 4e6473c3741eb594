"""K-FAC and EK-FAC beside curvlinops: the same weights, the product with one vector, the time."""

import argparse
import functools
import itertools
import json
import pathlib
import subprocess
import tempfile
import time
from typing import Any

import jax
import numpy as np
from jax import lax

import kfac_tags as kt
from examples import data

BATCH = 250
# Weights are laid out as in PyTorch, outputs first. Convolutions have stride 2 and no padding.
SHAPES = {
    "mlp": [(512, 784), (512, 512), (10, 512)],
    "convnet": [(32, 1, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3), (10, 256)],
}


def loss(params: Any, batch: Any) -> jax.Array:
    h = batch[0]
    for i, (w, b) in enumerate(zip(params[::2], params[1::2])):
        h = jax.nn.relu(h) if i else h
        if w.ndim == 4:
            h = lax.conv(h, w, (2, 2), "VALID") + b[:, None, None]
        else:
            h = h.reshape(len(h), -1) @ w.T + b
    return kt.softmax_cross_entropy(h, batch[1]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="a Python that has curvlinops")
    parser.add_argument("--epochs", type=int, default=2, help="copies of the 5,000 digits")
    args = parser.parse_args()

    (x, y), rng = data.digits(), np.random.default_rng(0)
    x, y = np.tile(x.reshape(-1, 1, 28, 28), (args.epochs, 1, 1, 1)), np.tile(y, args.epochs)
    batches = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]
    print("| Model | Method | Difference | curvlinops | kfac_tags | Times faster |")
    print("|---|---|---|---|---|---|")
    for (name, shapes), method in itertools.product(SHAPES.items(), (kt.kfac, kt.ekfac)):
        draw: Any = functools.partial(rng.standard_normal, dtype=np.float32)
        params = [
            draw(part) * np.float32(np.prod(s[1:]) ** -0.5) for s in shapes for part in (s, s[0])
        ]
        vector, placed = [draw(a.shape) for a in params], jax.device_put(params)
        jax.clear_caches()
        start = time.perf_counter()
        product = method(loss, placed, batches, mode="exact", keep_zero_rows=True) @ vector
        ours = np.concatenate([np.ravel(a) for a in product])
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            file = pathlib.Path(folder, "problem.npz")
            np.savez(file, *params, x=x, y=y, vector=np.concatenate([a.ravel() for a in vector]))
            script = pathlib.Path(__file__).with_name("operators_peer.py")
            command = [args.peer, str(script), str(file), method.__name__, str(BATCH)]
            their_seconds = json.loads(subprocess.check_output(command, timeout=600))
            theirs = np.load(file.with_suffix(".npy"))
        difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(
            f"| {name} | {method.__name__} | {difference:.0e} | {their_seconds:.1f} s "
            f"| {seconds:.1f} s | {their_seconds / seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
