"""GPT-2 in plain JAX with LoRA adapters, and its published weights."""

import argparse
import json
import pathlib
import pydoc_data.topics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Weights = dict[str, Array]  # by their names in the checkpoint
Adapters = dict[str, dict[str, Array]]  # by the name of the layer
# The values of config.json that `logits` computes. The first is that of a key which is left out.
COMPUTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}


class Pretrained(NamedTuple):
    weights: Weights
    heads: int
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def load(name: str = "distilbert/distilgpt2") -> Pretrained:
    """A model of the GPT-2 family, by its name on the Hugging Face hub or from a folder."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    def file(part: str) -> str:
        return f"{name}/{part}" if pathlib.Path(name).is_dir() else hf_hub_download(name, part)

    config = json.loads(pathlib.Path(file("config.json")).read_text("utf-8"))
    for key, values in COMPUTED.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(
                f"{name} has {key}={config[key]!r} in config.json, and this example computes only "
                f"{values[0]!r}. Use another model, or change `logits` in examples/gpt2.py."
            )
    stored = load_file(file("model.safetensors")).items()
    weights = {key.removeprefix("transformer."): a.astype(jnp.float32) for key, a in stored}
    tokenizer = Tokenizer.from_str(_without_limits(file("tokenizer.json"))).compile()

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text).ids

    return Pretrained(weights, config["n_head"], encode, tokenizer.decode)


def _without_limits(path: str) -> str:
    """A stored tokenizer, without the truncation and the padding of its last call."""
    stored = json.loads(pathlib.Path(path).read_text("utf-8"))
    return json.dumps(stored | {"truncation": None, "padding": None})


def passages(model: Pretrained, file: pathlib.Path | None, length: int) -> np.ndarray:
    """[passage, length + 1]: the tokens of a UTF-8 `file`, or else of Python's own manual."""
    topics = dict.fromkeys(pydoc_data.topics.topics.values())
    text = file.read_text("utf-8-sig") if file else " ".join(topics)
    tokens = np.array(model.encode(" ".join(text.split())), np.int32)
    return tokens[length * np.arange((len(tokens) - 1) // length)[:, None] + np.arange(length + 1)]


def read_passages(
    parser: argparse.ArgumentParser, args: argparse.Namespace, model: Pretrained, least: int
) -> np.ndarray:
    """The shuffled passages that an example's `--text` and `--length` ask for."""
    if not 0 < args.length <= (context := len(model.weights["wpe.weight"])):
        parser.error(f"--length must be from 1 to {context}")
    try:
        found = passages(model, args.text, args.length)
    except (OSError, UnicodeError) as error:
        parser.error(f"--text {args.text} cannot be read as UTF-8: {error}")
    if len(found) < least:
        parser.error(f"the text gives {len(found)} of the {least} passages that are needed")
    return np.random.default_rng(0).permutation(found)


def init_adapters(weights: Weights, seed: int, rank: int = 8) -> Adapters:
    """An adapter for each dense layer of the blocks. Each starts as zero (Hu et al., 2021)."""
    rng = np.random.default_rng(seed)

    def adapter(inputs: int, outputs: int) -> dict[str, Array]:
        down = rng.standard_normal((inputs, rank), np.float32) / np.float32(inputs**0.5)
        return {"down": jnp.asarray(down), "up": jnp.zeros((rank, outputs))}

    dense = sorted(key for key in weights if ".c_" in key and key.endswith(".weight"))
    return {key.removesuffix(".weight"): adapter(*weights[key].shape) for key in dense}


def logits(weights: Weights, adapters: Adapters, tokens: Any, heads: int) -> Array:
    """[batch, position] -> [batch, position, vocabulary]."""

    def norm(name: str, x: Array) -> Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name: str, x: Array) -> Array:
        y = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
        return y + x @ adapters[name]["down"] @ adapters[name]["up"] if name in adapters else y

    h = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for i in range(sum(key.endswith("ln_1.weight") for key in weights)):
        fused = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", h))
        q, k, v = (a.reshape(*tokens.shape, heads, -1) for a in jnp.split(fused, 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape)
        h += dense(f"h.{i}.attn.c_proj", mixed)
        hidden = jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", h)))
        h += dense(f"h.{i}.mlp.c_proj", hidden)
    return jnp.einsum("btd,vd->btv", norm("ln_f", h), weights["wte.weight"])
