"""All that a GPU has to show, in eight minutes: exactness, step times on `gpt`, and a race.

A part that runs out of time is stopped and reported, and the next one starts.
"""

import argparse
import os
import subprocess
import sys

import jax

EXACTNESS = [
    "tests/kernels/test_fast_paths.py",
    "tests/estimation/test_promises.py",
    "tests/optim/test_orthogonal.py",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python that has kfac-jax")
    peer = parser.parse_args().peer
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # all parts share the GPU with this one
    if jax.default_backend() == "cpu":
        raise SystemExit(
            "JAX sees no GPU. Install its CUDA build, or run `make bench` on this CPU."
        )

    steps = ["benchmarks.costs.step_time", "--only", "gpt", "--laps", "2"]
    parts = [
        (90, ["pytest", "-q", "-n", "4", "-m", "not slow", *EXACTNESS]),
        (130, [*steps, "--rule", "orthogonal"]),
        (140, [*steps, *(["--peer", peer] if peer else [])]),
        (110, ["benchmarks.races.time_to_target", "--only", "transformer", "--seeds", "1"]),
    ]
    failed = 0
    for seconds, command in parts:
        status = subprocess.call(["timeout", str(seconds), sys.executable, "-m", *command])
        if status:
            print(f"`{' '.join(command)}` {'ran out of time' if status == 124 else 'failed'}.")
            failed += 1
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
