"""One forward pass, which the gradient, the factors and the Gauss-Newton products share."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base import manual_axes
from kfac_tags._base.numerics import quotient
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import Purpose
from kfac_tags.estimation.passes.whitening import times_weight
from kfac_tags.graph_matcher.facts import is_inferred, loss_inputs
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.reductions import total
from kfac_tags.tags.families import Loss, Score, Unknown
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.products import loss_variables, read_loss
from kfac_tags.tracer.running import effects
from kfac_tags.tracer.running.forward_mode import forward_modes
from kfac_tags.tracer.running.interpreter import run, zero_taps
from kfac_tags.tracer.tracing import can_compile

Sites = dict[Var, Array]  # the cotangent of each layer's output


class Forward:
    """A model run on one batch. What a caller leaves unused is removed by the compiler.

    The effects of the loss happen once, however often it is run again. With `without_effects`
    they never happen.

    Args:
        parts: how many such batches share the weights that the user gave to a density.
        share: the part of its batch's examples that it has.

    Attributes:
        losses: the tagged losses, each with the weight of every value in the returned scalar.
        signed_weights: those weights, before the negative ones were made zero or positive.
        count: the loss values of non-zero weight.
        relative_weights: if set, the rows of the input factors are weighed by these.
        is_no_softmax: whether a cross-entropy has labels or class weights under which it is none.
            Outside training, its curvature is then NaN.
        values: the layers' inputs, and whether each branch was taken.
    """

    def __init__(
        self,
        analysis: Analysis,
        params: Any,
        batch: Any,
        without_effects: bool = False,
        parts: float = 1,
        share: float = 1,
    ) -> None:
        self.analysis, self._parts, derived = analysis, parts, analysis.row_map.derived
        self.batch, self._args = batch, jax.tree.leaves((params, batch))
        self.params: Leaves = {i: jnp.asarray(self._args[i]) for i in analysis.params}
        self._without_effects = without_effects
        self._before = effects.snapshot(analysis.original, self._args)
        self._axes = {
            axis for a in self.params.values() for axis in manual_axes.varying(jax.typeof(a))
        }
        uses = analysis.match.uses + derived.uses(derived.of_leaf)
        inferred = [t for t in analysis.tags if is_inferred(t)]
        self._ends = loss_inputs(analysis.tags)
        of_losses = [var for t in inferred for var in (t.outputs[0], _slopes(t)) if var]
        self._sites = list(dict.fromkeys([use.y for use in uses] + of_losses))
        read = [var for use in uses for var in (use.x, use.y.graph.active) if var]
        read = list(dict.fromkeys(read + loss_variables(analysis.tags)))

        def forward(params: Leaves, taps: list[Array]) -> Any:
            tapped = dict(zip(self._sites, taps))
            outputs, values = self._run_first(analysis.graph, params, taps=tapped, read=read)
            # A scalar that the loss has averaged over devices is each device's own, as under pmap.
            ends = outputs[:1], [values[v] for v in self._ends]
            own = jax.tree.map(lambda a: manual_axes.vary(a, self._axes), ends)
            return own, (outputs, [values[v] for v in read])

        taps = zero_taps(self._sites)
        (self._scalar, self._inputs), self._pull, (self._outputs, values) = jax.vjp(
            forward, self.params, taps, has_aux=True
        )
        self.values: dict[Var, Array] = dict(zip(read, map(jnp.asarray, values)))
        self.share, self.is_no_softmax = share, jnp.zeros((), bool)
        self.relative_weights: list[Array] | None = None
        signed = [self._checked(self._weighted(tag)) for tag in analysis.tags]
        self.signed_weights = [loss.weight for loss in signed]
        self.losses = [dataclasses.replace(f, weight=self._counted(f)) for f in signed]
        counted = ((f.weight != 0) | has_given_weights(f) for f in signed)
        self.count = total(a.sum(dtype=analysis.layout.dtype) for a in counted)
        if not signed:  # Without loss values, the batch weighs as many as its examples.
            self.count += max(analysis.examples.size, 1)

    def replace(self, **attributes: Any) -> "Forward":
        """The same pass with other attributes, such as `losses` that have other weights."""
        new = copy.copy(self)
        vars(new).update(attributes)
        return new

    def definite(self) -> "Forward":
        """The pass for Kronecker factors that stand for the curvature itself.

        They cannot hold a negative weight, so that becomes NaN and is not silently left out.
        """
        if not self.analysis.has_weights:
            return self
        losses = [
            f
            if isinstance(f.family, Unknown)
            else dataclasses.replace(f, weight=jnp.where(signed < 0, jnp.nan, f.weight))
            for f, signed in zip(self.losses, self.signed_weights)
        ]
        return self.replace(losses=losses)

    def run(self, graph: Graph, params: Leaves, **options: Any) -> tuple[list[Any], dict[Var, Any]]:
        """Runs `graph` on the same batch with other `params`, without its effects."""
        params = self.like_params(params)
        args = [params.get(i, arg) for i, arg in enumerate(self._args)]
        options.setdefault("without_effects", self._before)
        return run(graph, args, **options)

    def scalar(self, graph: Graph, params: Leaves, **options: Any) -> Array:
        """The scalar that `graph` returns at `params`, to be differentiated in reverse mode.

        A scalar that the loss has summed over the devices becomes each device's own. The mean of
        the devices' derivatives is then that of the whole, as it is for any other loss.
        """
        outputs = self.run(graph, params, reverse=True, **options)[0]
        return manual_axes.vary(outputs[0], self._axes)

    def _run_first(self, graph: Graph, params: Leaves, **options: Any) -> Any:
        """Runs `graph` for the first time. If it gives the loss, this run has the effects."""
        has_effects = graph is self.analysis.original and not self._without_effects
        return self.run(
            graph,
            params,
            reverse=True,
            without_effects=None if has_effects else self._before,
            **options,
        )

    @property
    def has_targets(self) -> bool:
        """Whether each loss can be evaluated, and so gives each example's gradient."""
        return all(f.targets is not None or not f.family.needs_targets for f in self.losses)

    def input_of(self, use: Use) -> Array:
        """The input of a layer that has one."""
        assert use.x is not None
        return self.values[use.x]

    def like_params(self, leaves: Leaves) -> Leaves:
        """`leaves` with the types of the parameters."""
        return {i: manual_axes.typed_like(leaves[i], a) for i, a in self.params.items()}

    def _backward(self, scalar: float, cotangents: Sequence[Any]) -> tuple[Leaves, Sites]:
        seed = [jnp.full_like(value, scalar) for value in self._scalar]
        params, taps = self._pull((seed, list(cotangents)))
        return params, dict(zip(self._sites, taps))

    @functools.cached_property
    def _of_scalar(self) -> tuple[Leaves, Sites]:
        return self._backward(1, [jnp.zeros_like(a) for a in self._inputs])

    @property
    def gradient(self) -> Leaves:
        """The gradient of the graph that gives the curvature."""
        return self._of_scalar[0]

    @property
    def cotangents(self) -> Sites:
        """The derivative of the returned scalar with respect to each layer's output."""
        return self._of_scalar[1]

    def _weighted(self, tag: Node) -> Loss:
        loss, dtype = read_loss(tag, self.values), self.analysis.layout.dtype
        inputs = tuple(a.astype(dtype) for a in loss.inputs)
        rows = inputs[0].shape[: inputs[0].ndim - loss.family.event_ndim]
        if is_inferred(tag):
            weight = self.cotangents[tag.outputs[0]]
        elif has_given_weights(loss):
            weight = loss.weight * self._parts
        else:
            weight = loss.weight / loss.family.count(rows, len(tag.inputs[0].graph.stack))
        weight = jnp.broadcast_to(weight, rows).astype(dtype)
        loss = dataclasses.replace(loss, inputs=inputs, weight=weight)
        if (slopes := _slopes(tag)) is None:
            return loss
        spread = lax.expand_dims(weight, range(weight.ndim, inputs[0].ndim))
        own = quotient(self.cotangents[slopes].astype(dtype), spread)
        return dataclasses.replace(
            loss, targets=loss.family.targets_for(inputs[0], own, loss.targets)
        )

    def _checked(self, loss: Loss) -> Loss:
        if loss.family.weighs_classes:
            self.is_no_softmax |= jnp.isnan(loss.inputs[0]).any()
        if not loss.family.needs_one_hot or self.analysis.program.purpose is Purpose.TRAINING:
            return loss
        least = 1 - 8 * max(self.analysis.rounding, float(jnp.finfo(jnp.float32).eps) * 16)
        is_mixed = (loss.weight != 0) & (loss.targets.max(-1) < least)
        self.is_no_softmax |= is_mixed.any()
        return dataclasses.replace(loss, weight=jnp.where(is_mixed, jnp.nan, loss.weight))

    def _counted(self, loss: Loss) -> Array:
        """The weights of `loss` in the curvature, of which none may be negative."""
        is_training = self.analysis.program.purpose is Purpose.TRAINING
        by_size = is_training or isinstance(loss.family, Unknown)
        return jnp.abs(loss.weight) if by_size else jnp.maximum(loss.weight, 0)

    def value_and_grad(self) -> tuple[Array, Any, Leaves]:
        """The returned scalar, the aux (or None) and the gradient."""
        analysis, outputs = self.analysis, self._outputs
        if analysis.graph is analysis.original:
            grads = self.gradient
        elif whole := analysis.program.with_gradient:
            flat = self.run(
                whole, self.params, without_effects=self._before if self._without_effects else None
            )[0]
            count = len(flat) - len(self.params)
            outputs, grads = flat[:count], dict(zip(self.params, flat[count:]))
        else:

            def scalar(params: Leaves) -> tuple[Array, list[Any]]:
                outputs = self._run_first(analysis.original, params)[0]
                return manual_axes.vary(outputs[0], self._axes), outputs

            grads, outputs = jax.grad(scalar, has_aux=True)(self.params)
        result = jax.tree.unflatten(jax.tree.structure(analysis.program.result), outputs)
        loss, aux = result if analysis.options.has_aux else (result, None)
        return jnp.asarray(loss), aux, grads

    def input_cotangents(self, tag: Node) -> tuple[Array, ...]:
        """The derivative of the returned scalar in the inputs of one elementwise loss."""
        loss, ends = self._weighted(tag), loss_inputs([tag])

        def scalar(taps: list[Array]) -> Array:
            return self.scalar(self.analysis.graph, self.params, taps=dict(zip(ends, taps)))

        if slopes := _slopes(tag):
            found = [self.cotangents[slopes]]
        elif is_inferred(tag):
            own = jax.grad(lambda inputs: loss.family.values(inputs, loss.targets).sum())
            found = list(times_weight(loss.weight, own(loss.inputs)))
        else:
            found = jax.grad(scalar)(zero_taps(ends))
        return tuple(a.astype(self.analysis.layout.dtype) for a in found)

    def pull(self, cotangents: Sequence[Sequence[Array]]) -> tuple[Leaves, Sites]:
        """The cotangents of the parameters and the layers' outputs, from those of each loss."""
        flat = [a for per_loss in cotangents for a in per_loss]
        return self._backward(0, list(map(manual_axes.typed_like, flat, self._inputs)))

    def push(self, direction: Leaves, reports: bool = True) -> list[tuple[Array, ...]]:
        """How the inputs of each loss change along `direction`.

        This is the transpose of the backward pass, which reuses the forward pass. Where JAX cannot
        transpose that, the model runs again in forward mode.

        Args:
            reports: whether to warn if a kernel gets only an approximate forward mode.
        """
        analysis, direction = self.analysis, self.like_params(direction)

        def transposed(direction: Leaves) -> list[Array]:
            backward = jax.linear_transpose(lambda a: self._backward(0, a)[0], self._inputs)
            return backward(direction)[0]

        if analysis.is_transposable or can_compile(transposed, direction):
            return self._by_loss(transposed(direction))
        applies = forward_modes(analysis.graph, analysis.params.values(), self._ends, reports)
        inputs_at = functools.partial(self._inputs_at, applies=applies)
        return self._by_loss(jax.jvp(inputs_at, (self.params,), (direction,))[1])

    def gauss_newton(self, vector: Leaves) -> Leaves:
        """The product of the Gauss-Newton matrix with `vector`, before any centring."""
        cotangents = []
        for loss, weight, tangents in zip(self.losses, self.signed_weights, self.push(vector)):
            images = loss.family.curvature_times(loss.inputs, loss.targets, tangents)
            cotangents.append(times_weight(weight, images))
        return self.pull(cotangents)[0]

    def changes(self, step: Leaves) -> list[tuple[Array, ...]]:
        """How the inputs of each loss change over a whole `step`, with no linearisation."""
        moved = self._inputs_at({i: a + step[i] for i, a in self.params.items()})
        return self._by_loss([jnp.where(a == b, 0, a - b) for a, b in zip(moved, self._inputs)])

    def _inputs_at(self, params: Leaves, **options: Any) -> list[Array]:
        values = self.run(self.analysis.graph, params, read=self._ends, **options)[1]
        return [values[var] for var in self._ends]

    def _by_loss(self, arrays: list[Array]) -> list[tuple[Array, ...]]:
        flat = iter(arrays)
        return [tuple(next(flat).astype(a.dtype) for a in loss.inputs) for loss in self.losses]


def has_given_weights(loss: Loss) -> bool:
    """Whether `loss` is a density with the user's own weights."""
    return isinstance(loss.family, Score) and loss.family.weighted


def _slopes(tag: Node) -> Var | None:
    """The zero whose cotangent gives the targets of a loss that the matcher has found."""
    return tag.found.slopes if tag.found else None
