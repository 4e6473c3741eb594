"""Reverse mode for `lax.while_loop`, which JAX itself does not offer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Step = Callable[[list[Any], list[Any]], Any]


def _advance(test: Step, body: Step, consts: list[Any], carry: list[Any]) -> list[Any]:
    """One iteration. Under `vmap` the test has batch axes, and finished examples stand still."""
    going, new = test(consts, carry), body(consts, carry)
    if not jnp.ndim(going):
        return new
    spread = [going.reshape(going.shape + (1,) * (a.ndim - going.ndim)) for a in new]
    return [jnp.where(*choice) for choice in zip(spread, new, carry)]


def _forward(test: Step, body: Step, consts: list[Any], carry: list[Any]) -> Any:
    count, result = lax.while_loop(
        lambda state: jnp.any(test(consts, state[1])),
        lambda state: (state[0] + 1, _advance(test, body, consts, state[1])),
        (0, carry),
    )
    return result, (count, consts, carry)


def _floats(like: list[Any], values: list[Any]) -> list[Any]:
    """`values`, with None where `like` has no derivative."""
    return [v if jnp.issubdtype(a.dtype, jnp.inexact) else None for a, v in zip(like, values)]


def _merge(floats: list[Any], rest: list[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(floats, rest)]


def _backward(test: Step, body: Step, residuals: Any, cotangent: list[Any]) -> Any:
    count, consts, start = jax.tree.map(jnp.asarray, residuals)
    advance = functools.partial(_advance, test, body)

    def undo(i: Any, cotangents: Any) -> Any:
        # The trip count is unknown when memory is laid out, so each carry is computed again.
        carry = lax.fori_loop(0, count - 1 - i, lambda _, c: advance(consts, c), start)
        _, pull = jax.vjp(
            lambda k, c: _floats(start, advance(_merge(k, consts), _merge(c, carry))),
            _floats(consts, consts),
            _floats(carry, carry),
        )
        of_consts, of_carry = pull(cotangents[1])
        return jax.tree.map(jnp.add, cotangents[0], of_consts), of_carry

    zeros = jax.tree.map(jnp.zeros_like, _floats(consts, consts))
    return lax.fori_loop(0, count, undo, (zeros, _floats(start, cotangent)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def reversible_while(test: Step, body: Step, consts: list[Any], carry: list[Any]) -> list[Any]:
    """Applies `body(consts, carry)` while `test(consts, carry)` holds.

    The backward pass takes constant memory, and time quadratic in the number of iterations.
    """
    return _forward(test, body, consts, carry)[0]


reversible_while.defvjp(_forward, _backward)
