"""The linearisation of a batch: its whitened Jacobian `O`, with a row for each sample and output.

Each device holds its own rows, in the order of its micro-batches. Vectors with one number for each
row are those of all devices.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import quotient, reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import coloured, whitened
from kfac_tags.estimation.per_example.jacobian import Jacobian, count_rows
from kfac_tags.estimation.splitting.parts import Index
from kfac_tags.estimation.splitting.split_batch import SplitBatch


class Problem:
    """`O` on all parts of a `batch`.

    Attributes:
        scales: what each row is multiplied by, so that the parts' losses add up to the batch's.
        roots: [row, centred density], the root of each row's weight in that density.
    """

    def __init__(self, batch: SplitBatch) -> None:
        self.batch, self.devices, self.layout = batch, batch.devices, batch.analysis.layout

        def weighed(forward: Forward, _: Index) -> tuple[Array, Any]:
            jacobian, mass = Jacobian(forward), batch.mass(forward)
            return mass, (jnp.full(jacobian.size, mass), jacobian.centring_roots())

        mass, (masses, roots) = batch.in_turn(weighed)
        self._total = self.devices.sum(mass)
        self.scales = self.of_all(jnp.sqrt(masses * reciprocal(self._total)))
        self.roots = self.scales[:, None] * self.of_all(roots)

    def of_all(self, rows: Array) -> Array:
        """This device's `rows`, joined with those of the others."""
        return self.devices.joined(rows) if self.devices.axes else rows

    def share(self, forward: Forward) -> Array:
        """What one part weighs in the batch."""
        return self.batch.mass(forward) * reciprocal(self._total)

    def derivatives(self) -> tuple[Array, Leaves]:
        """`ε` and `r` in the gradient `Oᵀε + r`, where `r` is of the values without curvature."""

        def of_part(forward: Forward, _: Index) -> tuple[Leaves, Array]:
            found, left = [], []
            for loss, tag in zip(forward.losses, forward.analysis.tags):
                cotangents = forward.input_cotangents(tag)
                roots = coloured(loss, [jnp.ones_like(a) for a in loss.inputs])
                found.append(list(map(quotient, cotangents, roots)))
                left.append([jnp.where(root == 0, a, 0) for a, root in zip(cotangents, roots)])
            rest = {i: self.share(forward) * a for i, a in forward.pull(left)[0].items()}
            return rest, Jacobian(forward).flat(found)

        rest, derivatives = self.batch.in_turn(of_part)
        return self.scales * self.of_all(derivatives), self.devices.sum(rest)

    def _by_rows(self, of_part: Callable[[Forward], Array]) -> Array:
        return self.scales * self.of_all(self.batch.in_turn(lambda f, _: (None, of_part(f)))[1])

    def times(self, direction: Leaves) -> Array:
        """`O @ direction`."""
        return self._by_rows(lambda forward: Jacobian(forward).times(direction))

    def changes(self, step: Leaves) -> Array:
        """What `O @ step` is the linearisation of."""

        def of_part(forward: Forward) -> Array:
            changes = map(whitened, forward.losses, forward.changes(step))
            return Jacobian(forward).flat(list(changes))

        return self._by_rows(of_part)

    def transposed_times(self, vector: Array) -> Leaves:
        """`Oᵀ @ vector`."""
        own = (self.scales * vector).reshape(self.devices.shards, -1)[self.devices.index]

        def of_part(forward: Forward, index: Index) -> tuple[Leaves, None]:
            jacobian, start = Jacobian(forward), index * count_rows(self.batch.analysis)
            rows = lax.dynamic_slice_in_dim(own, start, jacobian.size)
            return jacobian.transposed_times(rows), None

        return self.devices.sum(self.batch.in_turn(of_part)[0])

    def centred(self, vector: Array) -> Array:
        """`vector` without the mean of each centred density."""
        means = (self.roots * vector[:, None]).sum(0) * reciprocal((self.roots**2).sum(0))
        return vector - (self.roots * means).sum(1)
