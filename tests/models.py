"""Small training problems. Each gives parameters, a loss, and data with a leading batch axis."""

import jax
import jax.numpy as jnp
import numpy as np

import kfac_tags as kt
from examples import models

SIZE = 128


def images(rng):
    """Four noisy patterns of 8 by 8 pixels between 0 and 1, and their classes."""
    labels = rng.integers(4, size=SIZE)
    patterns = rng.random((4, 8, 8, 1)) > 0.6
    return np.float32(patterns[labels] * rng.uniform(0.8, 1, (SIZE, 8, 8, 1))), labels


def autoencoder(input_scale=1):
    x = images(np.random.default_rng(0))[0].reshape(SIZE, -1).round()

    def loss(params, x):
        return (
            kt.sigmoid_cross_entropy(models.autoencoder(params, input_scale * x), x).sum(-1).mean()
        )

    return models.init_autoencoder(0, (64, 32, 16, 4)), loss, x


def convnet(input_scale=1):
    def loss(params, batch):
        return kt.softmax_cross_entropy(
            models.convnet(params, input_scale * batch[0]), batch[1]
        ).mean()

    return models.init_convnet(0, (1, 8, 8), 4), loss, images(np.random.default_rng(0))


def transformer(input_scale=1):
    rng = np.random.default_rng(0)
    tokens = (rng.integers(11, size=(SIZE, 1)) + 3 * np.arange(9)) % 11
    params = models.init_transformer(0, blocks=1, width=16, length=8, vocabulary=11)
    params["embedding"] *= input_scale

    def loss(params, tokens):
        return kt.softmax_cross_entropy(
            models.transformer(params, tokens[:, :-1], 2), tokens[:, 1:]
        ).mean()

    return params, loss, tokens


def train(opt, params, data, batch_size, steps, extra=lambda batch: batch):
    """The parameters after `steps` steps in one scan, and the stacked stats."""
    size = len(jax.tree.leaves(data)[0])
    rng = np.random.default_rng(1)
    order = np.stack([rng.permutation(size)[:batch_size] for _ in range(steps)])
    take = lambda rows: extra(jax.tree.map(lambda a: jnp.asarray(a)[rows], data))

    def step(carry, rows):
        *carry, stats = opt.step(*carry, take(rows))
        return carry, stats

    state = opt.init(params, take(order[0]), key=jax.random.key(0))
    (params, _), stats = jax.lax.scan(step, [params, state], order)
    return params, stats
