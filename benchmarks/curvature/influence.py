"""EK-FAC influence over all MLP weights of distilgpt2: time, memory, and kronfluence beside it."""

import argparse
import functools
import pathlib
import subprocess
import tempfile
import time

import jax
import numpy as np
import scipy.stats

import kfac_tags as kt
from benchmarks.costs.contestant import peak_bytes
from examples import data, gpt2
from examples.gpt2_influence import BATCH, in_batches, loss, padded

LENGTH, QUERIES = 64, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--mode", default="sampled", choices=("sampled", "empirical"))
    parser.add_argument("--peer", help="a Python that has kronfluence")
    args = parser.parse_args()

    model = gpt2.load()
    text = bytes(data.text()[0][:2_000_000].astype(np.uint8)).decode(errors="ignore")
    tokens = np.array(model.encode(" ".join(text.split())), np.int32)
    windows = next(data.windows(tokens, QUERIES + args.sequences, LENGTH))
    queries, batches = padded(windows[:QUERIES]), in_batches(windows[QUERIES:])

    start, own_loss = time.perf_counter(), functools.partial(loss, model.heads)
    options = {"subset": "*.mlp.*", "mode": args.mode, "progress": True}
    fitted = jax.block_until_ready(kt.influence(own_loss, model.weights, batches, **options))  # type: ignore[arg-type]
    fit, damping = time.perf_counter() - start, float(fitted.damping)
    scores = fitted.scores(queries, batches, progress=True)
    seconds = time.perf_counter() - start
    print(
        f"kfac_tags: {seconds:.0f} s, {fit:.0f} for the fit; {peak_bytes() / 2**30:.1f} GiB",
        flush=True,
    )
    if not args.peer:
        return
    del fitted
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "problem.npz")
        np.savez(file, queries=windows[:QUERIES], training=windows[QUERIES:], **model.weights)  # type: ignore[arg-type]
        script = pathlib.Path(__file__).with_name("influence_peer.py")
        words = args.peer, script, file, model.heads, BATCH, damping, args.mode
        subprocess.run(list(map(str, words)), check=True, timeout=60 + 10 * seconds)
        theirs = dict(np.load(file.with_name("result.npz")))
    ranks = [scipy.stats.spearmanr(*pair).statistic for pair in zip(scores, theirs["scores"])]
    print(
        f"kronfluence: {theirs['seconds']:.0f} s, {theirs['fit']:.0f} for the fit; "
        f"{theirs['seconds'] / seconds:.2f} times as long; rank correlation for each query "
        f"{np.mean(ranks):.4f}, at least {min(ranks):.4f}"
    )


if __name__ == "__main__":
    main()
