"""Turns the backward passes of one batch into the moments of each block."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.factors import Dense, Form
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.estimation.factors.masks import Masks, counted_rows, row_weights
from kfac_tags.estimation.factors.moments import Means, Measurement, RowSums, Scores
from kfac_tags.estimation.passes import centring, probes
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.per_example import rows
from kfac_tags.estimation.per_example.by_sample import SampleGradients
from kfac_tags.graph_matcher.batch.samples import SINGLE
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels import patches
from kfac_tags.kernels.reductions import total


class _Pair(NamedTuple):
    """One pair of factors, and the uses that add to it: all of a matrix's in one orientation."""

    name: str  # of the block
    matrix: Matrix
    uses: list[Use]
    input_form: Form
    output_form: Form


class _Backward(NamedTuple):
    """What backward passes contribute. Those of several passes add up."""

    outputs: list[Array]  # the output factor of each pair
    reached: list[Array]  # for each use in a pair, [row, group]: whether its cotangent is not 0
    diagonals: Leaves


def measure(
    forward: Forward, key: Array, layout: Layout | None = None, mode: str | None = None
) -> Measurement:
    """The moments of the batch of `forward`, in a `mode`, or in the one that the options name.

    A `layout` may choose some of the blocks and diagonals.
    """
    meter = _Meter(forward, layout or forward.analysis.layout)
    mode = mode or forward.analysis.mode
    if not forward.analysis.knows_loss:
        return meter.finish(_of_gradient(meter), ())

    def backward(cotangents: probes.Cotangents) -> _Backward:
        return meter.backward(*forward.pull(cotangents))

    if mode == "exact":
        found = probes.sum_exact(forward, backward)
    else:
        found = backward((probes.sampled if mode == "sampled" else probes.empirical)(forward, key))
    return meter.finish(found, centring.mean_scores(forward))


def _of_gradient(meter: "_Meter") -> _Backward:
    """The gradient's own backward pass, at the scale that the empirical mode would have."""
    forward = meter.forward
    found, weights = meter.backward(forward.gradient, forward.cotangents), forward.signed_weights
    # The cotangents hold each loss value's weight, where a probe holds its root.
    scale = total(abs(w).sum() for w in weights) * reciprocal(total((w * w).sum() for w in weights))
    outputs, diagonals = jax.tree.map(lambda a: scale * a, (found.outputs, found.diagonals))
    return _Backward(outputs, found.reached, diagonals)


