"""Turns the backward passes of one batch into the sums of each block."""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks import factors
from kfac_tags.blocks.centring import centred
from kfac_tags.blocks.statistics import FORMAT, EstimatorState, Sums
from kfac_tags.estimation import probes
from kfac_tags.estimation.forward import Forward
from kfac_tags.graph_matcher.axes import Digit
from kfac_tags.graph_matcher.facts import COPIES, RESHAPES
from kfac_tags.graph_matcher.matrices import Group
from kfac_tags.graph_matcher.uses import Use
from kfac_tags.kernels import patches
from kfac_tags.tags import kinds


class _Pass(NamedTuple):
    """What backward passes contribute. Those of several passes add up."""

    outputs: list[list[Array]]  # for each block and term
    reached: list[Array]  # for each use in a block, [row, group]: whether its cotangent is not 0
    diagonals: dict[int, Array]


def measure(forward: Forward, key: Array) -> EstimatorState:
    """The sums of the batch of `forward`."""
    meter, mode = _Meter(forward), forward.model.options.mode
    if mode == "exact":
        total = probes.sum_exact(forward, meter.backward)
    else:
        total = meter.backward(
            (probes.sampled if mode == "sampled" else probes.empirical)(forward, key)
        )
    return meter.finish(total)


def flat(a: Array) -> Array:
    """[*rows, group, n] -> [row, group, n]."""
    return a.reshape(-1, *a.shape[-2:])


def times(rows: Array, slope: Any) -> Array:
    return rows if slope is None else rows * jnp.asarray(slope, rows.dtype)


def _per_example(rows: Array, digit: Digit) -> Array:
    return rows.reshape(-1, digit.size, digit.stride, *rows.shape[1:]).sum((0, 2))


