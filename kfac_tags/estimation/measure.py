"""Turns the backward passes of one batch into the sums of each block."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.centring import centred
from kfac_tags.blocks.factors import Dense, Form
from kfac_tags.blocks.statistics import FORMAT, EstimatorState, Sums
from kfac_tags.estimation import centring, probes, rows
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.estimation.masks import Masks, counted_rows
from kfac_tags.graph_matcher.matrices import Matrix
from kfac_tags.graph_matcher.uses import Use
from kfac_tags.kernels import patches
from kfac_tags.tracer.graph import Var

Sites = Mapping[Var, Array]  # the cotangent of each layer's output


class _Term(NamedTuple):
    """The uses of a matrix that lie the same way round, and so share one pair of sums."""

    name: str  # of the block
    matrix: Matrix
    uses: list[Use]
    input_form: Form
    output_form: Form


class _Backward(NamedTuple):
    """What backward passes contribute. Those of several passes add up."""

    outputs: list[Array]  # the output factor of each term
    reached: list[Array]  # for each use in a term, [row, group]: whether its cotangent is not 0
    diagonals: Leaves


def measure(forward: Forward, key: Array) -> EstimatorState:
    """The sums of the batch of `forward`, in the mode that the options name."""
    meter, mode = _Meter(forward), forward.analysis.options.mode
    if mode == "exact":
        return meter.finish(probes.sum_exact(forward, meter.backward))
    probe = probes.sampled if mode == "sampled" else probes.empirical
    return meter.finish(meter.backward(probe(forward, key)))


class _Meter:
    """Builds the output factors from each backward pass, and the input factors after the last."""

    def __init__(self, forward: Forward) -> None:
        self.forward, analysis = forward, forward.analysis
        self.match, self.layout = analysis.match, analysis.layout
        self.reduced, self.dtype = analysis.batch_axes.reduced, analysis.layout.dtype
        self.terms = [
            _Term(block.name, matrix, uses, *forms)
            for matrix, block in zip(self.match.matrices, self.layout.blocks)
            for uses, forms in zip(matrix.terms, (block.forms, block.forms[::-1]))
        ]
        self.uses = [use for term in self.terms for use in term.uses]

    def backward(self, cotangents: probes.Cotangents) -> _Backward:
        gradient, sites = self.forward.pull(cotangents)
        return _Backward(
            [term.output_form.gram(self._output_rows(term, sites)) for term in self.terms],
            [(rows.outputs(use, sites[use.y]) != 0).any(-1) for use in self.uses],
            self._generic(gradient) | self._elementwise(sites, lambda g: (g * g).sum(0)),
        )

    def finish(self, backward: _Backward) -> EstimatorState:
        layout, weight = self.layout, self.forward.count
        masks = counted_rows(self.forward, dict(zip(self.uses, backward.reached)))
        sums = [
            Sums(self._input_factor(term, masks), outputs, self._count(term, masks))
            for term, outputs in zip(self.terms, backward.outputs)
        ]
        diagonals = {i: jnp.zeros(layout.shapes[i], self.dtype) for i in layout.diagonals}
        diagonals |= backward.diagonals
        for mean in centring.mean_scores(self.forward):
            sums, diagonals = self._centred(sums, diagonals, masks, mean)

        blocks: dict[str, tuple[Sums, ...]] = collections.defaultdict(tuple)
        for term, (inputs, outputs, count) in zip(self.terms, sums):
            blocks[term.name] += (Sums(inputs, weight * outputs, count),)
        weighted = layout.named({i: weight * a for i, a in diagonals.items()})
        return EstimatorState(jnp.asarray(FORMAT, jnp.int32), weight, dict(blocks), weighted)

    def _pool(self, of_use: dict[Use, Array]) -> Array:
        """The rows of several uses. Under "reduce", those of one example become one row."""
        reduced = [
            rows.by_example(a, self.reduced[use]).sum(1)
            for use, a in of_use.items()
            if use in self.reduced
        ]
        rest = [a for use, a in of_use.items() if use not in self.reduced]
        return jnp.concatenate(
            [functools.reduce(operator.add, reduced), *rest] if reduced else rest
        )

    def _output_rows(self, term: _Term, sites: Sites) -> Array:
        return self._pool(
            {use: rows.cotangents(term.matrix, use, sites[use.y], self.dtype) for use in term.uses}
        )

    def _input_rows(self, term: _Term, masks: Masks) -> Array:
        def of(use: Use) -> Array:
            inputs = rows.inputs(use, self.forward.input_of(use))
            features = rows.features(term.matrix, use, inputs, self.dtype)
            return jnp.where(masks[use][..., None], features, 0)

        pooled = self._pool({use: of(use) for use in term.uses})
        if any(use in self.reduced for use in term.uses):
            pooled *= reciprocal(self._repeats(term, masks))[..., None]
        return pooled

    def _repeats(self, term: _Term, masks: Masks) -> Array:
        return self._pool({use: masks[use].astype(self.dtype) for use in term.uses})

    def _count(self, term: _Term, masks: Masks) -> Array:
        return (self._repeats(term, masks) > 0).sum(0).astype(self.dtype)

    def _input_factor(self, term: _Term, masks: Masks) -> Array:
        matrix, parts, rest = term.matrix, [], []
        for use in term.uses:
            x, expands = self.forward.input_of(use), use not in self.reduced
            plain = expands and term.input_form is Dense and matrix.slopes[use][0] is None
            if expands and rows.is_lookup(use):
                parts.append(self._lookups(matrix, use, masks[use]))
            elif plain and patches.is_suited(use.kind, x.shape, masks[use]):
                x = x.astype(self.dtype)
                parts.append(patches.input_factor(use.kind, x, masks[use], matrix.has_bias))
            else:
                rest.append(use)
        if rest:
            parts.append(term.input_form.gram(self._input_rows(term._replace(uses=rest), masks)))
        return functools.reduce(operator.add, parts)

    def _lookups(self, matrix: Matrix, use: Use, mask: Array) -> Array:
        """The input factor of a lookup, without its one-hot rows: how often each entry is read."""
        ids = rows.inputs(use, self.forward.input_of(use))[..., 0]
        counts = jnp.zeros((ids.shape[1], matrix.input_width(use)), self.dtype)
        counts = counts.at[jnp.arange(len(counts)), ids].add((mask & (ids >= 0)).astype(self.dtype))
        slope = matrix.slopes[use][0]
        return rows.times(rows.times(counts, slope), slope)

    def _generic(self, gradient: Leaves) -> Leaves:
        # Passes have independent signs or columns, so the square of the batch's total gradient
        # has no cross terms between examples on average.
        leaves = {*self.match.refused, *self.match.generic}
        return {i: gradient[i].astype(self.dtype) ** 2 for i in leaves}

    def _elementwise(self, sites: Sites, square: Callable[[Array], Array]) -> Leaves:
        """For scales and shifts: `square` of the gradients of the rows, which come first."""
        squares: dict[int, Any] = collections.defaultdict(int)
        examples: dict[int, Any] = collections.defaultdict(int)
        for use in self.match.elementwise:
            x = self.forward.input_of(use) if use.x else None
            grads = rows.elementwise_gradients(use, x, sites[use.y], self.dtype)
            scatter = functools.partial(use.source.scatter, shapes=self.layout.shapes)
            slope = jnp.asarray(use.source.slope(), grads.dtype)
            if use in self.reduced:
                each = rows.by_example(grads, self.reduced[use]).sum(1)[..., None] * slope
                into, parts = examples, jax.vmap(scatter)(each)
            else:
                into, parts = squares, scatter(square(grads)[..., None] * slope**2)
            for leaf, part in parts.items():
                into[leaf] += part
        for leaf, each in examples.items():
            squares[leaf] += square(each)
        return squares

    def _centred(
        self, sums: list[Sums], diagonals: Leaves, masks: Masks, mean: centring.MeanScore
    ) -> tuple[list[Sums], Leaves]:
        """`sums` and `diagonals`, less the share of the batch's `mean` score."""

        def total(grads: Array) -> Array:
            # Rows that all samples share, such as a table of positions, hold their sum already.
            return grads.sum(0) * (1 if len(grads) % mean.samples else mean.samples**0.5)

        def of_term(term: _Term, whole: Sums) -> Sums:
            root = jnp.sqrt(reciprocal(whole.rows))[:, None]
            inputs = root * self._input_rows(term, masks).sum(0)
            return centred(whole, inputs, root * total(self._output_rows(term, mean.sites)))

        shares = self._generic(mean.gradient)
        shares |= self._elementwise(mean.sites, lambda grads: total(grads) ** 2 / len(grads))
        rest = diagonals | {i: diagonals[i] - share for i, share in shares.items()}
        return list(map(of_term, self.terms, sums)), rest
