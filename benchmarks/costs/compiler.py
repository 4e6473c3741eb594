"""The memory and the kernels of training steps that are compiled for H100s, and never run.

It needs JAX's CUDA build and no GPU: `JAX_PLATFORMS=cpu python -m benchmarks.costs.compiler`.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from benchmarks.costs.kernels import Program
from kfac_tags.optim.orthogonal.defaults import CURVATURE_PERIOD
from kfac_tags.optim.orthogonal.whitening import ROOT_PERIOD

H100 = """
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.10.0"  cub_version: "3.1.2"
}
"""
LENGTH, HEAD = 256, 128  # Attention over short sequences stands in for a fused kernel.
SHARES = {"starts": 0.0, "factors": 1 / CURVATURE_PERIOD, "roots": 1 / ROOT_PERIOD}
OURS: dict[str, dict[str, Any]] = {
    "gradient": {"total_steps": 10_000, "factors": "gradient"},
    "layers": {"total_steps": 10_000, "factors": "layers"},
    "natural": {"learning_rate": 0.1, "momentum": 0.0, "damping": 0.1},
}


class Size(NamedTuple):
    """A decoder with float32 weights and bfloat16 products, whose weights are split as in FSDP."""

    layers: int
    width: int
    vocabulary: int
    tokens: int  # of each device
    devices: int = 1
    checkpoints: bool = False


SIZES = {"gpt2": Size(12, 768, 50304, 32768), "7b": Size(32, 4096, 32000, 16384, 8, True)}


def loss(size: Size, rows: NamedSharding, params: Any, tokens: jax.Array) -> jax.Array:
    def project(h: jax.Array, weight: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(h @ weight.astype(h.dtype), rows)

    def normalised(h: jax.Array, gain: Any = 1.0) -> jax.Array:
        squares = jnp.mean(h.astype(jnp.float32) ** 2, -1, keepdims=True)
        return (h * jax.lax.rsqrt(squares + 1e-6)).astype(h.dtype) * jnp.asarray(gain, h.dtype)

    def block(h: jax.Array, own: Any) -> tuple[jax.Array, None]:
        x, heads = normalised(h, own["gains"][0]), (len(h), LENGTH, -1, HEAD)
        q, k, v = (project(x, weight).reshape(heads) for weight in own["attention"][:3])
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape)
        h = h + project(mixed, own["attention"][3])
        hidden = jax.nn.gelu(project(normalised(h, own["gains"][1]), own["mlp"][0]))
        return h + project(hidden, own["mlp"][1]), None

    h = jax.lax.with_sharding_constraint(params["table"].astype(jnp.bfloat16)[tokens[:, :-1]], rows)
    h, _ = jax.lax.scan(jax.checkpoint(block) if size.checkpoints else block, h, params["blocks"])
    logits = project(normalised(h), params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def arguments(size: Size, mesh: Mesh) -> tuple[Any, Any]:
    """The shapes and shardings of the parameters and of a batch."""

    def array(shape: tuple[int, ...], spec: P, dtype: Any = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def stacked(inputs: int, outputs: int) -> Any:
        return array((size.layers, inputs, outputs), P(None, "fsdp"))

    n, sequences = size.width, size.devices * size.tokens // LENGTH
    blocks = {
        "attention": [stacked(n, n)] * 4,
        "mlp": [stacked(n, 4 * n), stacked(4 * n, n)],
        "gains": [array((size.layers, n), P())] * 2,
    }
    table, head = (array(s, P("fsdp")) for s in ((size.vocabulary, n), (n, size.vocabulary)))
    tokens = array((sequences, LENGTH + 1), P("fsdp"), jnp.int32)
    return {"table": table, "blocks": blocks, "head": head}, tokens


def trainer(name: str, objective: Callable[..., Any], params: Any, tokens: Any) -> tuple[Any, Any]:
    """A step, and the shapes and shardings of its state."""
    if name in OURS:
        opt = kt.Optimizer(objective, **OURS[name])
        # Only a compiled `init` tells the shardings that it gives on automatic axes.
        init = jax.jit(lambda *args: opt.init(*args, key=jax.random.key(0))).lower(params, tokens)
        return (lambda *args: opt.step(*args)[:2]), init.compile().out_info

    def matrices(tree: Any) -> Any:
        axes = optax.contrib.MuonDimensionNumbers(1, 2)
        return jax.tree.map(lambda a: axes if a.ndim == 3 else None, tree)

    muon = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=matrices)
    tx = optax.adamw(1e-3) if name == "adam" else muon

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(objective)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    shardings = {a.shape: a.sharding for a in jax.tree.leaves(params)}
    whole = tokens.sharding.update(spec=P())
    state = jax.eval_shape(tx.init, params)
    return step, jax.tree.map(lambda a: a.update(sharding=shardings.get(a.shape, whole)), state)


def report(model: str, name: str) -> None:
    size = SIZES[model]
    topology = f"1x1x{size.devices}"
    host = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=topology)
    mesh = Mesh(host.devices, "fsdp")
    params, tokens = arguments(size, mesh)
    objective = functools.partial(loss, size, tokens.sharding)
    step, state = trainer(name, objective, params, tokens)
    kept = jax.tree.map(lambda a: a.sharding, (params, state))
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=kept)
    compiled: Any = jitted.lower(params, state, tokens).compile()
    shares = {} if name == "natural" else SHARES
    memory, mean = compiled.memory_analysis(), Program(compiled.as_text(), size.devices, shares)
    counts = mean.count()
    cells = [
        *(f"{n / 2**30:.1f}" for n in (memory.argument_size_in_bytes, memory.temp_size_in_bytes)),
        *(f"{counts[key]:,.0f}" for key in ("kernels", "solvers", "waits")),
        f"{counts['sent'] / 1e9:.0f}",
        f"{counts['seconds']:.3f}",
    ]
    print("", model, name, *cells, "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SIZES)
    every = ("adam", "muon", *OURS)
    parser.add_argument("--optimizers", nargs="+", choices=every, default=every[:-1])
    args = parser.parse_args()

    columns = "Held, GiB | Scratch, GiB | Kernels | Solver calls | Host waits | Sent, GB"
    print(f"| Model | Optimizer | {columns} | Estimated seconds |\n" + "|---" * 9 + "|")
    for model in [args.only] if args.only else SIZES:
        for name in args.optimizers:
            report(model, name)


if __name__ == "__main__":
    main()