class _Meter:
    def __init__(self, forward: Forward) -> None:
        self.forward, self.model = forward, forward.model
        self.layout, self.examples = self.model.layout, self.model.rows.examples
        self.groups = self.model.match.groups
        self.uses = [use for group in self.groups for use in group.uses]

    def _pool(self, rows: dict[Use, Array]) -> Array:
        """The rows of several uses. Under "reduce", those of one example become one row."""
        reduced = [_per_example(a, self.examples[u]) for u, a in rows.items() if u in self.examples]
        rest = [a for use, a in rows.items() if use not in self.examples]
        return jnp.concatenate(
            [functools.reduce(operator.add, reduced), *rest] if reduced else rest
        )

    def _outputs(self, use: Use, sites: dict[Any, Array]) -> Array:
        return flat(use.kind.outputs(sites[use.y])).astype(self.layout.dtype)

    def _output_rows(self, term: list[Use], group: Group, rows: dict[Use, Array]) -> Array:
        return self._pool({use: times(rows[use], group.slopes[use][1]) for use in term})

    def backward(self, cotangents: probes.Cotangents) -> _Pass:
        params, sites = self.forward.pull(cotangents)
        rows = {use: self._outputs(use, sites) for use in self.uses}
        outputs = [
            [
                factors.gram(self._output_rows(term, group, rows), flag)
                for term, flag in zip(group.terms, block.diagonal[::-1])
            ]
            for group, block in zip(self.groups, self.layout.blocks)
        ]
        diagonals = self._generic(params) | self._elementwise(sites, lambda g: (g * g).sum(0))
        return _Pass(outputs, [(rows[use] != 0).any(-1) for use in self.uses], diagonals)

    def _generic(self, params: dict[int, Array]) -> dict[int, Array]:
        # Passes have independent signs or columns, so the square of the batch's total gradient
        # has no cross terms between examples on average.
        leaves = {*self.model.match.refused, *self.model.match.generic}
        return {i: params[i].astype(self.layout.dtype) ** 2 for i in leaves}

    def _elementwise(
        self, sites: dict[Any, Array], square: Callable[[Array], Array]
    ) -> dict[int, Array]:
        """For scales and shifts: `square` of the gradients of the rows, which come first."""
        squares: dict[int, Any] = collections.defaultdict(int)
        examples: dict[int, Any] = collections.defaultdict(int)
        for use in self.model.match.elementwise:
            grads = self._outputs(use, sites)
            if use.x is not None:
                inputs = flat(use.kind.inputs(self.forward.values[use.x]))
                grads = jnp.where(grads == 0, 0, grads * inputs.astype(grads.dtype))
            scatter = functools.partial(use.source.scatter, shapes=self.layout.shapes)
            slope = jnp.asarray(use.source.slope(), grads.dtype)
            if use in self.examples:
                each = _per_example(grads, self.examples[use])[..., None] * slope
                into, parts = examples, jax.vmap(scatter)(each)
            else:
                into, parts = squares, scatter(square(grads)[..., None] * slope**2)
            for leaf, part in parts.items():
                into[leaf] += part
        for leaf, each in examples.items():
            squares[leaf] += square(each)
        return squares

    def _masks(self, reached: Sequence[Array]) -> dict[Use, Array]:
        """The rows that count. Layers with one input get one mask, and so one product."""
        if self.model.options.keep_zero_rows:
            return {use: self._taken(use, like) for use, like in zip(self.uses, reached)}
        keys = [self._input_key(use, mask.shape) for use, mask in zip(self.uses, reached)]
        shared: dict[Hashable, Array] = {}
        for key, mask in zip(keys, reached):
            shared[key] = shared[key] | mask if key in shared else mask
        return {use: shared[key] for use, key in zip(self.uses, keys)}

    def _input_key(self, use: Use, shape: tuple[int, ...]) -> Hashable:
        assert use.x is not None
        signature = kinds.input_signature(use.kind)
        through = COPIES | RESHAPES if signature is None else COPIES
        return self.model.match.facts.origin(use.x, through)[0], signature, shape

    def _taken(self, use: Use, like: Array) -> Array:
        active = use.y.graph.active
        if active is None:
            return jnp.ones_like(like)
        taken = self.forward.values[active]
        taken = lax.broadcast_in_dim(taken, use.y.stacked_shape, range(taken.ndim))
        return flat(use.kind.outputs(taken)).any(-1)

    def _inputs(self, use: Use, group: Group, mask: Array, size: int) -> Array:
        assert use.x is not None
        rows, dtype = flat(use.kind.inputs(self.forward.values[use.x])), self.layout.dtype
        rows = jax.nn.one_hot(rows[..., 0], size, dtype=dtype) if is_lookup(use) else rows
        if group.has_bias:
            rows = lax.pad(rows, jnp.ones((), rows.dtype), [(0, 0, 0), (0, 0, 0), (0, 1, 0)])
        return jnp.where(mask[..., None], times(rows.astype(dtype), group.slopes[use][0]), 0)

    def _counts(self, use: Use, group: Group, mask: Array, size: int) -> Array:
        """The input factor of a lookup, without its one-hot rows."""
        assert use.x is not None
        ids = flat(use.kind.inputs(self.forward.values[use.x]))[..., 0]
        counts = jnp.zeros((ids.shape[1], size), self.layout.dtype)
        hits = (mask & (ids >= 0)).astype(counts.dtype)
        slope = group.slopes[use][0]
        return times(times(counts.at[jnp.arange(len(counts)), ids].add(hits), slope), slope)

    def _input_rows(
        self, term: list[Use], group: Group, masks: dict[Use, Array], size: int
    ) -> Array:
        rows = self._pool({use: self._inputs(use, group, masks[use], size) for use in term})
        if any(use in self.examples for use in term):
            repeats = self._pool({use: masks[use].astype(rows.dtype) for use in term})
            rows *= factors.reciprocal(repeats)[..., None]
        return rows

    def _input_sums(
        self, term: list[Use], group: Group, masks: dict[Use, Array], diagonal: bool, size: int
    ) -> tuple[Array, Array]:
        dtype = self.layout.dtype
        sums, rest = [], []
        for use in term:
            assert use.x is not None
            x, expands = self.forward.values[use.x], use not in self.examples
            plain = expands and not diagonal and group.slopes[use][0] is None
            if expands and is_lookup(use):
                sums.append(self._counts(use, group, masks[use], size))
            elif plain and patches.is_suited(use.kind, x.shape, masks[use]):
                x = x.astype(dtype)
                sums.append(patches.input_factor(use.kind, x, masks[use], group.has_bias))
            else:
                rest.append(use)
        if rest:
            sums.append(factors.gram(self._input_rows(rest, group, masks, size), diagonal))
        count = (self._pool({use: masks[use].astype(dtype) for use in term}) > 0).sum(0)
        return functools.reduce(operator.add, sums), count.astype(dtype)

    def finish(self, total: _Pass) -> EstimatorState:
        layout, masks = self.layout, self._masks(total.reached)
        blocks = {}
        for group, block, outputs in zip(self.groups, layout.blocks, total.outputs):
            sides = zip(group.terms, block.diagonal, block.source.shape[1:])
            inputs = [self._input_sums(term, group, masks, flag, n) for term, flag, n in sides]
            blocks[block.name] = [Sums(a, b, n) for (a, n), b in zip(inputs, outputs)]
        diagonals = {i: jnp.zeros(layout.shapes[i], layout.dtype) for i in layout.diagonals}
        diagonals.update(total.diagonals)
        for centring in probes.mean_scores(self.forward):
            self._centre(blocks, diagonals, masks, *centring)

        weight = self.forward.count
        return EstimatorState(
            jnp.asarray(FORMAT, jnp.int32),
            weight,
            {
                name: tuple(Sums(a, weight * b, n) for a, b, n in sums)
                for name, sums in blocks.items()
            },
            {layout.names[i]: weight * diagonal for i, diagonal in diagonals.items()},
        )

    def _centre(
        self,
        blocks: dict[str, list[Sums]],
        diagonals: dict[int, Array],
        masks: dict[Use, Array],
        samples: int,
        cotangents: probes.Cotangents,
    ) -> None:
        """Takes the batch's mean score out of `blocks` and `diagonals`."""
        params, sites = self.forward.pull(cotangents)
        rows = {use: self._outputs(use, sites) for use in self.uses}

        def total(grads: Array) -> Array:
            # Rows that all samples share, such as a table of positions, hold their sum already.
            return grads.sum(0) / (samples**0.5 if len(grads) % samples else 1)

        for group, block in zip(self.groups, self.layout.blocks):
            for i, (term, size) in enumerate(zip(group.terms, block.source.shape[1:])):
                sums = blocks[block.name][i]
                root = jnp.sqrt(factors.reciprocal(sums.rows))[:, None]
                inputs = root * self._input_rows(term, group, masks, size).sum(0)
                outputs = root * total(self._output_rows(term, group, rows))
                blocks[block.name][i] = centred(sums, inputs, outputs)
        means = {i: square / samples for i, square in self._generic(params).items()}
        means |= self._elementwise(sites, lambda grads: total(grads) ** 2 / len(grads))
        diagonals.update({i: diagonals[i] - mean for i, mean in means.items()})


def is_lookup(use: Use) -> bool:
    return isinstance(kinds.innermost(use.kind), kinds.Lookup)
