"""Solves with the matrix `OᵀO`, whose cost grows only linearly with the rows of a batch."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.batches.partition import Index
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.jacobian import Jacobian, as_vector
from kfac_tags.kernels import solvers
from kfac_tags.kernels.mapping import add_chunks
from kfac_tags.kernels.products import einsum
from kfac_tags.optim.least_squares.problem import Problem

_ELEMENTS = 2**21  # of the rows of `O` that are built at once, unless they are fewer than `_ROWS`
_ROWS = 1024
_STRIP, _MOST_STRIPS = 256, 4  # the columns of the narrowest strip of `O`, and their number


class AmongParameters:
    """`φ = (OᵀO + λ I)⁻¹ (Oᵀε + λ u)`."""

    def __init__(self, problem: Problem, damping: Array, is_tuned: bool) -> None:
        self._problem, self._damping = problem, damping
        self._solve = solvers.damped_solver(_gram(problem), damping, False, is_tuned)

    def estimate(self, target: Array, start: Leaves) -> Leaves:
        problem, layout = self._problem, self._problem.layout
        gradient = layout.ravel(problem.transposed_times(problem.centred(target)))
        return layout.unravel(self._solve(gradient + self._damping * layout.ravel(start)))

    def solve(self, target: Array, start: Leaves) -> Leaves:
        return self.estimate(target, start)


def _gram(problem: Problem) -> Array:
    """`OᵀO`, centred as tagged. Of the pairs of strips of `O`, it multiplies only half."""
    size = problem.layout.size
    strips = max(min(size // _STRIP, _MOST_STRIPS), 1)
    edges = [size * i // strips for i in range(strips + 1)]

    def of_part(forward: Forward, _: Index) -> tuple[Any, None]:
        def of_chunk(chunk: Any) -> Any:
            gradients, roots = chunk
            each = jax.tree.map(lambda a: a[:, None], gradients)
            rows = jax.vmap(lambda one: as_vector(forward.analysis, one))(each)
            cut = [rows[:, a:b] for a, b in itertools.pairwise(edges)]
            pairs = itertools.combinations_with_replacement(range(strips), 2)
            blocks = {(i, j): einsum("ni,nj->ij", cut[i], cut[j]) for i, j in pairs}
            return blocks, einsum("nk,ni->ki", roots, rows)

        jacobian = Jacobian(forward)
        stacks = jacobian.gradients(), jacobian.centring_roots()
        sums = add_chunks(of_chunk, stacks, max(_ELEMENTS // size, _ROWS))
        return jax.tree.map(lambda a: problem.share(forward) * a, sums), None

    blocks, sums = problem.devices.sum(problem.batch.in_turn(of_part)[0])
    gram = jnp.block(
        [[blocks[i, j] if i <= j else blocks[j, i].T for j in range(strips)] for i in range(strips)]
    )
    if not len(sums):
        return gram
    return gram - einsum("k,ki,kj->ij", reciprocal((problem.roots**2).sum(0)), sums, sums)
