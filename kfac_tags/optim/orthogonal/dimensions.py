"""The axes of each hidden matrix, in the terms of `optax.contrib.muon`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from kfac_tags._base.flags import lenient
from kfac_tags.estimation.options import Options
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.optim import subtrees
from kfac_tags.optim.orthogonal.model import Model


@lenient
def muon_dimension_numbers(
    function: Callable[..., Any], params: Any, *args: Any, **options: Any
) -> Any:
    """The tree that `optax.contrib.muon` takes as its `muon_weight_dimension_numbers`.

    Each hidden matrix gets its input axes and its output axes. Any other axis is one of a batch,
    such as that of stacked layers or of experts. Embeddings, output layers and vectors get None,
    and so Adam's step.

    Args:
        function: the loss or only the model, as `function(params, *args)`.
        params, *args: its arguments, which only give shapes and may be `jax.ShapeDtypeStruct`s.
        **options: `has_aux`, `frozen`, `diagonal`, `strict` and `axis_name`; see docs/options.md.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> model = lambda p, x: jnp.einsum("bei,eoi->beo", x, p["experts"]) ** 2 @ p["head"]
        >>> params = {"experts": jnp.ones((2, 4, 3)), "head": jnp.ones((4, 1))}
        >>> found = kt.muon_dimension_numbers(model, params, jnp.ones((5, 2, 3)))
        >>> tuple(found["experts"]), found["head"]
        (((2,), (1,)), None)
    """
    model = Model(function, params, args, Options.of(options))
    layout = model.roles(model.trained).layout
    sources = {i: block.source for block in layout.blocks for i in block.source.leaves}
    found = {i: _axes(source, i, layout.shapes) for i, source in sources.items()}
    numbers = subtrees.locate(params, model.params)
    return jax.tree.unflatten(jax.tree.structure(params), map(found.get, numbers))  # type: ignore[arg-type]


def _axes(source: Source, leaf: int, shapes: tuple[Shape, ...]) -> MuonDimensionNumbers | None:
    """The axes of `leaf` that run along the inputs of its matrix, and along its outputs."""

    def runs_along(axis: int) -> int | None:
        def marked(i: int) -> np.ndarray:
            if i != leaf:
                return np.broadcast_to(np.int8(0), shapes[i])
            # The marks are 1 at the axis's first index, and 2 after it.
            marks = np.int8(1) + (np.indices(shapes[i], sparse=True)[axis] > 0)
            return np.broadcast_to(marks, shapes[i])

        marks = source.positions(marked)
        return next((s for s in (1, 2) if ((marks == 1).any(s) & (marks == 2).any(s)).any()), None)

    sides = list(map(runs_along, range(len(shapes[leaf]))))
    inputs, outputs = (tuple(axis for axis, at in enumerate(sides) if at == s) for s in (1, 2))
    return MuonDimensionNumbers(inputs, outputs) if inputs and outputs else None
