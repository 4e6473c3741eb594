"""Draws the graph of layers and losses."""

import collections
from typing import Any

from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Node, Var, is_layer_tag
from kfac_tags.tracer.primitives import LAYOUT

_COLOURS = {"kronecker": "#cfe8cf", "diagonal": "#d6e4f5", "fallback": "#f7c9c0", "loss": "#f5e6b3"}


def _boxes(analysis: Analysis) -> dict[Node, tuple[str, list[str]]]:
    """The colour and the lines of text of each layer and loss, in program order.

    A shift that follows a scale directly shares its box, which stands at the shift.
    """
    boxes: dict[Node, tuple[str, list[str]]] = {}
    match = analysis.match

    def add(node: Node, colour: str, title: str, leaves: Any = ()) -> None:
        lines = boxes.setdefault(node, (colour, [title]))[1]
        lines += [analysis.names[leaf] for leaf in leaves]

    for matrix in match.matrices:
        for use in matrix.uses:
            add(use.node, "kronecker", use.name, matrix.source.leaves)
    shifts = {
        match.facts.origin(var, LAYOUT)[0]: use.node
        for use in match.elementwise
        for var in use.node.inputs
        if use.name == "shift"
    }
    for use in match.elementwise:
        shift = next((shifts[v] for v in use.node.outputs if v in shifts), None)
        if use.name == "scale" and shift is not None:
            add(shift, "diagonal", "scale and shift", use.source.leaves)
        else:
            add(use.node, "diagonal", use.name, use.source.leaves)
    for leaf, refusal in match.refused.items():
        if refusal.node:
            add(refusal.node, "fallback", f"fallback at {refusal.node.name}", [leaf])
    for tag in analysis.tags:
        add(tag, "loss", tag.params["family"].name)
    return {node: boxes[node] for node in analysis.graph.walk() if node in boxes}


def without_shortcuts(
    nodes: list[Node], pairs: list[tuple[Node, Node]]
) -> dict[tuple[Node, Node], bool]:
    """The edges to draw, and whether each skips layers.

    A residual stream joins every layer to all later ones. Of the edges that a longer way implies,
    a layer keeps only the one to the first layer that it skips to.
    """
    order = {node: i for i, node in enumerate(nodes)}
    after = collections.defaultdict(list)
    for a, b in sorted(pairs, key=lambda pair: order[pair[1]]):
        after[a].append(b)
    reach: dict[Node, set[Node]] = collections.defaultdict(set)
    kept: dict[tuple[Node, Node], bool] = {}
    for node in reversed(nodes):
        forward = [b for b in after[node] if order[b] > order[node]]
        implied = set[Node]().union(*(reach[b] for b in forward))
        reach[node] = implied.union(forward)
        kept |= {(node, b): b not in forward for b in after[node] if b not in implied}
        kept |= {(node, b): True for b in [b for b in forward if b in implied][:1]}
    return kept


def edges(analysis: Analysis, nodes: list[Node]) -> list[tuple[Node, Node]]:
    """The pairs of `nodes` that data passes between with no other on the way."""
    flow = Flow(analysis.graph)
    made: dict[Var, Node] = {v: n for n in nodes for v in n.outputs or n.inputs[:1]}
    pairs = []
    for node in nodes:
        start = node.inputs[1:] if is_layer_tag(node) else node.inputs
        between = flow.upstream(start, made)
        reached = [*start, *(var for inner in between for var in flow.before.get(inner, ()))]
        pairs += [(above, node) for above in {made[v] for v in reached if v in made} - {node}]
    return pairs


def draw(analysis: Analysis) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("`Report.plot` needs matplotlib. Install it with pip.") from error

    boxes = _boxes(analysis)
    arrows = without_shortcuts(list(boxes), edges(analysis, list(boxes)))
    depth: dict[Node, int] = {}
    levels = collections.defaultdict(list)
    for node in boxes:
        above = (depth[a] for a, b in arrows if b is node and a in depth)
        depth[node] = max(above, default=-1) + 1
        levels[depth[node]].append(node)
    place = {
        n: (i - (len(row) - 1) / 2, -y) for y, row in levels.items() for i, n in enumerate(row)
    }

    width = max(map(len, levels.values()))
    letters = max(len(line) for _, lines in boxes.values() for line in lines)
    figure = Figure(figsize=((width + 1) * (0.6 + 0.065 * letters), min(0.95 * len(levels), 300)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-(width + 1) / 2, (width + 1) / 2), ylim=(0.5 - len(levels), 0.5))
    axes.axis("off")
    texts = {}
    for node, (colour, lines) in boxes.items():
        frame = {"boxstyle": "round", "facecolor": _COLOURS[colour], "edgecolor": "grey"}
        texts[node] = axes.text(
            *place[node], "\n".join(lines), ha="center", va="center", size=8, bbox=frame
        )
    for (a, b), skips in arrows.items():
        # An arrow is anchored to the edges of its boxes, so that its head is never hidden.
        side = depth[a] % 2 if place[a][0] == 0 else int(place[a][0] > 0)
        straight = not skips and depth[b] - depth[a] == 1
        start, end = ((0.5, 0), (0.5, 1)) if straight else ((side, 0.5), (side, 0.5))
        curve = 0 if straight else 0.5 - side
        style: dict[str, Any] = {
            "arrowstyle": "-|>",
            "color": "grey",
            "connectionstyle": f"arc3,rad={curve}",
        }
        style |= {"linestyle": "--" if skips else "-", "shrinkA": 4, "shrinkB": 4}
        axes.annotate("", end, start, xycoords=texts[b], textcoords=texts[a], arrowprops=style)
    return figure
