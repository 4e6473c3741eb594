"""What `scale_by_kfac` computes, for whichever part of the parameters optax hands to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import devices, meshes, paths
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.placement import made_beside
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.passes.checks import check_signs
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.optim import subtrees
from kfac_tags.optim.rules import make_rule
from kfac_tags.optim.rules.base import Rule, check_state
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import RuleState
from kfac_tags.tracer.calls.arguments import PackedLoss
from kfac_tags.tracer.tracing import naming_non_arrays


class Preconditioner:
    """Compiles once for all values of the arrays in a `Settings`.

    Attributes:
        shapes: those of the states that `init` has made.
    """

    def __init__(
        self, loss: LossFunction, rule: str, fixed: Settings, options: dict[str, Any]
    ) -> None:
        self._options = Options.of(options)
        self._rule = lambda arrays: make_rule(rule, fixed._replace(**arrays), options)
        self._loss = PackedLoss(loss, self._options.axis_name)
        self._analysers: dict[frozenset[int], Analyser] = {}
        self._tree: Any = None  # of the parameters at `init`
        self._paths: list[Any] = []
        self.shapes: list[Any] = []

        def precondition(chosen: frozenset[int], grads: Leaves, *args: Any) -> Any:
            state, params, batch, *rest = args
            leaves = jax.tree.leaves(params)
            # The parameters come first, because the updates are to be sharded like them.
            return meshes.automatic(lambda _, *a: self._precondition(chosen, *a), 2)(
                {i: leaves[i] for i in grads}, state, grads, params, batch, *rest
            )

        self._compiled = jax.jit(precondition, static_argnums=0)

    def _analyser(self, rule: Rule, chosen: frozenset[int], params: Any) -> Analyser:
        """The analyser for which all but the `chosen` leaves are frozen."""
        if chosen not in self._analysers:
            trained = chosen - paths.select("frozen", self._options.frozen, params)
            options = dataclasses.replace(self._options, frozen=paths.others(trained, params))
            self._analysers[chosen] = rule.needs.analyser(self._loss, options)
        return self._analysers[chosen]

    def _pack(self, params: Any, whole: Any, batch: Any) -> tuple[Any, Any, list[int | None]]:
        """All parameters and the batch, and the number there of each array of `params`."""
        whole, batch = self._loss.pack(whole, (batch,), {})
        return whole, batch, subtrees.locate(params, whole)

    def init(
        self, params: Any, whole: Any, batch: Any, arrays: dict[str, Any], key: Array
    ) -> RuleState:
        """The state before the first update of `params`, which are a part of the `whole` model."""
        whole, batch, numbers = self._pack(params, whole, batch)
        rule = self._rule(arrays)
        analyser = self._analyser(rule, frozenset(i for i in numbers if i is not None), whole)
        analysis = analyser.for_batch(whole, batch)
        if rule.needs.curvature:
            check_signs(analyser, whole, batch)
        # An example of the whole model may be placed otherwise than the real parameters are.
        placed = dict(enumerate(jax.tree.leaves(whole))) | dict(
            zip(numbers, jax.tree.leaves(params))
        )
        leaves = [placed[i] for i in range(len(analysis.layout.names))]
        state = made_beside(leaves, analysis.layout, functools.partial(rule.init, analysis), key)
        named, self._tree = jax.tree.flatten_with_path(whole)
        self._paths = [path for path, _ in named]
        self.shapes.append(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), state))
        return state

    def _as_at_init(self, params: Any) -> Any:
        """`nnx.Optimizer` shows `init` its variables, and `update` only the arrays in them."""
        tree: Any = jax.tree.structure(params)
        if tree == self._tree or tree.num_leaves != len(self._paths):
            return params
        named = jax.tree.leaves_with_path(params)
        pairs = [(path, old) for (path, _), old in zip(named, self._paths)]
        if all(old[: len(path)] == path for path, old in pairs) and any(a != b for a, b in pairs):
            return self._tree.unflatten(leaf for _, leaf in named)
        return params

    def update(
        self, updates: Any, state: Any, params: Any, whole: Any, batch: Any, arrays: dict[str, Any]
    ) -> tuple[Any, RuleState]:
        """The preconditioned `updates` and the next state."""
        whole, batch, numbers = self._pack(params, whole, batch)
        tree: Any = jax.tree.structure(params)
        chosen = frozenset(i for i in numbers if i is not None)
        given = zip(numbers, tree.flatten_up_to(updates))
        grads = {i: a for i, a in given if i is not None and subtrees.is_real(a)}
        with naming_non_arrays(whole, batch):
            operands = grads, state, self._as_at_init(whole), batch, arrays
            scaled, new, _ = self._compiled(chosen, *operands)
        return subtrees.updates_like(params, updates, numbers, scaled), new

    def _precondition(
        self,
        chosen: frozenset[int],
        state: Any,
        grads: Leaves,
        params: Any,
        batch: Any,
        arrays: dict[str, Any],
    ) -> Any:
        rule = self._rule(arrays)
        split = SplitBatch(self._analyser(rule, chosen, params), params, batch)
        trained = {i: grads[i] for i in split.params}
        check_state(rule, state, split.analysis)
        devices.check_shared("The gradient", trained, split.devices.axes)
        scaled, new = rule.precondition(state, split, split.like_parameters(trained))

        def update(i: int, grad: Array) -> Array:
            if i not in scaled:
                return jnp.zeros_like(grad)
            return jnp.where(new.steps > state.steps, scaled[i], jnp.nan).astype(grad.dtype)

        return {i: update(i, a) for i, a in grads.items()}, new, None
