"""The workloads that steps are timed on. A peer's environment imports this too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples import models

NAMES = ("autoencoder", "convnet", "transformer")  # those that a CPU can run; a GPU adds "gpt"


class Workload(NamedTuple):
    model: Callable[[Any, Any], jax.Array]
    params: Any
    batch: tuple[Any, Any]  # inputs and targets

    @property
    def has_classes(self) -> bool:
        return self.model is not models.autoencoder

    def loss(self, library: Any) -> Callable[[Any, Any], jax.Array]:
        """The loss, made with `library.softmax_cross_entropy` or `sigmoid_cross_entropy`."""

        def loss(params: Any, batch: Any) -> jax.Array:
            logits = self.model(params, batch[0])
            if self.has_classes:
                return library.softmax_cross_entropy(logits, batch[1]).mean()
            return library.sigmoid_cross_entropy(logits, batch[1]).sum(-1).mean()

        return loss


def _gpt(params: Any, tokens: jax.Array) -> jax.Array:
    """bfloat16 products on float32 weights."""
    narrow = jax.tree.map(lambda a: a.astype(jnp.bfloat16), params)
    return models.transformer(narrow, tokens, heads=12).astype(jnp.float32)


def make(name: str, blocks: int = 4, scale: int = 1) -> Workload:
    """Random data serves: the time of a step does not depend on the values.

    `blocks` is the transformer's depth, and `scale` multiplies the batch.
    """
    rng = np.random.default_rng(0)
    if name == "autoencoder":
        x = rng.random((1024 * scale, 784), np.float32)
        return Workload(models.autoencoder, models.init_autoencoder(0), jax.device_put((x, x)))
    if name == "convnet":
        x = rng.random((128 * scale, 32, 32, 3), np.float32)
        batch = jax.device_put((x, rng.integers(10, size=len(x))))
        return Workload(models.convnet, models.init_convnet(0), batch)
    tokens = rng.integers(256, size=(32 * scale, 513 if name == "gpt" else 65))
    batch = jax.device_put((tokens[:, :-1], tokens[:, 1:]))
    if name == "gpt":
        return Workload(_gpt, models.init_transformer(0, 12, 768, 512), batch)
    return Workload(models.transformer, models.init_transformer(0, blocks), batch)
