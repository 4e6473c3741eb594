"""K-FAC as an optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_tags._base import devices
from kfac_tags._base.errors import here
from kfac_tags.blocks import statistics
from kfac_tags.curvature.estimator import check_state
from kfac_tags.estimation.analyser import Models
from kfac_tags.estimation.analysis import LossFunction, Options
from kfac_tags.estimation.batches import Found, Passes
from kfac_tags.estimation.forward import dot
from kfac_tags.optim.rules.natural import (
    Preconditioner,
    PreconditionerState,
    Setting,
    check_key,
    check_setting,
    value_at,
)


def scale_by_kfac(
    loss: LossFunction,
    example_batch: Any,
    *,
    damping: Setting,
    key: Array,
    curvature_period: int | None = None,
    inverse_period: int | None = None,
    decay: float = 0.8,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by the inverse of the damped K-FAC matrix of `loss`.

    Call it as `tx.update(grads, state, params, batch=batch)`. Like optax's `scale_by_*`, it keeps
    the sign. Frozen parameters get zero updates. So do all if something is not finite, and the
    state then stays as it was. The arguments are those of `Optimizer`.
    """
    if damping is None:
        raise ValueError(f"`scale_by_kfac` ({here()}) does not tune itself. Pass a `damping`.")
    check_setting("damping", damping)
    check_key(key)
    models = Models(loss, Options.of(options))
    preconditioner = Preconditioner(curvature_period, inverse_period, decay)

    def init(params: Any) -> PreconditionerState:
        return preconditioner.init(models.for_batch(params, example_batch).layout, key)

    def precondition(grads: dict[int, Array], state: Any, params: Any, batch: Any) -> Any:
        passes = Passes(models, params, batch)
        layout, trained = passes.model.layout, {i: grads[i] for i in passes.params}
        check_state(getattr(state, "sums", state), layout)
        devices.check_shared("The gradient", trained, passes.devices.axes)
        fine = jnp.isfinite(dot(trained, trained)) & jnp.isfinite(passes.loss(passes.params))
        ridge = value_at(damping, state.steps, layout.dtype)
        factors, inverses = preconditioner.due(state.steps)
        state, _, healthy = preconditioner.observe(
            state, passes, lambda _: Found(), lambda _: fine, factors
        )
        state = preconditioner.invert(state, lambda _: ridge, healthy, passes.devices, inverses)
        scaled = statistics.multiply(layout, state.inverse, trained)
        updates = {
            i: jnp.where(healthy, scaled.get(i, 0), jnp.zeros_like(a)).astype(a.dtype)
            for i, a in grads.items()
        }
        return updates, state, None

    compiled = jax.jit(devices.automatic(precondition, 2))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None or "batch" not in extra:
            raise TypeError(
                f"`scale_by_kfac` ({here()}) needs the parameters and the batch. Call "
                "`tx.update(grads, state, params, batch=batch)`."
            )
        tree: Any = jax.tree.structure(params)
        leaves = tree.flatten_up_to(updates)
        floats = {
            i: a for i, a in enumerate(leaves) if jnp.issubdtype(jax.typeof(a).dtype, jnp.floating)
        }
        scaled, state, _ = compiled(floats, state, params, extra["batch"])
        numbered = enumerate(jax.tree.leaves(params))
        return tree.unflatten(
            [scaled[i] if i in scaled else jnp.zeros_like(p) for i, p in numbered]
        ), state

    return optax.GradientTransformationExtraArgs(init, update)
