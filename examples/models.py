"""The models of the examples and benchmarks, in plain JAX. None of them knows of K-FAC."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params = Any


def _normal(rng: np.random.Generator, shape: Sequence[int], std: float) -> Array:
    return jnp.asarray(std * rng.standard_normal(shape, np.float32))


def layer(rng: np.random.Generator, *shape: int, gain: float = 1.0) -> Params:
    std = math.sqrt(gain / math.prod(shape[:-1]))
    return {"w": _normal(rng, shape, std), "b": jnp.asarray(np.zeros(shape[-1], np.float32))}


def _dense(weights: Params, x: Array) -> Array:
    return x @ weights["w"] + weights["b"]


def init_autoencoder(seed: int, widths: tuple[int, ...] = (784, 1000, 500, 250, 30)) -> Params:
    rng = np.random.default_rng(seed)
    return [layer(rng, *shape) for shape in itertools.pairwise(widths + widths[-2::-1])]


def autoencoder(params: Params, x: Array) -> Array:
    """The logits of the reconstruction. The code and the output are linear."""
    for i, weights in enumerate(params, 1):
        x = _dense(weights, x)
        x = x if i in (len(params) // 2, len(params)) else jnp.tanh(x)
    return x


def init_convnet(
    seed: int, channels: Sequence[int] = (3, 32, 64, 64, 128), classes: int = 10
) -> Params:
    rng = np.random.default_rng(seed)
    layers = [layer(rng, 3, 3, *pair, gain=2) for pair in itertools.pairwise(channels)]
    return {"convolutions": layers, "head": layer(rng, channels[-1], classes)}


def _convolve(kernel: Array, x: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)


def convnet(params: Params, x: Array) -> Array:
    """Logits for images [batch, height, width, channel]. Every second layer has stride 2."""
    for weights, stride in zip(params["convolutions"], itertools.cycle((1, 2))):
        x = jax.nn.relu(_convolve(weights["w"], x, stride) + weights["b"])
    return _dense(params["head"], x.mean((1, 2)))


def init_resnet(seed: int, channels: Sequence[int] = (1, 16, 32), classes: int = 10) -> Params:
    rng = np.random.default_rng(seed)

    def unit(before: int, after: int) -> Params:
        return layer(rng, 3, 3, before, after, gain=2) | {"scale": jnp.ones(after)}

    stages = [[unit(a, b), unit(b, b), unit(b, b)] for a, b in itertools.pairwise(channels)]
    return {"stages": stages, "head": layer(rng, channels[-1], classes)}


def resnet(params: Params, x: Array) -> Array:
    """Logits for images. Each stage halves them and adds a residual block, with batch norm."""

    def unit(weights: Params, x: Array, stride: int = 1) -> Array:
        x = jax.nn.standardize(_convolve(weights["w"], x, stride), (0, 1, 2))
        return x * weights["scale"] + weights["b"]

    for halve, first, second in params["stages"]:
        x = jax.nn.relu(unit(halve, x, 2))
        x = jax.nn.relu(x + unit(second, jax.nn.relu(unit(first, x))))
    return _dense(params["head"], x.mean((1, 2)))


def init_transformer(
    seed: int,
    blocks: int = 4,
    width: int = 128,
    length: int = 64,
    vocabulary: int = 256,
    tied: bool = False,
) -> Params:
    """If `tied`, there is no head, and the embedding serves as one."""
    rng = np.random.default_rng(seed)

    def norm() -> Params:
        return {"scale": jnp.ones(width), "shift": jnp.zeros(width)}

    def block() -> Params:
        attention = {name: layer(rng, width, width) for name in ("query", "key", "value", "out")}
        mlp = {"up": layer(rng, width, 4 * width), "down": layer(rng, 4 * width, width)}
        return {"norm1": norm(), "norm2": norm(), **attention, **mlp}

    return {
        "embedding": _normal(rng, (vocabulary, width), 0.1),
        "position": _normal(rng, (length, width), 0.1),
        "blocks": [block() for _ in range(blocks)],
        "norm": norm(),
    } | ({} if tied else {"head": layer(rng, width, vocabulary)})


def _norm(norm: Params, x: Array) -> Array:
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * norm["scale"] + norm["shift"]


def transformer(params: Params, tokens: Array, heads: int = 4) -> Array:
    """Logits of the next token, for tokens [batch, position]."""
    h = params["embedding"][tokens] + params["position"][: tokens.shape[1]]
    for block in params["blocks"]:
        x = _norm(block["norm1"], h)
        q, k, v = (
            _dense(block[n], x).reshape(*tokens.shape, heads, -1) for n in ("query", "key", "value")
        )
        h += _dense(
            block["out"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape)
        )
        h += _dense(block["down"], jax.nn.gelu(_dense(block["up"], _norm(block["norm2"], h))))
    h = _norm(params["norm"], h)
    return _dense(params["head"], h) if "head" in params else h @ params["embedding"].T
