"""Finds where a step that was skipped first went non-finite."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_tags._base import meshes
from kfac_tags._base.errors import describe
from kfac_tags._base.flags import lenient
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.options import Purpose
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.splitting.splitter import Split
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.products import widened
from kfac_tags.report.calls import bind


class NonFinite(NamedTuple):
    """The first NaN or infinity."""

    what: str  # such as "input", "loss" or "factor"
    path: str | None  # the `keystr` of the layer's weight
    line: str
    iteration: tuple[int, ...] = ()  # of each scan around the layer

    def __str__(self) -> str:
        layer = "" if self.path is None else f" of the layer params{self.path}"
        loop = f" in iteration {', '.join(map(str, self.iteration))}" if self.iteration else ""
        return f"The {self.what}{layer} ({self.line}) is not finite{loop}."


def _is_bad(tree: Any) -> bool:
    return not all(jnp.isfinite(a).all() for a in jax.tree.leaves(tree))


def _in_order(analysis: Analysis, arrays: Iterable[tuple[str, Use, Any]]) -> list[NonFinite]:
    """The faults among `arrays`, in the order in which the program reaches them."""
    place = {node: i for i, node in enumerate(analysis.graph.walk())}
    found = []
    for what, use, array in arrays:
        graph = use.y.graph
        bad = ~meshes.on_host(jnp.isfinite(array).all(range(len(graph.stack), array.ndim)))
        for index in np.argwhere(bad).tolist():
            steps, when = iter(index), []
            for node in graph.owners():
                step = next(steps) if node.name == "scan" else 0
                when += [place[node], -step if node.params.get("reverse") else step]
            when.append(place.get(use.node, len(place)))
            path = analysis.names[use.source.leaves[0]]
            found.append((when, NonFinite(what, path, use.node.line, tuple(index))))
    return [fault for _, fault in sorted(found, key=lambda pair: pair[0])]


def _faults(analysis: Analysis, params: Any, batch: Any) -> Iterator[NonFinite]:
    uses = analysis.match.uses
    lines = {leaf: use.node.line for use in uses for leaf in use.source.leaves}
    sites = [
        (what, use, v) for use in uses for what, v in (("input", use.x), ("output", use.y)) if v
    ]

    def of_leaves(what: str, leaves: Leaves) -> list[NonFinite]:
        bad = [i for i, a in leaves.items() if _is_bad(a)]
        return [
            NonFinite(what, analysis.names[i], lines.get(i, describe(analysis.loss))) for i in bad
        ]

    @meshes.compiled
    def evaluate(params: Any, batch: Any) -> Any:
        forward = Forward(analysis, params, batch, without_effects=True)
        values = forward.run(analysis.graph, forward.params, read=[v for *_, v in sites])[1]
        loss, _, grads = forward.value_and_grad()
        cotangents = [forward.cotangents[use.y] for use in uses]
        sums = measure(forward, jax.random.key(0)).state()
        return forward.params, [values[v] for *_, v in sites], loss, cotangents, grads, sums

    trained, values, loss, cotangents, grads, sums = evaluate(params, batch)
    # What the loss ignores, such as padding, may hold anything.
    squares = {i: jnp.sum(widened(a) ** 2) for i, a in grads.items()}
    if not _is_bad((loss, sum(squares.values()), sums)):
        return
    yield from of_leaves("parameter", trained)
    yield from _in_order(analysis, ((what, use, a) for (what, use, _), a in zip(sites, values)))
    if _is_bad(loss):
        yield NonFinite("loss", None, describe(analysis.loss))
    yield from reversed(
        _in_order(analysis, (("cotangent", *pair) for pair in zip(uses, cotangents)))
    )
    yield from of_leaves("gradient", grads)
    if _is_bad(sum(squares.values())):
        largest = max(squares, key=lambda i: float(squares[i]))
        yield from of_leaves("gradient's norm", {largest: jnp.array(jnp.inf)})
    layout = analysis.layout
    yield from of_leaves("factor", {i: sums.diagonals[layout.names[i]] for i in layout.diagonals})
    for block in layout.blocks:
        yield from of_leaves("factor", {block.source.leaves[0]: sums.blocks[block.name]})


@lenient
def find_non_finite(
    loss: Callable[..., Any], params: Any, *args: Any, **options: Any
) -> NonFinite | None:
    """The first layer at which the loss gives NaN or infinity, or None if the step is finite.

    It examines the parameters, the forward pass, the loss, the backward pass and the factors, in
    that order. Call it outside `jit`, after `stats.skipped`.

    Args:
        loss, params, *args: those of the step that was skipped.
        **options: those of `Estimator`, and the keyword arguments of `loss`.

    Returns:
        What is not finite, with the layer's path and line, or None.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda p, x: kt.squared_error(jnp.log(x) @ p["w"], 0.0).mean()
        >>> fault = kt.find_non_finite(loss, {"w": jnp.ones((2, 1))}, -jnp.ones((3, 2)))
        >>> fault.what, fault.path
        ('input', "['w']")
    """
    loss, params, batch, chosen = bind(loss, params, args, options)
    analyser = Analyser(loss, chosen, needs_blocks=False, purpose=Purpose.TRAINING)
    plan = Split()
    if chosen.independent_parts:
        plan = analyser.splitter(params, batch).plan(1)
    # Parts that stand for the whole batch have its faults, and no others.
    plan = Split() if plan.programs else plan
    parts = (plan.part(batch, *pair) for pair in enumerate(plan.sizes))
    every = (_faults(analyser(params, part), params, part) for part in parts)
    return next(itertools.chain.from_iterable(every), None)
