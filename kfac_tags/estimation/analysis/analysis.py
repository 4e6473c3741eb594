"""A loss function as the estimator sees it: traced, matched and laid out in blocks."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from kfac_tags._base import paths
from kfac_tags.blocks.layout import Layout, make_layout
from kfac_tags.estimation.analysis.losses import Program
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.graph_matcher.batch.examples import Examples
from kfac_tags.graph_matcher.batch.row_map import RowMap
from kfac_tags.graph_matcher.batch.segments import find_owners
from kfac_tags.graph_matcher.facts import Facts, is_inferred, loss_inputs
from kfac_tags.graph_matcher.layers import matching
from kfac_tags.graph_matcher.layers.matrices import closure
from kfac_tags.graph_matcher.params.derived import derive
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tags.families import Unknown
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.dataflow import Flow, is_float
from kfac_tags.tracer.editing import duplicate
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import DEVICE_SUMS, LAYOUT, ORDINARY, is_linear


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """All that is known of `loss` for one shape of its arguments, without running it.

    Attributes:
        graph: the program's graph, with the same function, rewritten so that its layers can be
            tapped. Its derivatives give the curvature.
        tags: the loss tags in `graph`.
        params: the input of `graph` for each trained leaf.
    """

    loss: LossFunction
    options: Options
    program: Program
    graph: Graph
    tags: list[Node]
    params: dict[int, Var]
    match: matching.Match
    row_map: RowMap
    layout: Layout

    @property
    def original(self) -> Graph:
        """The graph that gives the loss and the gradient. Mostly that is `graph` too."""
        return self.graph if self.program.graph is self.program.original else self.program.original

    @property
    def examples(self) -> Examples:
        return self.program.examples

    @functools.cached_property
    def owners(self) -> list[Var | None]:
        """For each loss on the nodes of graphs, the value that gives each node's example."""
        if all(self.examples.of_loss):
            return [None] * len(self.tags)
        batch = self.graph.inputs[len(self.names) :]
        return find_owners(self.graph, self.tags, batch, self.examples)

    @property
    def names(self) -> tuple[str, ...]:
        """The `keystr` of each leaf of the parameters."""
        return self.program.names

    @property
    def loss_dtype(self) -> Any:
        return jax.tree.leaves(self.program.result)[0].dtype

    @property
    def has_objective(self) -> bool:
        """Whether the returned scalar is what the tagged losses are the curvature of."""
        return self.program.has_objective

    @property
    def knows_loss(self) -> bool:
        """Whether some loss has a known curvature. If not, only its gradient can be measured."""
        return not all(isinstance(tag.params["family"], Unknown) for tag in self.tags)

    @property
    def mode(self) -> str:
        """The mode that is asked for, if the losses allow a choice."""
        return self.options.mode if self.knows_loss else "empirical"

    @property
    def learns_variance(self) -> bool:
        """Whether the variance of a `normal_nll` depends on the trained parameters."""
        return any(
            var in self.match.facts.trained for t in self.tags for var in loss_inputs([t])[1:]
        )

    @functools.cached_property
    def cuts(self) -> set[Var]:
        """The values through which the tagged losses reach the returned scalar."""
        if self.program.purpose is not None:
            return {var for tag in self.tags for var in tag.found.cuts}
        origin = self.match.facts.origin
        return {
            t.outputs[0] if is_inferred(t) else origin(t.inputs[0], LAYOUT)[0] for t in self.tags
        }

    @functools.cached_property
    def has_untagged_term(self) -> bool:
        reached = self.match.facts.flow.upstream(self.graph.outputs[:1], self.cuts)
        return not reached.isdisjoint(self.params.values())

    @functools.cached_property
    def passes_through_losses(self) -> bool:
        """Whether each path from a parameter to the scalar leads through just one loss."""
        ends, flow = loss_inputs(self.tags), Flow(self.graph)
        if self.graph is not self.original or len(set(ends)) < len(ends):
            return False
        explicit = [tag for tag in self.tags if not is_inferred(tag)]
        stops = self.cuts if self.program.purpose else {t.outputs[0] for t in self.tags}
        stops = stops.union(loss_inputs(explicit))
        before = (var for end in ends for var in flow.before.get(end, ()))
        is_nested = not flow.upstream(before).isdisjoint(stops)
        around = flow.upstream(self.graph.outputs[:1], stop=stops)
        return not is_nested and around.isdisjoint(self.params.values())

    @functools.cached_property
    def by_sample(self) -> set[int]:
        """The leaves whose diagonal is the sum of the squares of the samples' gradients."""
        axes = self.row_map
        if axes.by_sample and self.mode == "empirical":
            # Its signs keep only examples apart.
            own = [axes.samples.of_input[loss_inputs([tag])[0]] for tag in self.tags]
            if own != self.examples.of_loss:
                return set()
        return axes.by_sample.intersection(self.layout.diagonals)

    @functools.cached_property
    def sums_over_devices(self) -> bool:
        """Whether the loss itself sums the values of the tagged losses over devices."""
        facts = self.match.facts
        after = facts.flow.downstream(t.outputs[0] for t in self.tags if is_inferred(t))
        after &= facts.flow.upstream(self.graph.outputs[:1])
        return any(facts.producer[v].name in DEVICE_SUMS for v in after if v in facts.producer)

    @functools.cached_property
    def has_weights(self) -> bool:
        """Whether the weights of the loss values may differ, or be negative.

        Those of sums and means cannot, which spares most losses a look at their data.
        """
        facts = self.match.facts
        after = facts.flow.downstream(t.outputs[0] for t in self.tags if is_inferred(t))
        before = facts.flow.upstream(self.graph.outputs[:1])
        plain = LAYOUT | {"loss_tag", "add", "add_any", "reduce_sum", "select_n"}
        for node in {facts.producer[v] for v in after & before if v in facts.producer}:
            if node.name in ("mul", "div"):
                if not all((facts.scalar(v) or 0) > 0 for v in node.inputs if v not in after):
                    return True
            elif node.name not in plain:
                return True
        return False

    @functools.cached_property
    def path(self) -> set[Node]:
        """The nodes between the parameters and the losses."""
        facts = self.match.facts
        return {facts.producer[v] for v in facts.live & facts.trained if v in facts.producer}

    @functools.cached_property
    def activations(self) -> int:
        """The elements of all values between the parameters and the losses."""
        return sum(math.prod(var.stacked_shape) for node in self.path for var in node.outputs)

    @functools.cached_property
    def rounding(self) -> float:
        """The machine epsilon of the coarsest type between the parameters and the losses."""
        values = [*self.params.values(), *(var for node in self.path for var in node.outputs)]
        cuts = [n.params["mantissa_bits"] for n in self.path if n.name == "reduce_precision"]
        return 2.0 ** -min(cuts + [jnp.finfo(var.dtype).nmant for var in values if is_float(var)])

    @functools.cached_property
    def is_affine(self) -> bool:
        """Whether the losses' inputs are affine in the parameters."""
        return all(is_linear(node, self.match.facts.trained) for node in self.path)

    @functools.cached_property
    def is_transposable(self) -> bool:
        """Whether the backward pass is known to be a linear function that JAX can transpose."""
        known = (ORDINARY | {"custom_jvp_call"}) - {"ragged_dot_general"}
        return all(node.name in known and not node.checkpoints for node in self.path)

    @property
    def width_per_row(self) -> float:
        """A block's widest dense factor over its rows in one batch, averaged over parameters."""
        total = 0.0
        for matrix, block in zip(self.match.matrices, self.layout.blocks):
            outputs = [(math.prod(u.y.stacked_shape), u.source.shape) for u in matrix.uses]
            rows = sum(size / (shape[0] * shape[2]) for size, shape in outputs)
            width = max(shape[2] if len(shape) == 3 else 1 for shape in block.factor_shapes)
            total += block.size * width / max(rows, 1)
        return total / max(sum(block.size for block in self.layout.blocks), 1)

    @functools.cached_property
    def fallbacks(self) -> dict[str, str]:
        """Why each parameter that is used got no structured block, by its path."""
        match, reasons = self.match, {}
        for leaf, refusal in match.refused.items():
            place = f" ({refusal.node.line})" if refusal.node else ""
            reasons[leaf] = f"diagonal, because {refusal.reason}{place}"
        # A diagonal is all that a Jastrow factor or an envelope could get, and theirs is exact.
        exact = set() if self.has_objective else self.by_sample
        exact = {i for i in exact if all(u.diagonal for u in self.row_map.derived.of_leaf[i])}
        if self.options.sharing == "reduce":
            for use in match.uses:
                if use not in self.row_map.reduced and self._sees_data(use):
                    why = f'sharing="expand", because the batch axis is lost ({use.node.line})'
                    reasons.update(dict.fromkeys(use.source.leaves, why))
        placed = {leaf for matrix in match.matrices for leaf in matrix.source.leaves}
        placed.update(*(use.source.leaves for use in match.elementwise), match.generic, reasons)
        reasons = {leaf: why for leaf, why in reasons.items() if leaf not in exact}
        if unplaced := set(self.params) - placed:
            original = self.original
            feeding = Flow(original).upstream(original.outputs[:1])
            why = "no curvature, because it reaches the result through no tagged loss"
            reasons.update({i: why for i in unplaced if original.inputs[i] in feeding})
        for tag in self.tags:
            targets = match.facts.flow.upstream(with_role(tag.params, tag.inputs, "targets"))
            why = f"no curvature through the targets of the loss at {tag.line}"
            reasons = {i: why for i, var in self.params.items() if var in targets} | reasons
        return {self.names[leaf]: reasons[leaf] for leaf in sorted(reasons)}

    def _sees_data(self, use: Use) -> bool:
        return not self.match.facts.data.isdisjoint(use.node.inputs)


