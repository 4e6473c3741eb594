"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

PERIOD = 10  # steps between new bases, as in the paper
SECOND_DECAY = 0.95  # of the factors and of Adam's second moment, as in the paper
Pair = tuple[Array, Array]


class State(NamedTuple):
    steps: Array
    first: list[Array]  # in the parameters' coordinates
    second: list[Array]  # in the bases' coordinates
    factors: list[Pair]
    bases: list[Pair]


def _matrices(tree: Any) -> list[Array]:
    """Each leaf with its last axis as the columns, which suits dense and convolution kernels."""
    return [a.reshape(-1, a.shape[-1]) for a in jax.tree.leaves(tree)]


def _average(old: Any, new: Any, decay: Any) -> Any:
    return jax.tree.map(lambda a, b: decay * a + (1 - decay) * b, old, new)


def _scale_matrices(momentum: Any) -> optax.GradientTransformation:
    def init(params: Any) -> State:
        zeros = [jnp.zeros_like(a) for a in _matrices(params)]
        factors = [(a @ a.T, a.T @ a) for a in zeros]
        return State(jnp.zeros((), int), zeros, zeros, factors, factors)

    def update(updates: Any, state: State, params: Any = None) -> tuple[Any, State]:
        gradients, count = _matrices(updates), state.steps + 1
        first = _average(state.first, gradients, momentum)
        factors = _average(state.factors, [(g @ g.T, g.T @ g) for g in gradients], SECOND_DECAY)
        # The first bases are exact. Later ones take one step of the power method.
        bases = lax.switch(
            jnp.where(state.steps == 0, 0, 1 + (state.steps % PERIOD > 0)),
            [
                lambda: jax.tree.map(lambda f: jnp.linalg.eigh(f)[1][:, ::-1], factors),
                lambda: jax.tree.map(lambda f, q: jnp.linalg.qr(f @ q)[0], factors, state.bases),
                lambda: state.bases,
            ],
        )
        squares = [(left.T @ g @ right) ** 2 for g, (left, right) in zip(gradients, bases)]
        second = _average(state.second, squares, SECOND_DECAY)
        unbias = jnp.sqrt(1 - SECOND_DECAY**count) / (1 - momentum**count)
        leaves, tree = jax.tree.flatten(updates)
        steps = [
            (left @ (unbias * (left.T @ m @ right) / (jnp.sqrt(v) + 1e-8)) @ right.T).reshape(
                a.shape
            )
            for a, m, v, (left, right) in zip(leaves, first, second, bases)
        ]
        return jax.tree.unflatten(tree, steps), State(count, first, second, factors, bases)

    return optax.GradientTransformation(init, update)


def soap(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    """SOAP for every matrix and kernel, and Adam for vectors, with decoupled weight decay."""
    parts = {True: _scale_matrices(momentum), False: optax.scale_by_adam(momentum, SECOND_DECAY)}
    return optax.chain(
        optax.partition(parts, lambda params: jax.tree.map(lambda a: a.ndim > 1, params)),
        optax.add_decayed_weights(decay, lambda params: jax.tree.map(lambda a: a.ndim > 1, params)),
        optax.scale(-rate),
    )
