"""Each device's FLOPs and traffic, counted from the program in `shard_map`, and its memory."""

import collections
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

import kfac_tags as kt
from benchmarks.costs import workloads
from benchmarks.costs.contestant import SETTINGS
from benchmarks.costs.large import held_bytes
from examples import models
from kfac_tags.graph_matcher.flops import node_flops, running_bodies
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Graph, Var
from kfac_tags.tracer.tracing import trace


def _add(graph: Graph, needed: set[Var], times: int, part: str, totals: dict[str, float]) -> None:
    for node in graph.nodes:
        if needed.isdisjoint(node.outputs):
            continue
        totals[f"{part} FLOPs"] += times * node_flops(node)
        if node.name.startswith(("psum", "all_gather")):
            totals[f"{part} bytes"] += times * sum(v.size * v.dtype.itemsize for v in node.outputs)
        for body in running_bodies(node):
            # With new factors at every step, the one branch that is left holds the inverses.
            periodic = node.name == "cond" and not node.params.get("branches_platforms")
            inner = "inverse" if periodic else part
            _add(body, needed, times * node.params.get("length", 1), inner, totals)


def count(devices: int) -> dict[str, float]:
    work = workloads.make("transformer")
    opt = kt.Optimizer(work.loss(kt), **SETTINGS, curvature_period=1, axis_name="data")
    state = opt.init(work.params, work.batch, key=jax.random.key(0))
    mesh, whole = AbstractMesh((devices,), ("data",), (AxisType.Auto,)), PartitionSpec()
    specs = (whole, whole, PartitionSpec("data"))
    step = jax.shard_map(opt.step, mesh=mesh, in_specs=specs, out_specs=whole)
    (body,) = trace(step, (work.params, state, work.batch)).graph().nodes[-1].bodies
    totals: dict[str, float] = collections.defaultdict(float)
    _add(body, Flow(body, derivatives=False).upstream(body.outputs), 1, "step", totals)
    return totals


def memory(devices: int, biases: bool) -> tuple[float, float]:
    """The MiB of factors and roots that one device of a mesh holds, and of a step's scratch."""
    mesh, rng = Mesh(jax.devices("cpu")[:devices], "data"), np.random.default_rng(0)
    layers = [models.layer(rng, 1024, 1024) for _ in range(9)]
    params = [p if biases else {"w": p["w"]} for p in layers]

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for p in params:
            x = jax.nn.tanh(x) @ p["w"] + p.get("b", 0)
        return (x**2).mean()

    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec("data")))
    x = jax.device_put(np.ones((256, 1024), "f"), NamedSharding(mesh, PartitionSpec("data")))
    opt = kt.Optimizer(loss, total_steps=100)
    state = opt.init(params, x, key=jax.random.key(0))
    step = jax.jit(opt.step, donate_argnums=(0, 1)).lower(params, state, x).compile()
    kept: Any = step(params, state, x)[1].preconditioner
    scratch: Any = step.memory_analysis()
    return held_bytes((kept.sums, kept.roots)) / 2**20, scratch.temp_size_in_bytes / 2**20


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Devices | Step, GFLOP | Inverses, GFLOP | Step, MiB sent | Inverses, MiB sent |")
    print("|---|---|---|---|---|")
    for devices in (1, 2, 4, 8):
        # On a ring, gathering sends all but one's own part, and summing sends twice that.
        totals, others = count(devices), (devices - 1) / devices / math.pow(2, 20)
        print(
            f"| {devices} | {totals['step FLOPs'] / 1e9:.1f} | {totals['inverse FLOPs'] / 1e9:.2f} "
            f"| {2 * others * totals['step bytes']:.1f} | {others * totals['inverse bytes']:.1f} |"
        )
    print("\n| Devices | Factors and roots, MiB | With biases | Scratch, MiB | With biases |")
    print("|---|---|---|---|---|")
    for devices in (1, 2, 4, 8):
        pairs = zip(memory(devices, biases=False), memory(devices, biases=True))
        print(f"| {devices} |", *(f"{size:.0f} |" for pair in pairs for size in pair), flush=True)


if __name__ == "__main__":
    main()
