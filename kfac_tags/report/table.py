"""`explain`, and the table that it prints."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from kfac_tags._base import meshes
from kfac_tags._base.errors import FallbackError
from kfac_tags._base.flags import lenient
from kfac_tags.blocks.factors import Dense
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.estimation.analyser import Analyser, fallback_message
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import Purpose
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.optim.orthogonal import starts
from kfac_tags.optim.orthogonal.roles import roles_of
from kfac_tags.report.calls import bind
from kfac_tags.report.costs import Costs, count_costs
from kfac_tags.report.drawing import draw
from kfac_tags.tags.families import Unknown
from kfac_tags.tracer.dataflow import is_float
from kfac_tags.tracer.graph import is_layer_tag, is_loss_tag


class Entry(NamedTuple):
    """One row of the table. A leaf that is cut into several layers lists each distinct value."""

    path: str
    shape: tuple[int, ...]
    kind: str
    line: str
    block: str
    factors: str
    note: str
    role: str = ""  # This and the rate are known only to `Optimizer.explain`.
    rate: float | None = None


class LossEntry(NamedTuple):
    """One loss, or all that one line makes of the same kind."""

    kind: str
    line: str
    source: str  # "tagged", "recognised", or "gradient" if its curvature is not known

    def __str__(self) -> str:
        if self.source != "gradient":
            return f"loss: {self.kind} ({self.line}), {self.source}"
        return (
            f"loss: not recognised ({self.line}); the output factors come from its gradient's "
            "backward pass"
        )


def _distinct(texts: Iterable[str]) -> str:
    kept = [text for text in dict.fromkeys(texts) if text]
    return ", ".join(kept[:3]) + (", ..." if len(kept) > 3 else "")


def _size(count: float, units: tuple[str, ...], base: int) -> str:
    power = min(int(math.log(max(count, 1), base)), len(units) - 1)
    return f"{count / base**power:.4g} {units[power]}"


_bytes = functools.partial(_size, units=("B", "KiB", "MiB", "GiB", "TiB"), base=1024)
format_flops = functools.partial(
    _size, units=("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"), base=1000
)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def describe_factors(block: Block) -> str:
    groups, *sizes = block.source.shape
    sides = (form.label(n) for form, n in zip(block.forms, sizes))
    return (f"{groups} of " if groups > 1 else "") + " * ".join(sides)


def _describe_block(matrix: Matrix, block: Block, limit: int | None) -> tuple[str, ...]:
    """The cells of a matrix. `limit` is None if the block keeps no factors."""
    sizes = block.source.shape[1:]
    notes = [f"{len(matrix.uses)} uses"] * (len(matrix.uses) > 1) + ["tied"] * block.tied
    one_hot = [any(use.one_hot for use in uses) for uses in (*matrix.orientations, [])]
    for form, width, is_sparse in zip(block.forms, sizes, one_hot) if limit else ():
        if form is not Dense and not is_sparse and limit and width > limit:
            notes.append(f"a factor is above max_factor_size={limit}")
    return (
        _distinct(use.name for use in matrix.uses),
        _distinct(use.node.line for use in matrix.uses),
        "kronecker",
        describe_factors(block),
        "; ".join(dict.fromkeys(notes)),
    )


class Report:
    """What became of each parameter. It prints as a table.

    Attributes:
        fallbacks: why a parameter got no structured block, by the `keystr` of its path.

    Each of its `losses` has a `kind`, a `line` and a `source`, which is "tagged", "recognised" or
    "gradient". The `entries` of an optimizer's report also have a `role` and a `rate`.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> report = kt.explain(lambda w, x: ((x @ w) ** 2).mean(), jnp.ones((3, 2)), jnp.eye(3))
        >>> print(report.entries[0].kind, report.losses[0].kind, report.fallbacks)
        dense squared error {}
    """

    _COLUMNS: tuple[str, ...] = ("path", "shape", "kind", "line", "block", "factors", "note")

    def __init__(self, analysis: Analysis, params: Any, batch: Any, values: Any) -> None:
        self._analysis = analysis
        self._args = jax.eval_shape(lambda *args: args, params, batch)
        self._values = jax.tree.leaves(values)
        self.fallbacks: dict[str, str] = dict(analysis.fallbacks)

    @functools.cached_property
    def entries(self) -> tuple[Entry, ...]:
        """The rows of the table, one for each leaf."""
        return self._entries(self._analysis.layout)

    def _entries(self, held: Layout) -> tuple[Entry, ...]:
        """The rows, with the factors of those blocks that are in `held`."""
        analysis, match, trained = self._analysis, self._analysis.match, self._analysis.params
        kept = {block.name: block for block in held.blocks}
        found: dict[int, list[tuple[str, ...]]] = collections.defaultdict(list)
        for matrix, block in zip(match.matrices, analysis.layout.blocks):
            limit = analysis.options.max_factor_size if block.name in kept else None
            row = _describe_block(matrix, kept.get(block.name, block), limit)
            weights = matrix.uses[0].source.leaves
            for leaf in matrix.source.leaves:
                bias = (*row[:4], f"bias of {analysis.names[weights[0]]}")
                found[leaf].append(row if leaf in weights else bias)
        for use in match.elementwise:
            for leaf in use.source.leaves:
                found[leaf].append((use.name, use.node.line, "diagonal", "", ""))
        for leaf, refusal in match.refused.items():
            found[leaf].append(
                ("generic", refusal.node.line if refusal.node else "", "diagonal", "", "")
            )
        for leaf in match.generic:
            found[leaf].append(("generic", "", "diagonal", "", "asked for"))

        def entry(leaf: int, path: str) -> Entry:
            var = analysis.graph.inputs[leaf]
            idle = "untagged" if path in self.fallbacks else "unused"
            if leaf not in trained:
                idle = "empty" if not var.size else "frozen" if is_float(var) else "integer"
            rows = found[leaf] or [(idle, "", "none", "", "")]
            kind, line, block, factors, note = (_distinct(column) for column in zip(*rows))
            factors = factors or (f"diag({var.size})" if block == "diagonal" else "")
            if path in self.fallbacks:
                note = f"FALLBACK: {self.fallbacks[path]}"
            return Entry(path, var.shape, kind, line, block, factors, note)

        return tuple(entry(leaf, path) for leaf, path in enumerate(analysis.names))

    @functools.cached_property
    def losses(self) -> tuple[LossEntry, ...]:
        """The losses that give the curvature, in program order."""
        known = "tagged" if self._analysis.program.purpose is None else "recognised"
        found = ((tag.params["family"], tag.line) for tag in self._analysis.tags)
        entries = (
            LossEntry(family.name, line, "gradient" if isinstance(family, Unknown) else known)
            for family, line in found
        )
        return tuple(dict.fromkeys(entries))

    @functools.cached_property
    def pretrained(self) -> tuple[str, ...] | None:
        """The paths that the orthogonal rule finds trained already. None if it has no values."""
        analysis = self._analysis
        roles = roles_of(analysis)
        if (found := starts.on_host(roles, self._values)) is None:
            return None
        return tuple(analysis.names[i] for i in sorted(starts.pretrained(roles, found)))

    @functools.cached_property
    def costs(self) -> Costs:
        """Memory and FLOPs. Counting them traces the whole step."""
        return count_costs(self._analysis, *self._args)

    @functools.cached_property
    def calls(self) -> dict[str, int]:
        """How often one run of the loss calls each primitive, most often first."""
        counts: collections.Counter[str] = collections.Counter()
        for node in self._analysis.program.traced.graph().walk():
            if node.outputs and not is_layer_tag(node) and not is_loss_tag(node):
                counts[node.name] += math.prod(node.outputs[0].graph.stack)
        return dict(counts.most_common())

    def plot(self, path: Any = None) -> Any:
        """A matplotlib figure of the layers and losses, also saved to `path` if that is given."""
        figure = draw(self._analysis)
        if path is not None:
            figure.savefig(path, bbox_inches="tight")
        return figure

    def _describe_flops(self) -> str:
        gradient, step, inverse = self.costs[:3]
        ratio = f", {step / gradient:.1f} times" if gradient else ";"
        return (
            f"a K-FAC step takes {format_flops(step)}{ratio} a plain gradient's "
            f"{format_flops(gradient)}; new inverses take {format_flops(inverse)}"
        )

    def __str__(self) -> str:
        pretrained = set(self.pretrained or ())
        entries = (
            e._replace(note=f"pretrained; {e.note}".removesuffix("; "))
            if e.path in pretrained
            else e
            for e in self.entries
        )
        rows = [("parameter", *self._COLUMNS[1:])]
        rows += [tuple(_cell(getattr(e, name)) for name in self._COLUMNS) for e in entries]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        costs, largest = self.costs, self.costs.largest_array
        totals = [
            *map(str, self.losses),
            f"fallbacks: {len(self.fallbacks)}",
            f"pretrained: {'unknown' if self.pretrained is None else len(pretrained)}",
            f"state memory: {_bytes(costs.state_bytes)}",
            f"largest array: {largest.dtype}{list(largest.shape)}, "
            f"{_bytes(largest.size * largest.dtype.itemsize)}",
            f"FLOPs: {self._describe_flops()}",
            "calls: " + ", ".join(f"{name} {count}" for name, count in self.calls.items()),
        ]
        return "\n".join([*lines, "", *totals])

    __repr__ = __str__


@lenient
def explain(loss: Callable[..., Any], params: Any, *args: Any, **options: Any) -> Report:
    """Reports the losses, and the layer and the block of each parameter, without running the model.

    Args:
        loss: a function of the parameters and any further arguments, which returns a scalar.
        params, *args: its arguments, whose leaves may be `jax.ShapeDtypeStruct`s.
        **options: those of `Estimator`, and the keyword arguments of `loss`.

    Returns:
        A `Report`, which prints as a table with the state's memory and the step's FLOPs. Given the
        parameters' values, it also shows which of them are trained already.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda p, x: kt.squared_error(x @ p["w"] + p["b"], 0.0).mean()
        >>> report = kt.explain(loss, {"w": jnp.ones((4, 2)), "b": jnp.ones(2)}, jnp.ones((8, 4)))
        >>> [(entry.path, entry.factors) for entry in report.entries]
        [("['b']", '5x5 * 2x2'), ("['w']", '5x5 * 2x2')]
    """
    loss, params, batch, chosen = bind(loss, params, args, options)
    analyser = Analyser(loss, chosen, needs_blocks=False, purpose=Purpose.TRAINING)
    shapes, batch = meshes.without_shardings((params, analyser.first_part(params, batch)))
    analysis = analyser(shapes, batch)
    if analysis.options.strict and analysis.fallbacks:
        raise FallbackError(fallback_message(analysis, analysis.fallbacks))
    return Report(analysis, shapes, batch, params)
