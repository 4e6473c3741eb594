"""A loss function as the estimator sees it: traced, matched and laid out in blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from kfac_tags._base import paths
from kfac_tags._base.devices import AxisName, without_shardings
from kfac_tags._base.errors import NoLossError, check_choice, check_count, describe, here
from kfac_tags.blocks.layout import Layout, make_layout
from kfac_tags.graph_matcher import matching
from kfac_tags.graph_matcher.batch_axes import Rows
from kfac_tags.graph_matcher.facts import LAYOUT, SLICES, Facts, is_inferred, loss_inputs, loss_tags
from kfac_tags.graph_matcher.uses import Use
from kfac_tags.tracer import graph as graphs
from kfac_tags.tracer.dataflow import Flow, is_float, prune
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.tracing import trace

LossFunction = Callable[[Any, Any], Any]
_LINEAR = LAYOUT | SLICES | {"add", "sub", "neg", "reduce_sum", "gather", "select_n", "loss_tag"}
_BILINEAR = {"mul", "dot_general", "conv_general_dilated"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments that every function which takes a loss accepts."""

    mode: str = "sampled"
    sharing: str = "expand"
    has_aux: bool = False
    strict: bool = False
    frozen: paths.Paths = ()
    diagonal: paths.Paths = ()
    keep_zero_rows: bool = False
    max_factor_size: int = 4096
    axis_name: AxisName = None
    micro_batch_size: int | None = None
    unsplit: paths.Paths = ()

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("sampled", "exact", "empirical"))
        check_choice("sharing", self.sharing, ("expand", "reduce"))
        check_count("max_factor_size", self.max_factor_size)
        if self.micro_batch_size is not None:
            check_count("micro_batch_size", self.micro_batch_size)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Options":
        for name in options:
            known = [field.name for field in dataclasses.fields(cls)]
            if name not in known:
                raise TypeError(
                    f"The keyword {name!r} ({here()}) is not known. Beside those in the "
                    f"signature, these options are known: {', '.join(known)}."
                )
        return cls(**options)