def match_layers(
    loss: LossFunction, program: Program, params: Any, options: Options, by_sample: bool = False
) -> Analysis:
    """Finds the layers of `program`, in a copy of its graph.

    Args:
        by_sample: whether the caller needs each sample's gradient of all parameters.
    """
    graph, has_objective = duplicate(program.graph), program.has_objective
    leaves, batch = graph.inputs[: len(program.names)], graph.inputs[len(program.names) :]
    twins = dict(zip(program.graph.walk(), graph.walk()))
    tags, trained = [twins[tag] for tag in program.tags], {i: leaves[i] for i in program.trained}
    facts = Facts(graph, trained.values(), batch, loss_inputs(tags))
    generic = paths.select("diagonal", options.diagonal, params).intersection(trained)
    match = matching.match(graph, trained, facts, [var.shape for var in leaves], generic)
    wanted = _to_derive(match, options.mode, has_objective, by_sample)
    derived = derive(graph, {leaf: trained[leaf] for leaf in sorted(wanted)}, match.facts)
    matching.insert_sites([*match.elementwise, *derived.uses(derived.of_leaf)])
    reduce = options.sharing == "reduce"
    row_map = RowMap(graph, match, derived, tags, trained, lambda: program.examples, reduce)
    tree = jax.tree.structure(params)
    wide = options.max_factor_size, options.wide_factors
    layout = make_layout(tree, program.names, leaves, program.trained, match, *wide)
    return Analysis(loss, options, program, graph, tags, trained, match, row_map, layout)


def _to_derive(match: matching.Match, mode: str, has_objective: bool, by_sample: bool) -> set[int]:
    """The leaves of which each sample's gradient is wanted, and is not in the rows of a layer."""
    if has_objective and mode != "exact" and not by_sample:
        return set()
    leaves = {*match.refused, *match.generic}
    if has_objective and not by_sample:
        return leaves
    leaves.update(*(use.source.leaves for use in match.elementwise))
    if not by_sample:
        return leaves
    before_data = (m for m in match.matrices if any(u.y not in match.facts.data for u in m.uses))
    return closure(leaves.union(*(m.source.leaves for m in before_data)), match.matrices)
