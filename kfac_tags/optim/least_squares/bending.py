"""Bends a step along a curved valley, so that the outputs end where their linearisation predicts.

The first correction is half the geodesic acceleration (Transtrum and Sethna, 2012). Further ones
reuse the same matrix, and so cost a small part of a step. Anderson's method combines them (Walker
and Ni, 2011).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.products import matmul
from kfac_tags.optim.least_squares.problem import Problem
from kfac_tags.optim.least_squares.systems import System

_MOST_CORRECTIONS = 12
_MEMORY = 4  # the earlier corrections that a new one is combined with
_PATIENCE = 2  # corrections in a row that may fail to lower the loss


class _Search(NamedTuple):
    """The corrections so far, as flat vectors. The stacks hold the newest first."""

    number: Array | int
    failures: Array | int
    correction: Array  # the one that was tried last
    missing: Array  # what the outputs then lacked
    ends: Array  # each tried correction, plus its update
    updates: Array
    best: Array
    loss: Array  # with `best`


def bent(
    problem: Problem,
    system: System,
    image: Array,
    trial: Callable[[Leaves], tuple[Leaves, Array]],
    enough: Array,
) -> tuple[Leaves, Array]:
    """The best correction of a step whose linearised outputs are `image`, and the loss with it.

    Args:
        trial: gives the step with a correction, and the loss at its end.
        enough: a loss at which there is nothing more to gain.
    """
    layout = problem.layout
    most = 0 if problem.batch.analysis.is_affine else _MOST_CORRECTIONS

    def corrected(old: _Search) -> _Search:
        update = layout.ravel(system.estimate(old.missing, layout.unravel(-old.correction)))
        ends = jnp.concatenate([(old.correction + update)[None], old.ends[:-1]])
        updates = jnp.concatenate([update[None], old.updates[:-1]])
        return old._replace(
            correction=_extrapolated(ends, updates, old.number - 1), ends=ends, updates=updates
        )

    def advance(old: _Search) -> _Search:
        new = lax.cond(old.number > 0, corrected, lambda same: same, old) if most else old
        step, loss = trial(layout.unravel(new.correction))
        is_better = loss < old.loss
        return new._replace(
            number=old.number + 1,
            failures=jnp.where(is_better, 0, old.failures + 1 + _PATIENCE * ~jnp.isfinite(loss)),
            missing=image - problem.changes(step),
            best=jnp.where(is_better, new.correction, old.best),
            loss=jnp.where(is_better, loss, old.loss),
        )

    def goes_on(state: _Search) -> Array:
        is_open = (state.number <= most) & (state.failures < _PATIENCE) & (state.loss > enough)
        return (state.number == 0) | is_open

    stack = jnp.zeros_like(image, layout.dtype, (_MEMORY + 1, layout.size))
    worst = jnp.full_like(enough, jnp.inf)
    first = _Search(0, 0, stack[0], image, stack, stack, stack[0], worst)
    last = lax.while_loop(goes_on, advance, first)
    return layout.unravel(last.best), last.loss


def _extrapolated(ends: Array, updates: Array, known: Array | int) -> Array:
    """The mixture of the newest end and `known` earlier ones whose mixed update is shortest."""
    differences = updates[:-1] - updates[1:]
    scales = (jnp.arange(_MEMORY) < known) * reciprocal(jnp.linalg.norm(differences, axis=1))
    units = per_group(differences, scales)
    ridge = jnp.finfo(ends.dtype).eps ** 0.75 * jnp.eye(_MEMORY, dtype=ends.dtype)
    weights = jnp.linalg.solve(matmul(units, units.T) + ridge, matmul(units, updates[0]))
    return ends[0] - matmul(scales * weights, ends[:-1] - ends[1:])
