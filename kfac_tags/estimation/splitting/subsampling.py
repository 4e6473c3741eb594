"""Chooses a few examples to measure factors on, where a batch has more rows than they need.

Measuring keeps every layer's inputs and cotangents, so it gets a small pass of its own. The
examples are chosen by their place in the whole batch, however that is split.
"""

import math

from jax import Array

from kfac_tags.blocks.layout import Layout
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.graph_matcher.params.experts import is_routed
from kfac_tags.graph_matcher.params.uses import Use

LEAST_ROWS = 512  # of a block, which also needs as many rows as its dense factors are wide
_MOST_EXCESS = 16  # the examples, as a multiple of those that the largest layer needs


def few_examples(batch: SplitBatch, layout: Layout, step: Array) -> SplitBatch | None:
    """Enough examples for the blocks of `layout`, others at each `step`, or None for all."""
    needs = _needs(batch.analysis, layout)
    if not needs:
        return None
    # A small layer on pooled features must not make all others keep the whole batch.
    largest = max(needs, key=lambda use: math.prod(use.y.stacked_shape))
    most = _MOST_EXCESS * needs[largest]
    share = max(need if is_routed(use.node) else min(need, most) for use, need in needs.items())
    # Devices can share a power of two.
    count = 2 ** max(math.ceil(math.log2(share * max(batch.part_size, 1))), 1)
    return batch.subsample(count, step)


def _needs(analysis: Analysis, layout: Layout) -> dict[Use, float]:
    """The rows that each use of a block needs, over those that it has in the analysed batch."""
    wanted, needs = {block.name: block for block in layout.blocks}, dict[Use, float]()
    for matrix, block in zip(analysis.match.matrices, analysis.layout.blocks):
        if block.name not in wanted:
            continue
        widths = (shape[2] for shape in wanted[block.name].factor_shapes if len(shape) == 3)
        rows = max(LEAST_ROWS, *widths, 0)
        needs |= {use: rows / max(_rows(analysis, use), 1) for use in matrix.uses}
    return needs


def _rows(analysis: Analysis, use: Use) -> float:
    """The rows of each group of `use`. An expert is taken to get half of an equal share."""
    if use in analysis.row_map.reduced:
        return analysis.row_map.reduced[use].size
    groups, _, outputs = use.source.shape
    rows = math.prod(use.y.stacked_shape) / (groups * outputs)
    return rows / (2 * use.y.shape[0]) if is_routed(use.node) else rows
