"""Solves with the matrix `OᵀO`, whose cost grows only linearly with the rows of a batch."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import ratio, reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.jacobian import Jacobian, as_vector
from kfac_tags.estimation.splitting.parts import Index
from kfac_tags.kernels import solvers
from kfac_tags.kernels.mapping import add_chunks
from kfac_tags.kernels.products import einsum, matmul
from kfac_tags.optim.least_squares.problem import Problem

_ELEMENTS = 2**21  # of the rows of `O` that are built at once, unless they are fewer than `_ROWS`
_ROWS = 1024
_STRIP, _MOST_STRIPS = 256, 4  # the columns of the narrowest strip of `O`, and their number
_ROUNDS, _SETTLED = 24, 1e-3  # a round that adds less than this part to the fall is the last


class _Round(NamedTuple):
    """The state of the conjugate gradients."""

    number: Array | int
    solution: Array
    residual: Array  # in the space of the samples
    direction: Array
    size: Array  # of the last gradient, in the preconditioner's norm
    gain: Array  # of the last round
    fall: Array  # of all rounds


class AmongParameters:
    """`φ = (OᵀO + λ I)⁻¹ (Oᵀε + λ u)`."""

    def __init__(self, problem: Problem, damping: Array, solver: solvers.Solver) -> None:
        self._problem, self._damping = problem, damping
        self._solve = solver(_gram(problem))

    def _slopes(self, target: Array, start: Array) -> Array:
        problem = self._problem
        gradient = problem.layout.ravel(problem.transposed_times(problem.centred(target)))
        return gradient + self._damping * start

    def estimate(self, target: Array, start: Leaves) -> Leaves:
        layout = self._problem.layout
        return layout.unravel(self._solve(self._slopes(target, layout.ravel(start))))

    def solve(self, target: Array, start: Leaves) -> Leaves:
        """Forming `OᵀO` loses the singular values below the root of the rounding.

        A precise fit needs them. So the factor only preconditions conjugate gradients, which take
        their products from `O` itself (CGLS). They end after two rounds if nothing was lost.
        """
        problem, layout = self._problem, self._problem.layout
        if not problem.batch.analysis.has_objective:
            return self.estimate(target, start)
        centre = layout.ravel(start)

        def advance(old: _Round) -> _Round:
            slopes = self._slopes(old.residual, centre - old.solution)
            fresh = self._solve(slopes)
            size = matmul(fresh, slopes)
            direction = fresh + ratio(size, old.size) * old.direction
            image, slope = problem.times(layout.unravel(direction)), matmul(direction, slopes)
            rate = ratio(slope, matmul(image, image) + self._damping * matmul(direction, direction))
            moved, gain = (
                (old.solution + rate * direction, old.residual - rate * image),
                rate * slope,
            )
            return _Round(old.number + 1, *moved, direction, size, gain, old.fall + gain)

        def goes_on(state: _Round) -> Array:
            return (state.number == 0) | (state.gain > _SETTLED * state.fall) & (
                state.number < _ROUNDS
            )

        zeros, zero = jnp.zeros_like(centre), jnp.zeros_like(centre, shape=())
        first = _Round(0, zeros, target, zeros, zero, zero, zero)
        return layout.unravel(lax.while_loop(goes_on, advance, first).solution)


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
