"""Each device's FLOPs and the bytes that it exchanges, counted from the program in `shard_map`."""

import collections
import math

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

import kfac_tags as kt
from benchmarks import workloads
from benchmarks.contestant import SETTINGS
from kfac_tags.report.costs import node_flops, running_bodies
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


def main() -> None:
    print("| Devices | Step, GFLOP | Inverses, GFLOP | Step, MiB sent | Inverses, MiB sent |")
    print("|---|---|---|---|---|")
    for devices in (1, 2, 4, 8):
        # On a ring, gathering sends all but one's own part, and summing sends twice that.
        totals, others = count(devices), (devices - 1) / devices / math.pow(2, 20)
        print(
            f"| {devices} | {totals['step FLOPs'] / 1e9:.1f} | {totals['inverse FLOPs'] / 1e9:.2f} "
            f"| {2 * others * totals['step bytes']:.1f} | {others * totals['inverse bytes']:.1f} |"
        )


if __name__ == "__main__":
    main()
