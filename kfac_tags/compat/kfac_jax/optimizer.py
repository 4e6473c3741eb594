"""kfac-jax's optimizer, for step sizes, momenta and dampings that the program sets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.errors import check_loss, here
from kfac_tags._base.flags import lenient_methods
from kfac_tags._base.numerics import ratio
from kfac_tags.compat.arguments import Arguments, counts_data
from kfac_tags.compat.curvature import DATA_SEEN, Preconditioner, Stored
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.observation import Evaluation


# Programs pickle it, so its module, its name and its fields are a stored format. It is no
# sequence, which NumPy would turn into nested lists.
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class OptimizerState:
    """The last update, the factors with their inverses, and the number of steps."""

    velocities: Any
    estimator_state: Stored
    step_counter: Array


@lenient_methods
class Optimizer:
    """K-FAC for a function that gives a loss and its gradient, and tags that loss on the way.

    With the K-FAC matrix `P`, damped by `precon_damping_mult · damping + l2_reg`,
    a step is

        δ = -learning_rate · P⁻¹ g + momentum · δ_last,

    whose first term is shortened until its `δᵀPδ` is at most `norm_constraint`. A step in which
    something is not finite is skipped.

    Args:
        value_and_grad_func: `f(params, [func_state], [rng], batch)`, which returns what
            `jax.value_and_grad` does.
        l2_reg: the curvature of an L2 penalty that the loss already holds.
        value_func_has_aux, value_func_has_state: whether the value is `(loss, aux)`,
            `(loss, func_state)` or, with both, `(loss, (func_state, aux))`.
        value_func_has_rng: whether the function takes a key.
        **arguments: see docs/from-kfac-jax.md. One that would change the result and is not
            supported raises.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from kfac_tags.compat import kfac_jax
        >>> def loss(w, x):
        ...     kfac_jax.register_squared_error_loss(x @ w, jnp.ones((2, 1)))
        ...     return ((x @ w - 1) ** 2).mean()
        >>> w, x, key = jnp.zeros((2, 1)), jnp.array([[1.0, 0.0], [0.0, 10.0]]), jax.random.key(0)
        >>> opt = kfac_jax.Optimizer(jax.value_and_grad(loss), l2_reg=0.0, num_burnin_steps=0)
        >>> settings = {"learning_rate": 1.0, "momentum": 0.0, "damping": 0.0}
        >>> print(opt.step(w, opt.init(w, key, x), key, batch=x, **settings)[0].round(3).ravel())
        [1.  0.1]
    """

    State = OptimizerState

    def __init__(
        self,
        value_and_grad_func: Callable[..., Any],
        l2_reg: Any,
        value_func_has_aux: bool = False,
        value_func_has_state: bool = False,
        value_func_has_rng: bool = False,
        **arguments: Any,
    ) -> None:
        check_loss(value_and_grad_func)
        self._function = value_and_grad_func
        self._arguments = chosen = Arguments.of(
            l2_reg=l2_reg,
            value_func_has_aux=value_func_has_aux,
            value_func_has_state=value_func_has_state,
            value_func_has_rng=value_func_has_rng,
            **arguments,
        )
        self._curvature = Preconditioner(value_and_grad_func, chosen)
        self.multi_device, self.pmap_axis_name = chosen.multi_device, chosen.pmap_axis_name
        self._compiled_init, self._compiled_burn_in, self._compiled_step = (
            jax.pmap(f, self.pmap_axis_name) if self.multi_device else jax.jit(f)
            for f in (self._init, self._burn_in, self._step)
        )

    def init(self, params: Any, rng: Array, batch: Any, func_state: Any = None) -> OptimizerState:
        """The state before the first step. With `multi_device`, all lead with the device's axis."""
        return self._compiled_init(params, rng, batch, func_state)

    def step(
        self,
        params: Any,
        state: OptimizerState,
        rng: Array,
        data_iterator: Iterator[Any] | None = None,
        batch: Any = None,
        func_state: Any = None,
        learning_rate: Any = None,
        momentum: Any = None,
        damping: Any = None,
        global_step_int: int | None = None,
    ) -> tuple[Any, ...]:
        """`(params, state, stats)`, with the next `func_state` before `stats` if there is one.

        The first step starts with `num_burnin_steps` batches that only feed the factors. Each of
        the three settings is given either here or as a schedule.
        """
        if (data_iterator is None) == (batch is None):
            raise ValueError(
                f"`step` ({here()}) needs either `data_iterator` or `batch`. Pass one."
            )
        if not isinstance(state, OptimizerState):
            raise TypeError(
                f"The state at {here()} is a {type(state).__name__}, and not one from `init`. To "
                "go on from a run with kfac-jax itself, keep the parameters and call `init`."
            )
        given = {"learning_rate": learning_rate, "momentum": momentum, "damping": damping}
        settings = {name: self._per_device(name, value, state) for name, value in given.items()}

        def next_batch() -> Any:
            return batch if data_iterator is None else next(data_iterator)

        if self._arguments.num_burnin_steps and _is_first(state, global_step_int):
            count, total = int(self._arguments.num_burnin_steps), None
            for _ in range(count):
                state, rng, new = self._compiled_burn_in(
                    params, state, rng, next_batch(), func_state
                )
                total = new if total is None else jax.tree.map(_add, total, new)
            func_state = jax.tree.map(functools.partial(_mean, count), total, new)
        params, state, func_state, stats = self._compiled_step(
            params, state, rng, next_batch(), func_state, settings
        )
        return params, state, *[func_state] * self._arguments.value_func_has_state, stats

    def _per_device(self, name: str, value: Any, state: OptimizerState) -> Any:
        if (value is None) == (self._arguments.schedules[name] is None):
            raise ValueError(
                f"`step` ({here()}) needs one {name}. Pass either `{name}` here, or "
                f"`{name}_schedule` to the optimizer."
            )
        if value is None or not self.multi_device or np.ndim(value):
            return value
        return np.full(np.shape(state.step_counter), value, float)

    def _args(self, rng: Array, batch: Any, func_state: Any) -> tuple[Any, ...]:
        chosen = self._arguments
        if (func_state is not None) and not chosen.value_func_has_state:
            raise ValueError(
                f"The call at {here()} got a `func_state`. Pass `value_func_has_state=True` too."
            )
        batch = chosen.batch_process_func(batch) if chosen.batch_process_func else batch
        before = [func_state] * chosen.value_func_has_state + [rng] * chosen.value_func_has_rng
        return *before, batch

    def _init(self, params: Any, rng: Array, batch: Any, func_state: Any) -> OptimizerState:
        stored = self._curvature.init(params, self._args(rng, batch, func_state))
        if any(map(counts_data, self._arguments.schedules.values())):
            stored[DATA_SEEN] = jnp.zeros((), float)
        return OptimizerState(
            jax.tree.map(jnp.zeros_like, params), stored, jnp.zeros((), jnp.int32)
        )

    def _burn_in(
        self, params: Any, state: OptimizerState, rng: Array, batch: Any, func_state: Any
    ) -> tuple[OptimizerState, Array, Any]:
        rng, own, signs = jax.random.split(rng, 3)
        args, old = self._args(own, batch, func_state), state.estimator_state
        stored = self._curvature.precondition(old, params, args, signs, Evaluation({}), None)[1]
        if self._arguments.value_func_has_state:
            func_state = self._evaluate(params, args)[1]
        return dataclasses.replace(state, estimator_state=old | stored), rng, func_state

    def _evaluate(self, params: Any, args: tuple[Any, ...]) -> tuple[Evaluation, Any, Any]:
        """The loss and the gradient, the next `func_state`, and the aux.

        All but the `func_state` are averaged over the devices.
        """
        has_state = self._arguments.value_func_has_state
        has_aux = self._arguments.value_func_has_aux
        value, gradient = self._function(params, *args)
        loss, aux = value if has_state or has_aux else (value, ())
        both: Any = aux if has_state and has_aux else (aux, aux)
        func_state, aux = both
        leaves = dict(enumerate(jax.tree.leaves(gradient)))
        func_state, aux = func_state if has_state else None, aux if has_aux else None
        if self.multi_device:
            loss, leaves, aux = lax.pmean((loss, leaves, aux), self.pmap_axis_name)
        return Evaluation(leaves, loss), func_state, aux

    def _step(
        self,
        params: Any,
        state: OptimizerState,
        rng: Array,
        batch: Any,
        func_state: Any,
        given: dict[str, Any],
    ) -> tuple[Any, OptimizerState, Any, dict[str, Any]]:
        chosen, (own, signs) = self._arguments, jax.random.split(rng)
        args, old = self._args(own, batch, func_state), state.estimator_state
        count = (chosen.batch_size_extractor(args[-1]) or 1) * (
            lax.axis_size(self.pmap_axis_name) if self.multi_device else 1
        )
        seen = old.get(DATA_SEEN, state.step_counter * float(count))

        def scheduled(schedule: Any) -> Array:
            extra = {"data_seen": seen} if counts_data(schedule) else {}
            return jnp.asarray(schedule(state.step_counter, **extra))

        stats = {k: scheduled(chosen.schedules[k]) if a is None else a for k, a in given.items()}
        rate, momentum = stats["learning_rate"], stats["momentum"]
        stats["precon_damping"] = stats["damping"] * chosen.precon_damping_mult
        stats |= {"batch_size": jnp.int32(count), "data_seen": seen + count}
        # These belong to the adaptive settings.
        invalid = jnp.asarray(chosen.invalid_metric_value, float)
        stats |= dict.fromkeys(("rho", "new_loss", "quad_model_change"), invalid)
        evaluation, func_state, aux = self._evaluate(params, args)
        ridge = jnp.asarray(stats["precon_damping"] + chosen.l2_reg)
        direction, stored, healthy = self._curvature.precondition(
            state.estimator_state, params, args, signs, evaluation, ridge
        )

        size = rate**2 * dot(direction, evaluation.gradient)
        if chosen.norm_constraint is not None:
            shortening = jnp.minimum(jnp.sqrt(ratio(chosen.norm_constraint, size, 1)), 1)
            direction = {i: shortening * a for i, a in direction.items()}
        healthy &= jnp.isfinite(size + momentum)
        (leaves, tree), last = jax.tree.flatten(params), jax.tree.leaves(state.velocities)
        update = {i: momentum * last[i] - rate * a for i, a in direction.items()}
        for i, a in update.items():
            leaves[i] = jnp.where(healthy, leaves[i] + a, leaves[i]).astype(leaves[i].dtype)
            last[i] = jnp.where(healthy, a, last[i]).astype(last[i].dtype)

        assert evaluation.loss is not None
        loss = jnp.where(healthy | ~jnp.isfinite(evaluation.loss), evaluation.loss, jnp.nan)
        stats |= {"loss": loss, "step": state.step_counter + 1, "skipped": ~healthy}
        stats |= {"scaled_grad_norm_sq": size} | ({"aux": aux} if chosen.value_func_has_aux else {})
        if chosen.include_norms_in_stats:
            vectors = {
                "param": {i: leaves[i] for i in update},
                "grad": evaluation.gradient,
                "precon_grad": direction,
                "update": update,
            }
            stats |= {f"{name}_norm": jnp.sqrt(dot(a, a)) for name, a in vectors.items()}
        stored |= {DATA_SEEN: stats["data_seen"]} if DATA_SEEN in old else {}
        state = OptimizerState(jax.tree.unflatten(tree, last), stored, stats["step"])
        return jax.tree.unflatten(tree, leaves), state, func_state, stats


def _mean(count: int, total: Array, last: Array) -> Array:
    """The mean of the burn-in's states. Keys and flags have none, so the last one stands."""
    return (total / count).astype(last.dtype) if _is_number(last) else last


def _add(total: Array, new: Array) -> Array:
    return total + new if _is_number(new) else new


def _is_number(a: Array) -> bool:
    return any(jnp.issubdtype(a.dtype, kind) for kind in (jnp.inexact, jnp.signedinteger))


def _is_first(state: OptimizerState, step: int | None) -> bool:
    """Reading the counter waits for the device, which `global_step_int` avoids."""
    return not np.any(np.asarray(state.step_counter)) if step is None else step == 0
