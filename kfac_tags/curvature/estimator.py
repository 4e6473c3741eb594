"""Estimating the K-FAC curvature of a loss from batches."""

from typing import Any

import jax
import numpy as np
from jax import Array

from kfac_tags._base import devices
from kfac_tags._base.errors import check_number, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.layout import Layout
from kfac_tags.blocks.statistics import EstimatorState
from kfac_tags.curvature.block_operators import KroneckerOperator
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation.analyser import Models
from kfac_tags.estimation.analysis import LossFunction, Options
from kfac_tags.estimation.batches import Found, Passes
from kfac_tags.estimation.measure import measure


class Estimator:
    """A moving average of the K-FAC curvature of `loss(params, batch)`.

    The curvature approximates the Gauss-Newton matrix of the tagged losses, at the scale at which
    they enter the returned scalar (Martens and Grosse, 2015).

    Args:
        mode: "sampled" takes one backward pass, "exact" is its limit, and "empirical" uses each
            example's gradient.
        sharing: "expand" or "reduce" (Eschenhagen et al., 2023).
        decay: what is left of the older batches' weight after each update.
        **options: `has_aux`, `frozen`, `axis_name` and others; see docs/api.md.
    """

    def __init__(
        self,
        loss: LossFunction,
        *,
        mode: str = "sampled",
        sharing: str = "expand",
        decay: float = 0.95,
        **options: Any,
    ) -> None:
        check_number("decay", decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")
        self._decay = decay
        self._models = Models(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
        self._compiled = jax.jit(devices.automatic(self._update, 1))

    def init(self, params: Any, batch: Any) -> EstimatorState:
        """The state before any batch. `batch` only gives shapes."""
        layout = self._models.for_batch(params, batch).layout
        placed = devices.replicated((params, batch))
        return jax.jit(lambda: statistics.empty_state(layout), out_shardings=placed)()

    def update(
        self, state: EstimatorState, params: Any, batch: Any, *, key: Array
    ) -> EstimatorState:
        """The state after one more batch."""
        return self._compiled(state, params, batch, key)[0]

    def _update(self, state: EstimatorState, params: Any, batch: Any, key: Array) -> Any:
        passes = Passes(self._models, params, batch)
        check_state(state, passes.model.layout)
        new = passes.over(lambda f, part: Found(sums=measure(f, jax.random.fold_in(key, part))))
        return passes.devices.replicate(statistics.accumulate(state, new.sums, self._decay)), None

    def operator(self, state: EstimatorState) -> Operator:
        """The current estimate."""
        layouts = self._models.layouts
        if not layouts:
            raise ValueError(
                f"`operator` ({here()}) does not know the model yet. Call `init(params, batch)` "
                "on this estimator first, even for a state that was loaded."
            )
        layout = next((at for at in reversed(layouts) if not _difference(state, at)), layouts[-1])
        check_state(state, layout)
        return KroneckerOperator(layout, state.format, jax.jit(statistics.estimate)(state))


def _difference(state: Any, layout: Layout) -> str | None:
    """How `state` differs from one made for `layout`."""
    if not isinstance(state, EstimatorState):
        return f"it is a {type(state).__name__}"
    given, wanted = (
        {
            name: [np.shape(a) for a in jax.tree.leaves(sums)]
            for name, sums in (s.blocks | s.diagonals).items()
        }
        for s in (state, jax.eval_shape(lambda: statistics.empty_state(layout)))
    )
    for name in sorted({*given, *wanted}):
        if name not in given or name not in wanted:
            return f"only {'it' if name in given else 'the model'} has a block for {name}"
        if given[name] != wanted[name]:
            return f"its block for {name} has the shapes {given[name]}, not {wanted[name]}"
    return None


def check_state(state: Any, layout: Layout) -> None:
    if difference := _difference(state, layout):
        raise ValueError(
            f"The state at {here()} belongs to another model or other options: {difference}. "
            "Make a new state with `init`."
        )
