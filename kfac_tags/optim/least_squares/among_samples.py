"""Solves with the matrix `O Oᵀ`, which suits a model with more parameters than a batch has rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import here
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.jacobian import Jacobian
from kfac_tags.estimation.splitting.parts import Index
from kfac_tags.kernels import grams, solvers
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.least_squares.problem import Problem

_ROUNDS, _PRECISION = 8, 1e-4  # the most of the refinement, and the correction at which it stops


class _Round(NamedTuple):
    """The state of the iterative refinement."""

    number: Array | int
    goes_on: Array | bool
    size: Array  # the square of the last correction
    solved: Array  # in the space of the samples
    direction: Leaves


class AmongSamples:
    """`φ = u + Oᵀ (O Oᵀ + λ I)⁻¹ (ε - O u)`. All devices solve the same system."""

    def __init__(self, problem: Problem, damping: Array, solver: solvers.Solver) -> None:
        self._problem, self._damping = problem, damping
        self._is_fit = problem.batch.analysis.has_objective
        self._solve = solvers.with_free_means(solver, _gram(problem), list(problem.roots.T))

    def _improved(self, target: Array, old: _Round) -> _Round:
        problem = self._problem
        change = self._solve(target - problem.times(old.direction) - self._damping * old.solved)
        step = problem.transposed_times(change)
        size = dot(step, step)
        direction = {
            i: jnp.where(size > old.size, a, a + step[i]) for i, a in old.direction.items()
        }
        goes_on = (size < old.size / 4) & (size > _PRECISION**2 * dot(direction, direction))
        return _Round(old.number + 1, goes_on, size, old.solved + change, direction)

    def _first(self, start: Leaves) -> _Round:
        zeros = jnp.zeros_like(self._problem.scales, self._damping.dtype)
        return _Round(0, True, jnp.full_like(self._damping, jnp.inf), zeros, start)

    def estimate(self, target: Array, start: Leaves) -> Leaves:
        return self._improved(target, self._first(start)).direction

    def solve(self, target: Array, start: Leaves) -> Leaves:
        """What a fit cannot reach is divided by the damping, and rounding lets some of it through.

        Iterative refinement takes that out again. A density's sampling noise is far larger.
        """
        if not self._is_fit:
            return self.estimate(target, start)
        improve, first = functools.partial(self._improved, target), self._first(start)
        last = lax.while_loop(lambda r: r.goes_on & (r.number < _ROUNDS), improve, first)
        return last.direction


def _gram(problem: Problem) -> Array:
    """`O Oᵀ`, after a typical score has been taken from those of each centred density.

    Only two micro-batches are held at once, so each is run again for each other.
    """
    batch, devices = problem.batch, problem.devices
    if not batch.has_equal_parts:
        raise ValueError(
            f'rule="spring" ({here()}) pairs each micro-batch with each other, and needs them '
            "equally large. Pass a `micro_batch_size` that divides each device's batch."
        )
    first, gather = Jacobian(batch.first()).gradients(), devices.gather if devices.axes else None
    typical = jax.tree.map(lambda a: a / devices.shards, devices.sum(first.typical()))

    def of_rows(forward: Forward, _: Index) -> tuple[None, Array]:
        rows = Jacobian(forward).gradients()

        def of_columns(other: Forward, _: Index) -> tuple[None, Array]:
            block = grams.sample_gram(rows, Jacobian(other).gradients(), typical, gather)
            return None, block.reshape(len(block), devices.shards, -1).T

        return None, lax.collapse(batch.in_turn(of_columns)[1].T, 1)

    if batch.count == devices.shards:
        own = grams.sample_gram(first, None, typical, gather)
    else:
        own = batch.in_turn(of_rows)[1]
    return problem.scales[:, None] * problem.of_all(own) * problem.scales
