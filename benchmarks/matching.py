"""The time that matching takes, on chains of dense layers of up to 100,000 equations."""

import functools
import time
from typing import Any

import jax
from jax import lax

import kfac_tags as kt

EQUATIONS_PER_LAYER = 4


def loss(params: Any, x: jax.Array, *, ended: list[float]) -> jax.Array:
    for w, b in params:
        x = lax.tanh(lax.add(lax.dot(x, w), lax.broadcast_in_dim(b, x.shape, (1,))))
    ended.append(time.perf_counter())
    return kt.squared_error(x, 0.0).mean()


def main() -> None:
    print("| Equations | Tracing by JAX | Matching | Per equation |\n|---|---|---|---|")
    square, vector = jax.ShapeDtypeStruct((8, 8), "float32"), jax.ShapeDtypeStruct((8,), "float32")
    for equations in (1_000, 10_000, 100_000):
        params = [(square, vector)] * (equations // EQUATIONS_PER_LAYER)
        start, ended = time.perf_counter(), list[float]()
        report = kt.explain(functools.partial(loss, ended=ended), params, square)
        taken = time.perf_counter() - ended[0]
        if report.fallbacks:
            raise SystemExit(f"Not all layers were matched: {report.fallbacks}")
        tracing, each = ended[0] - start, 1e6 * taken / equations
        print(f"| {equations:,} | {tracing:.2f} s | {taken:.2f} s | {each:.0f} µs |")


if __name__ == "__main__":
    main()