class Model:
    """All that is known of `loss` for one shape of its arguments, without running it.

    Attributes:
        graph: the program whose derivatives give the curvature.
        original: the user's program, which gives the loss and the gradient. It is `graph`,
            unless a custom derivative had to be opened.
        params: the input of `graph` for each leaf that is trained, by leaf number.
        from_rule: whether the losses are tagged in a `custom_jvp` rule, as FermiNet's are.
    """

    def __init__(self, loss: LossFunction, params: Any, batch: Any, options: Options) -> None:
        self.loss, self.options = loss, options
        params, batch = without_shardings((params, batch))
        named = jax.tree.leaves_with_path(params)
        self.names = [jax.tree_util.keystr(path) for path, _ in named]
        _check_real(loss, self.names, [leaf for _, leaf in named])
        self.traced = trace(loss, (params, batch), options.axis_name)
        _check_result(loss, self.traced.result, options.has_aux)
        self._frozen = paths.select("frozen", options.frozen, params)
        self.from_rule = False
        self.graph = self.original = self.traced.graph()
        facts = self._find_losses(params, batch)

        leaves = self.graph.inputs[: len(named)]
        shapes = [var.shape for var in leaves]
        generic = paths.select("diagonal", options.diagonal, params).intersection(self.params)
        self.match = matching.match(self.graph, self.params, facts, shapes, generic)
        matching.insert_sites(self.match.elementwise)
        reduce = options.sharing == "reduce"
        self.rows = Rows(self.graph, self.match, self.tags, self.params, reduce)
        tree = jax.tree.structure(params)
        self.layout: Layout = make_layout(
            tree, self.names, leaves, list(self.params), self.match.groups, options.max_factor_size
        )

    @property
    def params(self) -> dict[int, Var]:
        leaves = enumerate(self.graph.inputs[: len(self.names)])
        return {i: v for i, v in leaves if is_float(v) and v.size and i not in self._frozen}

    def _facts(self) -> Facts:
        self.tags: list[Node] = loss_tags(self.graph)
        batch = self.graph.inputs[len(self.names) :]
        return Facts(self.graph, self.params.values(), batch, loss_inputs(self.tags))

    def _find_losses(self, params: Any, batch: Any) -> Facts:
        """Sets `graph` and `tags` so that each tag and each layer can be reached."""
        facts = self._facts()
        rules = [node for node in self.graph.walk() if node.name == "custom_jvp_call"]
        if any(not self.tags or matching.takes_weights(node, facts) for node in rules):
            derived = self._differentiated(params, batch)
            if _places(derived) - _places(self.graph):
                self.graph, self.from_rule = derived, True
                facts = self._pruned()

        def wanted(node: Node) -> bool:
            return matching.hides_layers(node, facts) or graphs.holds(
                node, set(self.tags).__contains__
            )

        while graphs.open_calls(self.graph, wanted):
            if self.graph is self.original:
                self.original = self.traced.graph()
            facts = self._pruned()
        if not self.tags:
            raise _no_loss(self.loss, self.graph)
        for tag in self.tags:
            graphs.check_visible(tag)
        return facts

    def _pruned(self) -> Facts:
        needs_scalar = any(map(is_inferred, loss_tags(self.graph)))
        self.graph.outputs = self.graph.outputs[:1] if needs_scalar else []
        prune(self.graph)
        return self._facts()

    def _differentiated(self, params: Any, batch: Any) -> Graph:
        """The loss with its `custom_jvp` rules in place of the functions that they belong to."""
        trained, original = list(self.params), self.traced.jaxpr

        def function(params: Any, batch: Any) -> Any:
            leaves = jax.tree.leaves((params, batch))

            def scalar(chosen: dict[int, Any]) -> Any:
                args = [chosen.get(i, leaf) for i, leaf in enumerate(leaves)]
                return core.jaxpr_as_fun(original)(*args)[0]

            chosen = {i: leaves[i] for i in trained}
            return jax.jvp(scalar, (chosen,), (jax.tree.map(jnp.zeros_like, chosen),))[0]

        return trace(function, (params, batch), self.options.axis_name).graph()

    @property
    def loss_dtype(self) -> Any:
        return jax.tree.leaves(self.traced.result)[0].dtype

    @property
    def has_objective(self) -> bool:
        """Whether the returned scalar is what the tagged losses are the curvature of."""
        return not self.from_rule and all(t.params["family"].needs_targets for t in self.tags)

    @functools.cached_property
    def cuts(self) -> set[Var]:
        """The values through which the tagged losses reach the returned scalar."""
        origin = self.match.facts.origin
        return {
            t.outputs[0] if is_inferred(t) else origin(t.inputs[0], LAYOUT)[0] for t in self.tags
        }

    @functools.cached_property
    def has_untagged_term(self) -> bool:
        reached = self.match.facts.flow.upstream(self.graph.outputs[:1], self.cuts)
        return not reached.isdisjoint(self.params.values())

    @functools.cached_property
    def pools_devices(self) -> bool:
        """Whether the loss itself sums the values of the tagged losses over devices."""
        facts = self.match.facts
        after = facts.flow.downstream(t.outputs[0] for t in self.tags if is_inferred(t))
        after &= facts.flow.upstream(self.graph.outputs[:1])
        return any(facts.producer[v].name.startswith("psum") for v in after if v in facts.producer)

    @functools.cached_property
    def path(self) -> set[Node]:
        """The nodes between the parameters and the losses."""
        facts = self.match.facts
        return {facts.producer[v] for v in facts.live & facts.trained if v in facts.producer}

    @functools.cached_property
    def is_affine(self) -> bool:
        """Whether the losses' inputs are affine in the parameters."""
        for node in self.path:
            varying = [var in self.match.facts.trained for var in node.inputs]
            bilinear = node.name in _BILINEAR and sum(varying) == 1
            if not (node.name in _LINEAR or bilinear or (node.name == "div" and not varying[1])):
                return False
        return True

    @property
    def width_per_row(self) -> float:
        """A block's widest dense factor over its rows in one batch, averaged over parameters."""
        total = 0.0
        for group, block in zip(self.match.groups, self.layout.blocks):
            outputs = [(math.prod(u.y.stacked_shape), u.source.shape) for u in group.uses]
            rows = sum(size / (shape[0] * shape[2]) for size, shape in outputs)
            width = max(shape[1] if len(shape) == 3 else 1 for shape in block.factor_shapes)
            total += block.size * width / max(rows, 1)
        return total / max(sum(block.size for block in self.layout.blocks), 1)

    @functools.cached_property
    def fallbacks(self) -> dict[str, str]:
        """Why each parameter that is used got no structured block, by its path."""
        match, reasons = self.match, {}
        for leaf, refusal in match.refused.items():
            place = f" ({refusal.node.line})" if refusal.node else ""
            reasons[leaf] = f"diagonal, because {refusal.reason}{place}"
        if self.options.sharing == "reduce":
            for use in match.uses:
                if use not in self.rows.examples and self._sees_data(use):
                    why = f'sharing="expand", because the batch axis is lost ({use.node.line})'
                    reasons.update(dict.fromkeys(use.source.leaves, why))
        placed = {leaf for group in match.groups for leaf in group.source.leaves}
        placed.update(*(use.source.leaves for use in match.elementwise), match.generic, reasons)
        if unplaced := set(self.params) - placed:
            feeding = Flow(self.original).upstream(self.original.outputs[:1])
            why = "no curvature, because it reaches the result through no tagged loss"
            reasons.update({i: why for i in unplaced if self.original.inputs[i] in feeding})
        return {self.names[leaf]: reasons[leaf] for leaf in sorted(reasons)}

    def _sees_data(self, use: Use) -> bool:
        return not self.match.facts.data.isdisjoint(use.node.inputs)


