"""Each sample's gradient of the parameters that have no Kronecker block, from one backward pass."""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import devices
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example import rows
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.products import einsum
from kfac_tags.tracer.graph import Var

_ELEMENTS = 2**24  # of the gradients that are held at once
# The inputs, if the use has any, and the cotangents: [sample, repeat, group, feature].
Rows = tuple[Array | None, Array]


class SampleGradients:
    """The gradients of some derived `leaves`, from the cotangents at the `sites` of their `uses`.

    Uses with fewer samples than others are padded with zeros.
    """

    def __init__(
        self,
        forward: Forward,
        leaves: Collection[int],
        uses: Collection[Use],
        sites: Mapping[Var, Array],
    ) -> None:
        self._forward, self._uses, analysis = forward, list(uses), forward.analysis
        self._places, self._dtype = analysis.batch_axes.samples.of_use, analysis.layout.dtype
        self._count = max((self._places[use].size for use in uses), default=1)
        self._rows = [self._read(use, sites[use.y]) for use in uses]

        def values(own: Leaves) -> list[Array]:
            return forward.run(analysis.batch_axes.derived.graph, forward.params | own)[0]

        self._values, self._pull = jax.vjp(values, {i: forward.params[i] for i in leaves})

    def each(self) -> Leaves:
        """[sample, *shape] for each leaf."""
        return jax.vmap(self._of_one, axis_size=self._count)(self._rows)

    def squares(self) -> Leaves:
        """The sum of their squares, of which only a part is held at a time."""
        elements = sum(math.prod(use.source.shape) for use in self._uses)
        parts = -(-self._count * elements // _ELEMENTS)
        if parts <= 1:
            return {i: (a * a).sum(0) for i, a in self.each().items()}
        size = -(-self._count // parts)

        def add(sums: Leaves, some: list[Rows]) -> tuple[Leaves, None]:
            found = jax.vmap(self._of_one)(some)
            return {i: a + (found[i] ** 2).sum(0) for i, a in sums.items()}, None

        cut = jax.tree.map(
            lambda a: _padded(a, parts * size).reshape(parts, size, *a.shape[1:]), self._rows
        )
        zeros = {i: devices.zeros(a.shape[1:], a) for i, a in jax.eval_shape(self.each).items()}
        return lax.scan(add, zeros, cut)[0]

    def _read(self, use: Use, cotangent: Array) -> Rows:
        x = rows.inputs(use, self._forward.input_of(use)) if use.x else None
        pair = x, rows.outputs(use, cotangent)
        place = self._places[use]
        return jax.tree.map(lambda a: _padded(rows.by_example(a, place), self._count), pair)

    def _of_one(self, pairs: list[Rows]) -> Leaves:
        shapes = [a.shape for a in self._values]
        sums = [jnp.zeros_like(a, jnp.promote_types(a.dtype, self._dtype)) for a in self._values]
        for use, (x, g) in zip(self._uses, pairs):
            g = g.astype(jnp.promote_types(g.dtype, self._dtype))
            if x is None:
                gradient = g.sum(0)[:, None]
            else:
                if rows.is_lookup(use):
                    x = jax.nn.one_hot(x[..., 0], use.source.shape[1], dtype=g.dtype)
                gradient = einsum("rgi,rgo->gio", rows.where_reached(x, g).astype(g.dtype), g)
            for i, part in use.source.scatter(
                rows.times(gradient, use.source.slope()), shapes
            ).items():
                sums[i] += part if jnp.iscomplexobj(sums[i]) else part.real
        (found,) = self._pull(list(map(devices.typed_like, sums, self._values)))
        return {i: a.astype(self._dtype) for i, a in found.items()}


def _padded(a: Array, count: int) -> Array:
    return jnp.pad(a, [(0, count - len(a))] + [(0, 0)] * (a.ndim - 1)) if len(a) < count else a
