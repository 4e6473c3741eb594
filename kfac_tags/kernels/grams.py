"""The inner products of many samples' gradients, which are never all held at once.

Where the gradients will be centred, a typical one is taken from all of them first. That changes no
centred result, but a large part that all share would otherwise round the rest away.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import per_group, ratio, reciprocal
from kfac_tags.kernels.products import einsum, matmul

ELEMENTS = 2**25  # of the gradients that are held at once
# Joins the samples of all devices along the leading axis. With one device it is None.
Gather = Callable[[Array], Array] | None
Layer = tuple[Array, Array]  # inputs and cotangents, [sample, repeat, group, feature]


class Gradients(NamedTuple):
    """Some samples' gradients. A layer's sums the outer products of its sides over the repeats."""

    layers: list[Layer]
    columns: list[Array]  # [sample, n]: parts that are given as they are
    roots: Array  # [sample, centred density]: the root of the sample's weight in it, or 0

    def typical(self) -> "Gradients":
        """For each centred density, the gradient of median length, without its weight."""
        squares: Any = sum(((a**2).sum(3) * (b**2).sum(3)).sum((1, 2)) for a, b in self.layers)
        squares += sum((a**2).sum(1) for a in self.columns)
        order = jnp.argsort(ratio(jnp.reshape(squares, (-1, 1)), self.roots**2, jnp.inf), 0)
        densities = jnp.arange(self.roots.shape[1])
        chosen = order[jnp.maximum((self.roots > 0).sum(0) - 1, 0) // 2, densities]
        scales = reciprocal(self.roots[chosen, densities])

        def unweighted(a: Array) -> Array:
            return per_group(a[chosen], scales) if len(scales) else a[:0]

        layers = [(a[chosen], unweighted(b)) for a, b in self.layers]
        return Gradients(layers, list(map(unweighted, self.columns)), self.roots[chosen])


class _Pairing(NamedTuple):
    """The samples of the rows and of the columns of a Gram matrix."""

    roots: tuple[Array, Array]
    gather: Gather
    is_symmetric: bool  # whether they are the same on each device

    def of_columns(self, a: Array) -> Array:
        return self.gather(a) if self.gather else a

    def inner(self, flatten: Callable[[Any], Array], own: Any, other: Any, typical: Any) -> Array:
        """The inner products of the vectors that `flatten` makes, less the typical ones."""

        def shifted(part: Any, roots: Array) -> Array:
            vectors = flatten(part)
            return vectors - matmul(roots, flatten(typical)) if roots.shape[1] else vectors

        rows = shifted(own, self.roots[0])
        columns = rows if self.is_symmetric else shifted(other, self.roots[1])
        return einsum("ni,mi->nm", rows, self.of_columns(columns))


def sample_gram(
    own: Gradients, other: Gradients | None, typical: Gradients, gather: Gather
) -> Array:
    """The inner products [own sample, other sample of any device], less the `typical` gradients.

    Without `other`, the samples meet themselves.
    """
    second = own if other is None else other
    pairing = _Pairing((own.roots, second.roots), gather, other is None)
    # One product of a concatenation takes twice as long on a CPU as a product for each part.
    gram, held = 0 * own.roots.sum(1)[:, None] * pairing.of_columns(second.roots.sum(1)), 0
    for parts in zip(own.columns, second.columns, typical.columns, strict=True):
        gram += pairing.inner(lambda a: a, *parts)
    for layers in zip(own.layers, second.layers, typical.layers, strict=True):
        (count, repeats, groups, i), o = layers[0][0].shape, layers[0][1].shape[-1]
        if repeats**2 * (i + o) < i * o:
            gram = _add_by_rows(pairing, *layers, gram)
        elif (held := held + count * groups * i * o) <= ELEMENTS:
            gram += pairing.inner(_flat_gradients, *layers)
        else:
            gram = _add_by_strips(pairing, layers, gram)
    return gram


def _flat_gradients(layer: Layer) -> Array:
    return lax.collapse(einsum("nrgi,nrgo->ngio", *layer), 1)


def _add_by_rows(pairing: _Pairing, own: Layer, other: Layer, typical: Layer, gram: Array) -> Array:
    """Adds a layer's inner products to `gram`, without building any sample's gradient.

    The inner product of two outer products is the product of their sides' inner products. With
    the typical gradient `ā ⊗ ḡ`, and the sides' differences `α` and `γ` from it, what is left of
    `a ⊗ g` is `α ⊗ (γ + ḡ) + ā ⊗ γ`. No large terms cancel in that.
    """
    (_, repeats, groups, _), roots = own[0].shape, pairing.roots
    # How much of each typical side a sample has: all of its inputs, and its share of the cotangent.
    shares = [[jnp.sign(u) for u in roots], list(roots)]
    sides = []
    for rows, columns, usual, (left, right) in zip(own, other, typical, shares):
        rows, columns = (
            a - einsum("nk,krgi->nrgi", share, usual) if len(usual) else a
            for a, share in ((rows, left), (columns, right))
        )
        arrays = (jnp.moveaxis(a, 0, 2) for a in (rows, pairing.of_columns(columns), usual))
        sides.append((*arrays, left, pairing.of_columns(right)))

    # On one device, the pairs of repeats below the diagonal give the transpose of those above.
    is_half = pairing.is_symmetric and not pairing.gather
    pairs = [(r, s) for r in range(repeats) for s in range(r if is_half else 0, repeats)]
    places = jnp.array([(r, s, g) for r, s in pairs for g in range(groups)])

    def add(total: Array, place: Array) -> tuple[Array, None]:
        r, s, g = place
        (a, a_right, a_left, a_both), (b, b_right, b_left, b_both) = (
            _side_products(rows[r, g], columns[s, g], usual[r, g], usual[s, g], left, right)
            for rows, columns, usual, left, right in sides
        )
        found = a * (b + b_right + b_left + b_both) + a_both * b
        found += a_right * (b + b_left) + a_left * (b + b_right)
        return total + found * (jnp.where(r == s, 1, 2) if is_half else 1), None

    gram = lax.scan(add, gram, places)[0]
    return (gram + gram.T) / 2 if is_half else gram


def _side_products(
    rows: Array, columns: Array, of_rows: Array, of_columns: Array, left: Array, right: Array
) -> tuple[Any, ...]:
    """The inner products of the differences, and those with the typical side in their places.

    That stands on the right, on the left, and then on both sides. `left` and `right` say how much
    each sample has of the typical sides `of_rows` and `of_columns`.
    """

    def inner(x: Array, y: Array) -> Array:
        return einsum("ni,mi->nm", x, y)

    def thin(x: Array, y: Array) -> Any:
        # Unlike a product, a sum over the few densities fuses with the terms around it.
        return sum(x[:, k, None] * y[:, k] for k in range(x.shape[1]))

    return (
        inner(rows, columns),
        thin(inner(rows, of_columns), right),
        thin(left, inner(columns, of_rows)),
        thin(matmul(left, inner(of_rows, of_columns)), right),
    )


def _add_by_strips(pairing: _Pairing, layers: tuple[Layer, ...], gram: Array) -> Array:
    """Builds the gradients of a few of the layer's inputs at a time.

    The loop also keeps the compiler from building those of several layers at once.
    """
    (count, _, groups, inputs), outputs = layers[0][0].shape, layers[0][1].shape[-1]
    strips = min(count * groups * inputs * outputs // ELEMENTS + 2, inputs)

    def cut(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0)] * 3 + [(0, -inputs % strips)])
        return jnp.moveaxis(a.reshape(*a.shape[:3], strips, a.shape[3] // strips), 3, 0)

    def add(total: Array, strip: list[Array]) -> tuple[Array, None]:
        parts = ((a, b) for a, (_, b) in zip(strip, layers))
        return total + pairing.inner(_flat_gradients, *parts), None

    return lax.scan(add, gram, [cut(a) for a, _ in layers])[0]