def _places(graph: Graph) -> set[tuple[Any, ...]]:
    tags = filter(graphs.is_loss_tag, graph.walk())
    return {(type(tag.params["family"]), tag.params["roles"], tag.line) for tag in tags}


def _check_real(loss: LossFunction, names: list[str], leaves: list[Any]) -> None:
    for name, leaf in zip(names, leaves):
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.complexfloating):
            raise TypeError(
                f"The parameter params{name} of {describe(loss)} is complex, which is not "
                "supported. Store its real and imaginary parts as two real arrays."
            )


def _check_result(loss: LossFunction, result: Any, has_aux: bool) -> None:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"With has_aux=True, {describe(loss)} must return a pair (loss, aux). "
            "Return one, or leave out has_aux."
        )
    scalar = result[0] if has_aux else result
    if not isinstance(scalar, jax.ShapeDtypeStruct):
        remedy = "Pass has_aux=True." if is_pair and not has_aux else "Return one number."
        raise TypeError(
            f"{describe(loss)} returns a {type(scalar).__name__}, not a scalar. {remedy}"
        )
    if scalar.shape or not jnp.issubdtype(scalar.dtype, jnp.floating):
        raise ValueError(
            f"{describe(loss)} returns {scalar.dtype} values of shape {scalar.shape}, not a real "
            "scalar. Reduce them, for example with `.mean()`."
        )


def _no_loss(loss: LossFunction, graph: Graph) -> NoLossError:
    if any(map(graphs.is_loss_tag, graph.walk())):
        return NoLossError(
            f"No tagged loss in {describe(loss)} reaches the scalar that it returns, so its "
            "curvature is undefined. Compute the scalar from the values of a tagged loss."
        )
    return NoLossError(
        f"{describe(loss)} calls no tagged loss, so its curvature is undefined. Use a loss of "
        "kfac_tags, such as `kfac_tags.softmax_cross_entropy` in place of optax's, or "
        "`kfac_tags.squared_error(prediction, target)` in place of `(prediction - target) ** 2`."
    )
