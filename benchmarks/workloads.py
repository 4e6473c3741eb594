"""The three workloads that steps are timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import kfac_tags as kt
from examples import autoencoder, models, transformer


class Workload(NamedTuple):
    loss: Callable[[Any, Any], jax.Array]
    params: Any
    batch: Any


def convnet_loss(params: Any, batch: Any) -> jax.Array:
    return kt.softmax_cross_entropy(models.convnet(params, batch[0]), batch[1]).mean()


def make(name: str) -> Workload:
    """Random data serves: the time of a step does not depend on the values."""
    rng = np.random.default_rng(0)
    batch: Any
    if name == "autoencoder":
        batch = rng.random((1024, 784), np.float32)
        return Workload(autoencoder.loss, models.init_autoencoder(0), jax.device_put(batch))
    if name == "convnet":
        batch = rng.random((128, 32, 32, 3), np.float32), rng.integers(10, size=128)
        return Workload(convnet_loss, models.init_convnet(0), jax.device_put(batch))
    batch = rng.integers(256, size=(32, 65))
    return Workload(transformer.loss, models.init_transformer(0), jax.device_put(batch))


NAMES = ("autoencoder", "convnet", "transformer")
