"""What `scale_by_kfac` computes, for whichever part of the parameters optax hands to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import devices, meshes, paths
from kfac_tags._base.errors import here
from kfac_tags.blocks.formats import FormatGuard
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.placement import made_beside
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.batches import SplitBatch
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.weights import check_signs
from kfac_tags.optim import wrappers
from kfac_tags.optim.observation import Evaluation, Observation, Request, observe_factors
from kfac_tags.optim.recipes import Recipe
from kfac_tags.optim.rules.base import Damping, Rule, RuleState
from kfac_tags.optim.schedules import value_at
from kfac_tags.optim.wrappers import MiniStep
from kfac_tags.tracer.arguments import Arguments
from kfac_tags.tracer.explicit import ShardedLoss
from kfac_tags.tracer.tracing import naming_non_arrays


class Preconditioner:
    """Compiles once for all values of the arrays in a `Recipe`.

    Attributes:
        shapes: those of the states that `init` has made.
    """

    def __init__(self, loss: LossFunction, fixed: Recipe, options: dict[str, Any]) -> None:
        self._fixed, self._options, self._given = fixed, Options.of(options), options
        self._arguments, self._guard = Arguments(loss, self._options.axis_name), FormatGuard()
        self._loss = ShardedLoss(self._arguments.loss)
        self._analysers: dict[frozenset[int], Analyser] = {}
        self._tree: Any = None  # of the parameters at `init`
        self._paths: list[Any] = []
        self.shapes: list[Any] = []

        def precondition(chosen: frozenset[int], grads: Leaves, *args: Any) -> Any:
            state, params, batch, *rest = args
            self._loss.expect(params, batch)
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
            self._analysers[chosen] = rule.analyser(self._loss, options)
        return self._analysers[chosen]

    def _pack(self, params: Any, batch: Any) -> tuple[Any, Any, list[int | None]]:
        """All parameters and the batch, and the number there of each array of `params`."""
        whole, batch = self._arguments.pack(wrappers.unmasked(params), (batch,), {})
        if whole is params:
            return whole, batch, list(range(len(jax.tree.leaves(params))))
        numbers = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(whole))}
        return whole, batch, [numbers.get(path) for path, _ in jax.tree.leaves_with_path(params)]

    def init(self, params: Any, batch: Any, arrays: dict[str, Any], key: Array) -> RuleState:
        """The state before the first update."""
        whole, batch, numbers = self._pack(params, batch)
        rule = self._fixed._replace(**arrays).make_rule(self._given)
        analyser = self._analyser(rule, frozenset(i for i in numbers if i is not None), whole)
        with wrappers.naming_lost_parameters(whole):
            analysis = analyser.for_batch(whole, batch)
        if self._fixed.rule != "orthogonal":
            check_signs(analyser, whole, batch)
        state = made_beside(whole, analysis.layout, functools.partial(rule.init, analysis), key)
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
        self, updates: Any, state: Any, params: Any, batch: Any, arrays: dict[str, Any]
    ) -> tuple[Any, RuleState]:
        """The preconditioned `updates` and the next state."""
        sums = getattr(state, "sums", None)
        self._guard.check(sums)
        whole, batch, numbers = self._pack(params, batch)
        tree: Any = jax.tree.structure(params)
        leaves, given = jax.tree.leaves(params), tree.flatten_up_to(updates)
        chosen = frozenset(i for i in numbers if i is not None)
        grads = {i: a for i, a in zip(numbers, given) if i is not None and _is_real(a)}
        reads_layers = self._fixed._replace(**arrays).make_rule(self._given).reads_layers
        mini_step = wrappers.find_mini_step(sums) if reads_layers else None
        with naming_non_arrays(whole, batch), wrappers.naming_lost_parameters(whole):
            operands = grads, state, self._as_at_init(whole), batch, arrays, mini_step
            scaled, new, _ = self._compiled(chosen, *operands)
        self._guard.trust(new.sums)
        if mini_step is not None:
            wrappers.keep_across_mini_steps(state.sums, new.sums)

        def result(i: int | None, update: Any, param: Any) -> Any:
            if i is None or update is None:
                return update
            return scaled[i] if i in scaled else jnp.zeros_like(param)

        return tree.unflatten(map(result, numbers, given, leaves)), new

    def _precondition(
        self,
        chosen: frozenset[int],
        state: Any,
        grads: Leaves,
        params: Any,
        batch: Any,
        arrays: dict[str, Any],
        mini_step: MiniStep | None,
    ) -> Any:
        recipe = self._fixed._replace(**arrays)
        rule = recipe.make_rule(self._given)
        split = SplitBatch(self._analyser(rule, chosen, params), params, batch)
        layout, trained = split.analysis.layout, {i: grads[i] for i in split.params}
        rule.check(state, split.analysis)
        devices.check_shared("The gradient", trained, split.devices.axes)
        assert recipe.damping is not None
        value, due = value_at(recipe.damping, state.steps, layout.dtype), rule.due(state.steps)
        dampings = Damping(value, dict.fromkeys(layout.weights, value))

        request, evaluation = rule.request(state, split, due), Evaluation(trained)
        if mini_step is None:
            observed = observe_factors(split, request, evaluation)
        elif rule.by_sample:
            raise ValueError(
                f'rule="spring" ({here()}) needs all samples at once, so it cannot run inside '
                "`MultiSteps`. Pass the whole batch."
            )
        else:
            observed = _observe_mini_step(split, request, evaluation, mini_step)
            due = due._replace(inverses=mini_step.is_last & due.inverses)
        steps, gradient = state.steps, split.like_parameters(trained)
        scaled, state = rule.update(state, observed, gradient, dampings, due)

        updates = {
            i: jnp.where(state.steps > steps, scaled.get(i, 0), jnp.zeros_like(a)).astype(a.dtype)
            for i, a in grads.items()
        }
        return updates, state, None


def _is_real(update: Any) -> bool:
    return update is not None and jnp.issubdtype(jax.typeof(update).dtype, jnp.floating)


def _observe_mini_step(
    split: SplitBatch, request: Request, evaluation: Evaluation, mini_step: MiniStep
) -> Observation:
    """Measures one of the mini-batches that make a step, with signs of its own."""
    old = request.sums
    empty = jax.tree.map(jnp.zeros_like, old)._replace(format=old.format)
    own = request._replace(sums=empty, step=request.step * mini_step.total + mini_step.number)
    observed = observe_factors(split, own, evaluation)
    new, keep = mini_step.accumulate(old, observed.sums, request.decay), observed.healthy
    sums = jax.tree.map(lambda a, b: jnp.where(keep & request.due, a, b).astype(b.dtype), new, old)
    return observed._replace(sums=sums)
