"""Where to break chains of sums, such as a residual stream.

On a CPU, XLA holds sums to be so cheap that it repeats them in every kernel that reads them. So
each block of a deep network adds up all blocks before it, and in the backward pass all after it:
compiling and running grow with the square of the depth. Storing each link ends the repetition.
"""

import collections

from kfac_tags.tracer.dataflow import is_float
from kfac_tags.tracer.graph import Graph, Var
from kfac_tags.tracer.primitives import SUMS

_CHEAP = SUMS | {
    *("mul", "div", "neg", "max", "min", "select_n", "convert_element_type", "reshape"),
    *("transpose", "copy", "name", "sharding_constraint", "custom_jvp_call"),
}


def breaks(graph: Graph) -> set[Var]:
    """The values that several nodes read, and that follow cheaply from a sum of two arrays."""
    readers = collections.Counter(var for node in graph.nodes for var in set(node.inputs))
    summed: set[Var] = set()
    found: set[Var] = set()
    for node in graph.nodes:
        if node.name not in _CHEAP or len(node.outputs) != 1:
            continue
        (result,) = node.outputs
        arrays = [var for var in node.inputs if var.size == result.size > 1 and var.value is None]
        if is_float(result) and ((node.name in SUMS and len(arrays) == 2) or summed & {*arrays}):
            (found if readers[result] > 1 else summed).add(result)
    return found
