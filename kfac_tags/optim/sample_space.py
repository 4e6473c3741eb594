"""Solves the damped Gauss-Newton system of a batch in the space of its samples.

The whitened Jacobian `O` has a row for each sample and output. Each device holds its own rows, in
the order of its micro-batches, and all devices solve the same system.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import quotient, reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.batches.partition import Index
from kfac_tags.estimation.batches.split_batch import SplitBatch
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import coloured, whitened
from kfac_tags.estimation.per_example.jacobian import Jacobian
from kfac_tags.kernels import grams, solvers
from kfac_tags.kernels.reductions import dot

_ROUNDS, _PRECISION = 8, 1e-4  # the most of the refinement, and the correction at which it stops


class _Round(NamedTuple):
    """The state of the iterative refinement."""

    number: Array | int
    goes_on: Array | bool
    size: Array  # the square of the last correction
    solved: Array  # in the space of the samples
    direction: Leaves


class System:
    """`O` on all parts of a `batch`. The parts of a device must be equally large."""

    def __init__(self, batch: SplitBatch, damping: Array) -> None:
        self._batch, self._devices = batch, batch.devices
        self._gather = batch.devices.gather if batch.devices.axes else None

        def weighed(forward: Forward, _: Index) -> tuple[Array, Any]:
            jacobian, mass = Jacobian(forward), batch.mass(forward)
            return mass, (jnp.full(jacobian.size, mass), jacobian.centring_roots())

        mass, (masses, self._roots) = batch.in_turn(weighed)
        self._total = self._devices.sum(mass)
        # What each row is multiplied by, so that the parts' losses add up to the batch's.
        self._scales = self._of_all(jnp.sqrt(masses * reciprocal(self._total)))
        self._damping, self._solve = damping, self._solver(damping)

    def _of_all(self, rows: Array) -> Array:
        """This device's `rows`, joined with those of the others."""
        return self._gather(rows) if self._gather else rows

    def derivatives(self) -> tuple[Array, Leaves]:
        """`ε` and `r` in the gradient `Oᵀε + r`, where `r` is of the values without curvature."""

        def of_part(forward: Forward, _: Index) -> tuple[Leaves, Array]:
            found, left = [], []
            for loss, tag in zip(forward.losses, forward.analysis.tags):
                cotangents = forward.input_cotangents(tag)
                roots = coloured(loss, [jnp.ones_like(a) for a in loss.inputs])
                found.append(list(map(quotient, cotangents, roots)))
                left.append([jnp.where(root == 0, a, 0) for a, root in zip(cotangents, roots)])
            share = self._batch.mass(forward) * reciprocal(self._total)
            rest = {i: share * a for i, a in forward.pull(left)[0].items()}
            return rest, Jacobian(forward).flat(found)

        rest, derivatives = self._batch.in_turn(of_part)
        return self._scales * self._of_all(derivatives), self._devices.sum(rest)

    def _times(self, direction: Leaves) -> Array:
        """`O @ direction`."""
        own = self._batch.in_turn(lambda forward, _: (None, Jacobian(forward).times(direction)))[1]
        return self._scales * self._of_all(own)

    def _transposed_times(self, vector: Array) -> Leaves:
        """`Oᵀ @ vector`."""
        own = (self._scales * vector).reshape(self._devices.shards, -1)[self._devices.index]

        def of_part(forward: Forward, index: Index) -> tuple[Leaves, None]:
            jacobian = Jacobian(forward)
            return jacobian.transposed_times(own.reshape(-1, jacobian.size)[index]), None

        return self._devices.sum(self._batch.in_turn(of_part)[0])

    def _gram(self) -> Array:
        """`O Oᵀ`, after a typical score has been taken from those of each centred density.

        Only two micro-batches are held at once, so each is run again for each other.
        """
        batch, shards = self._batch, self._devices.shards
        first = Jacobian(batch.first()).gradients()
        typical = jax.tree.map(lambda a: a / shards, self._devices.sum(first.typical()))
        if batch.count == shards:
            own = grams.sample_gram(first, None, typical, self._gather)
        else:

            def of_rows(forward: Forward, _: Index) -> tuple[None, Array]:
                rows = Jacobian(forward).gradients()

                def of_columns(other: Forward, _: Index) -> tuple[None, Array]:
                    columns = Jacobian(other).gradients()
                    block = grams.sample_gram(rows, columns, typical, self._gather)
                    return None, block.reshape(len(block), shards, -1).T

                return None, lax.collapse(batch.in_turn(of_columns)[1].T, 1)

            own = batch.in_turn(of_rows)[1]
        return self._scales[:, None] * self._of_all(own) * self._scales

    def _solver(self, damping: Array) -> Callable[[Array], Array]:
        """Applies `(O Oᵀ + damping · I)⁻¹`, with `O` centred as tagged."""
        roots = list(self._scales * self._of_all(self._roots).T)
        is_density = not self._batch.analysis.has_objective
        solver = functools.partial(solvers.damped_solver, damping=damping, is_noisy=is_density)
        return solvers.with_free_means(solver, self._gram(), roots)

    def solve(self, derivatives: Array, start: Leaves) -> Leaves:
        """`start + Oᵀ (O Oᵀ + damping · I)⁻¹ (derivatives - O start)`.

        What a fit cannot reach is divided by the damping, and rounding lets some of that through.
        Iterative refinement takes it out again. A density's sampling noise is far larger.
        """
        solve, damping = self._solve, self._damping

        def improve(old: _Round) -> _Round:
            change = solve(derivatives - self._times(old.direction) - damping * old.solved)
            step = self._transposed_times(change)
            size = dot(step, step)
            direction = {
                i: jnp.where(size > old.size, a, a + step[i]) for i, a in old.direction.items()
            }
            goes_on = (size < old.size / 4) & (size > _PRECISION**2 * dot(direction, direction))
            return _Round(old.number + 1, goes_on, size, old.solved + change, direction)

        zeros = jnp.zeros_like(self._scales, damping.dtype)
        first = _Round(0, True, jnp.full_like(damping, jnp.inf), zeros, start)
        if not self._batch.analysis.has_objective:
            return improve(first).direction
        return lax.while_loop(lambda r: r.goes_on & (r.number < _ROUNDS), improve, first).direction

    def correction(self, step: Leaves) -> Leaves:
        """What to add to `step`, so that the outputs end where their linearisation predicts.

        It is half the geodesic acceleration (Transtrum and Sethna, 2012), from one difference.
        """

        def of_part(forward: Forward, _: Index) -> tuple[None, Array]:
            jacobian, changes = Jacobian(forward), forward.changes(step)
            found = jacobian.flat(list(map(whitened, forward.losses, changes)))
            return None, jacobian.times(step) - found

        missing = self._scales * self._of_all(self._batch.in_turn(of_part)[1])
        return self._transposed_times(self._solve(missing))
