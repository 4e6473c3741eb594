"""Each sample's gradient of the parameters that have no Kronecker block, from one backward pass."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import manual_axes
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.per_example import rows
from kfac_tags.estimation.per_example.rows import Rows
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.mapping import add_up, padded

_ELEMENTS = 2**24  # of the gradients that are held at once


class SampleGradients:
    """The gradients of some derived `leaves`, from the cotangents at the `sites` of their `uses`.

    Uses with fewer samples than others are padded with zeros.
    """

    def __init__(
        self,
        forward: Forward,
        leaves: Collection[int],
        uses: Collection[Use],
        sites: Sites,
    ) -> None:
        analysis = forward.analysis
        self._uses, self._dtype = list(uses), analysis.layout.dtype
        places = analysis.row_map.samples.of_use
        self._count = max((places[use].size for use in uses), default=1)
        read = [rows.read(forward, use, sites, places[use]) for use in uses]
        self._rows = jax.tree.map(lambda a: padded(a, self._count), read)

        def values(own: Leaves) -> list[Array]:
            return forward.run(analysis.row_map.derived.graph, forward.params | own)[0]

        self._values, self._pull = jax.vjp(values, {i: forward.params[i] for i in leaves})

    def each(self) -> Leaves:
        """[sample, *shape] for each leaf."""
        return jax.vmap(self._of_one, axis_size=self._count)(self._rows)

    def squares(self) -> Leaves:
        """The sum of their squares, of which only a part is held at a time."""
        elements = sum(math.prod(use.source.shape) for use in self._uses)
        if self._count * elements <= _ELEMENTS:
            return {i: (a * a).sum(0) for i, a in self.each().items()}

        def of_one(of_uses: list[Rows]) -> Leaves:
            return jax.tree.map(jnp.square, self._of_one(of_uses))

        return add_up(of_one, self._rows, max(_ELEMENTS // elements, 1))

    def _of_one(self, of_uses: list[Rows]) -> Leaves:
        shapes = [a.shape for a in self._values]
        sums = [jnp.zeros_like(a, jnp.promote_types(a.dtype, self._dtype)) for a in self._values]
        for use, own in zip(self._uses, of_uses):
            for i, part in rows.gradient(use, shapes, self._dtype, own).items():
                sums[i] += part if jnp.iscomplexobj(sums[i]) else part.real
        (found,) = self._pull(list(map(manual_axes.typed_like, sums, self._values)))
        return {i: a.astype(self._dtype) for i, a in found.items()}
