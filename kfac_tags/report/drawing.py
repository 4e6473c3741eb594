"""Draws the graph of layers and losses."""

import collections
from typing import Any

from kfac_tags.estimation.analysis import Analysis
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Node, Var, is_layer_tag

_COLOURS = {"kronecker": "#cfe8cf", "diagonal": "#d6e4f5", "fallback": "#f7c9c0", "loss": "#f5e6b3"}


def _boxes(analysis: Analysis) -> dict[Node, tuple[str, list[str]]]:
    """The colour and the lines of text of each layer and loss, in program order."""
    boxes: dict[Node, tuple[str, list[str]]] = {}

    def add(node: Node, colour: str, title: str, leaves: Any = ()) -> None:
        lines = boxes.setdefault(node, (colour, [title]))[1]
        lines += [analysis.names[leaf] for leaf in leaves]

    for matrix in analysis.match.matrices:
        for use in matrix.uses:
            add(use.node, "kronecker", use.name, matrix.source.leaves)
    for use in analysis.match.elementwise:
        add(use.node, "diagonal", use.name, use.source.leaves)
    for leaf, refusal in analysis.match.refused.items():
        if refusal.node:
            add(refusal.node, "fallback", f"fallback at {refusal.node.name}", [leaf])
    for tag in analysis.tags:
        add(tag, "loss", f"{type(tag.params['family']).__name__} loss")
    return {node: boxes[node] for node in analysis.graph.walk() if node in boxes}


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
    arrows = edges(analysis, list(boxes))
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
    figure = Figure(figsize=((width + 1) * (0.6 + 0.065 * letters), min(0.85 * len(levels), 300)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-(width + 1) / 2, (width + 1) / 2), ylim=(0.5 - len(levels), 0.5))
    axes.axis("off")
    frames = {}
    for node, (colour, lines) in boxes.items():
        frame = {"boxstyle": "round", "facecolor": _COLOURS[colour], "edgecolor": "grey"}
        text = axes.text(
            *place[node], "\n".join(lines), ha="center", va="center", size=8, bbox=frame
        )
        frames[node] = text.get_bbox_patch()
    for a, b in arrows:
        curve = 0 if depth[b] - depth[a] == 1 else 0.4
        style = {"arrowstyle": "->", "color": "grey", "connectionstyle": f"arc3,rad={curve}"}
        ends = {"patchA": frames[a], "patchB": frames[b]}
        axes.annotate("", place[b], place[a], arrowprops=style | ends, zorder=1)
    return figure
