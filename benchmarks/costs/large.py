"""The shapes of a model of seven billion parameters on a mesh of eight devices. Nothing runs."""

import argparse
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from benchmarks.costs.contestant import peak_bytes

LAYERS, WIDTH, HIDDEN, HEADS, VOCABULARY, BATCH, LENGTH = 32, 4096, 11008, 32, 32000, 8, 2048
ROWS = P("devices")


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    """A decoder with Llama 2's layers, whose weights are gathered where they are used."""

    def norm(h: jax.Array, scale: jax.Array) -> jax.Array:
        return h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * scale

    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ jax.sharding.reshard(w, P())

    @jax.checkpoint
    def layer(h: jax.Array, p: Any) -> tuple[jax.Array, None]:
        x = norm(h, p["first"])
        q, k, v = (dense(x, p[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
        logits = jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(jnp.tri(h.shape[1], dtype=bool), logits, -jnp.inf))
        h += dense(jnp.einsum("bhts,bshd->bthd", weights, v).reshape(h.shape), p["o"])
        x = norm(h, p["second"])
        return h + dense(jax.nn.silu(dense(x, p["gate"])) * dense(x, p["up"]), p["down"]), None

    h = params["table"].at[tokens[:, :-1]].get(out_sharding=ROWS)
    if isinstance(params["layers"], list):
        for own in params["layers"]:
            h = layer(h, own)[0]
    else:
        h = jax.lax.scan(layer, h, params["layers"])[0]
    logits = dense(norm(h, params["last"]), params["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def shapes(mesh: Any, unrolled: bool) -> tuple[Any, Any]:
    """The parameters, whose matrices are split along their inputs, and a batch."""

    def array(*shape: int, stack: tuple[int, ...] = ()) -> Any:
        spec = P(*[None] * len(stack), "devices") if len(shape) > 1 else P()
        return jax.ShapeDtypeStruct(stack + shape, jnp.float32, sharding=NamedSharding(mesh, spec))

    sizes: dict[str, tuple[int, ...]] = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    sizes |= {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    sizes |= {"first": (WIDTH,), "second": (WIDTH,)}
    layer = {k: array(*shape, stack=() if unrolled else (LAYERS,)) for k, shape in sizes.items()}
    ends = {"table": array(VOCABULARY, WIDTH), "head": array(WIDTH, VOCABULARY)}
    params = {"layers": [layer] * LAYERS if unrolled else layer, "last": array(WIDTH), **ends}
    return params, array(BATCH, LENGTH + 1).update(dtype=jnp.int32)


def held_bytes(tree: Any) -> int:
    """What one device holds of `tree`."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unrolled", action="store_true", help="a Python loop over the layers")
    parser.add_argument("--compile", action="store_true", help="also give the scratch memory")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((8,), ("devices",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    (params, tokens), start = shapes(mesh, args.unrolled), time.perf_counter()
    with jax.set_mesh(mesh):
        report = kt.explain(loss, params, tokens, strict=True)
        str(report)
        opt = kt.Optimizer(loss, total_steps=10_000, donate=True)
        state = jax.eval_shape(lambda *a: opt.init(*a, key=jax.random.key(0)), params, tokens)
        state = jax.eval_shape(opt.step, params, state, tokens)[1]
        print(f"{time.perf_counter() - start:.0f} s, {peak_bytes() / 2**30:.1f} GiB")
        diagonal = [
            e.path for e in report.entries if e.block == "kronecker" and "diag" in e.factors
        ]
        print(f"diagonal factors: {', '.join(diagonal)}")
        for name, tree in {"parameters": params, **state.preconditioner._asdict()}.items():
            if size := round(held_bytes(tree) / 2**30, 1):
                print(f"{name}: {size} GiB on each device")
        if args.compile:
            compiled = (
                jax.jit(opt.step, donate_argnums=(0, 1)).lower(params, state, tokens).compile()
            )
            memory: Any = compiled.memory_analysis()
            print(f"scratch: {memory.temp_size_in_bytes / 2**30:.1f} GiB on each device")


if __name__ == "__main__":
    main()