class _Meter:
    """Builds the output factors from each backward pass, and the input factors after the last."""

    def __init__(self, forward: Forward, layout: Layout) -> None:
        self.forward, analysis = forward, forward.analysis
        self.match, self.layout = analysis.match, layout
        self.reduced, self.dtype = analysis.row_map.reduced, analysis.layout.dtype
        wanted = {block.name: block.forms for block in layout.blocks}
        self.pairs = [
            _Pair(block.name, matrix, uses, *forms)
            for matrix, block in zip(self.match.matrices, analysis.layout.blocks)
            if block.name in wanted
            for uses, forms in zip(
                matrix.orientations, (wanted[block.name], wanted[block.name][::-1])
            )
        ]
        self.uses = [use for pair in self.pairs for use in pair.uses]
        self.by_sample = analysis.by_sample.intersection(layout.diagonals)

    def backward(self, gradient: Leaves, sites: Sites) -> _Backward:
        return _Backward(
            [self._gram(pair.output_form, self._output_rows(pair, sites)) for pair in self.pairs],
            [(rows.outputs(use, sites[use.y]) != 0).any(-1) for use in self.uses],
            self._diagonals(gradient, sites),
        )

    def finish(self, backward: _Backward, means: Iterable[centring.MeanScore]) -> Measurement:
        layout = self.layout
        masks = counted_rows(self.forward, dict(zip(self.uses, backward.reached)))
        counts = [self._count(pair, masks) for pair in self.pairs]
        inputs = [self._input_factor(pair, masks) for pair in self.pairs]
        diagonals = {i: jnp.zeros(layout.shapes[i], self.dtype) for i in layout.diagonals}
        scores = [self._scores(mean, counts) for mean in means]
        totals = [self._input_rows(t, masks, 1).sum(0, self.dtype) for t in self.pairs if scores]
        masses = [self._row_weights(pair, masks) for pair in self.pairs]
        counts = [count if a is None else a.sum(0) for count, a in zip(counts, masses)]
        return Measurement(
            Means(
                self._by_block(backward.outputs),
                layout.named(diagonals | backward.diagonals),
                scores,
            ),
            RowSums(self.forward.count, *map(self._by_block, (inputs, counts, totals))),
        )

    def _by_block(self, arrays: list[Array]) -> dict[str, tuple[Array, ...]]:
        """One array for each pair, by the name of its block."""
        blocks: dict[str, tuple[Array, ...]] = collections.defaultdict(tuple)
        for pair, array in zip(self.pairs, arrays):
            blocks[pair.name] += (array,)
        return dict(blocks)

    def _joined(self, pair: _Pair, of: Callable[[Use], Array]) -> Array:
        """Concatenates the rows that `of` gives for each use of a pair.

        Under sharing="reduce", the rows of one example are added up first.
        """
        reduced = [
            rows.by_example(of(use), self.reduced[use]).sum(1)
            for use in pair.uses
            if use in self.reduced
        ]
        rest = [of(use) for use in pair.uses if use not in self.reduced]
        return jnp.concatenate(
            [functools.reduce(operator.add, reduced), *rest] if reduced else rest
        )

    def _gram(self, form: Form, read: Array) -> Array:
        return form.gram(meshes.by_groups(read))

    def _row_dtype(self, pair: _Pair, use: Use, array: Array) -> Any:
        """Rows stay in bfloat16 if nothing is computed from them but their products."""
        is_plain = use not in self.reduced and all(a is None for a in pair.matrix.slopes[use])
        is_narrow = (array.dtype, self.dtype) == (jnp.bfloat16, jnp.float32)
        return array.dtype if is_plain and is_narrow else self.dtype

    def _output_rows(self, pair: _Pair, sites: Sites) -> Array:
        def of(use: Use) -> Array:
            dtype = self._row_dtype(pair, use, sites[use.y])
            return rows.cotangents(pair.matrix, use, sites[use.y], dtype)

        return self._joined(pair, of)

    def _input_rows(self, pair: _Pair, masks: Masks, power: float = 0.5) -> Array:
        """The layer's inputs, with zeros for padding, times a `power` of their samples' weights."""

        def of(use: Use) -> Array:
            inputs = rows.inputs(use, self.forward.input_of(use))
            features = rows.features(pair.matrix, use, inputs, self._row_dtype(pair, use, inputs))
            return jnp.where(masks[use][..., None], features, 0)

        joined = self._joined(pair, of)
        if any(use in self.reduced for use in pair.uses):
            joined *= reciprocal(self._repeats(pair, masks))[..., None]
        weights = self._row_weights(pair, masks)
        return joined if weights is None else joined * weights[..., None] ** power

    def _row_weights(self, pair: _Pair, masks: Masks) -> Array | None:
        """The weight [row, group] of each row's sample, or None if all samples weigh the same."""
        own = {use: row_weights(self.forward, use) for use in pair.uses}
        if all(a is None for a in own.values()):
            return None

        def of(use: Use) -> Array:
            weights, mask = own[use], masks[use].astype(self.dtype)
            return mask if weights is None else mask * weights[:, None]

        return self._joined(pair, of) * reciprocal(self._repeats(pair, masks))

    def _repeats(self, pair: _Pair, masks: Masks) -> Array:
        return self._joined(pair, lambda use: masks[use].astype(self.dtype))

    def _count(self, pair: _Pair, masks: Masks) -> Array:
        return (self._repeats(pair, masks) > 0).sum(0).astype(self.dtype)

    def _input_factor(self, pair: _Pair, masks: Masks) -> Array:
        if self._row_weights(pair, masks) is not None:
            return self._gram(pair.input_form, self._input_rows(pair, masks))
        matrix, parts, rest = pair.matrix, [], []
        for use in pair.uses:
            x, expands = self.forward.input_of(use), use not in self.reduced
            plain = expands and pair.input_form is Dense and matrix.slopes[use][0] is None
            if expands and rows.is_lookup(use):
                parts.append(self._lookups(matrix, use, masks[use]))
            elif plain and patches.is_suited(use.kind, x.shape, masks[use]):
                x = x.astype(self.dtype)
                parts.append(patches.input_factor(use.kind, x, masks[use], matrix.has_bias))
            else:
                rest.append(use)
        if rest:
            read = self._input_rows(pair._replace(uses=rest), masks)
            parts.append(self._gram(pair.input_form, read))
        return functools.reduce(operator.add, parts)

    def _lookups(self, matrix: Matrix, use: Use, mask: Array) -> Array:
        """The input factor of a lookup, without its one-hot rows: how often each entry is read."""
        ids = rows.inputs(use, self.forward.input_of(use))[..., 0]
        counts = jnp.zeros((ids.shape[1], matrix.input_width(use)), self.dtype)
        counts = counts.at[jnp.arange(len(counts)), ids].add((mask & (ids >= 0)).astype(self.dtype))
        slope = matrix.slopes[use][0]
        return rows.times(rows.times(counts, slope), slope)

    def _diagonals(self, gradient: Leaves, sites: Sites) -> Leaves:
        squares: dict[int, Any] = collections.defaultdict(int)
        for leaf, part in self._parts(gradient, sites, lambda g: (g * g).sum(0), 2):
            squares[leaf] += part
        if leaves := sorted(self.by_sample):
            uses = self.forward.analysis.row_map.derived.uses(leaves)
            squares |= SampleGradients(self.forward, leaves, uses, sites).squares()
        return squares

    def _parts(
        self, gradient: Leaves, sites: Sites, over_rows: Callable[[Array], Array], power: int
    ) -> Iterator[tuple[int, Array]]:
        """Reduces the rows' gradients of each parameter that has a diagonal, one use at a time.

        Args:
            over_rows: adds up gradients [row, ...], or their squares.
            power: 1 or 2, as `over_rows` is linear or quadratic. Constant gains enter with it.
        """
        if not self.layout.diagonals:
            return
        # Passes have independent signs or columns, so the square of the batch's total gradient
        # has no cross terms between examples on average.
        for leaf in sorted({*self.match.refused, *self.match.generic} - self.by_sample):
            yield leaf, gradient[leaf].astype(self.dtype) ** power
        examples: dict[int, Any] = collections.defaultdict(int)
        for use in self.match.elementwise:
            if self.by_sample.issuperset(use.source.leaves):
                continue
            if use in self.reduced:
                of_one = functools.partial(rows.gradient, use, self.layout.shapes, self.dtype)
                own = rows.read(self.forward, use, sites, self.reduced[use])
                for leaf, part in jax.vmap(of_one)(own).items():
                    examples[leaf] += part
                continue
            x, g = rows.read(self.forward, use, sites, SINGLE)
            grads = g[0].astype(self.dtype) * (1 if x is None else x[0].astype(self.dtype))
            summed = rows.times(over_rows(grads)[..., None], use.source.slope() ** power)
            yield from use.source.scatter(summed, self.layout.shapes).items()
        yield from ((leaf, over_rows(each)) for leaf, each in examples.items())

    def _scores(self, mean: centring.MeanScore, counts: list[Array]) -> Scores:
        """The batch's `mean` score in each factor, whose outer product centring subtracts."""

        samples = jnp.asarray(mean.weights.size, self.dtype)
        if not self.forward.analysis.options.keep_zero_rows:
            samples = (mean.weights != 0).sum(dtype=self.dtype)

        def summed(grads: Array) -> Array:
            # Rows that all samples share, such as a table of positions, hold their sum already.
            is_shared = len(grads) % mean.weights.size
            return grads.sum(0, self.dtype) * (1 if is_shared else jnp.sqrt(samples))

        outputs = [
            jnp.sqrt(reciprocal(count))[:, None] * summed(self._output_rows(pair, mean.sites))
            for pair, count in zip(self.pairs, counts)
        ]
        diagonals, kept = collections.defaultdict(list), mean.weights.size * reciprocal(samples)
        for leaf, part in self._parts(
            mean.gradient, mean.sites, lambda g: summed(g) * (kept / len(g)) ** 0.5, 1
        ):
            diagonals[self.layout.names[leaf]].append(part)
        for leaf in self.by_sample:
            diagonals[self.layout.names[leaf]] = [mean.gradient[leaf].astype(self.dtype)]
        return Scores(self._by_block(outputs), dict(diagonals), mean.mass)
