"""K-FAC as an optax transformation."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from kfac_tags._base import devices
from kfac_tags._base.errors import check_key, here
from kfac_tags._base.flags import lenient
from kfac_tags.blocks.formats import FormatGuard
from kfac_tags.blocks.statistics import check_state
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.batches import SplitBatch
from kfac_tags.estimation.forward import Leaves
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.signs import check_signs
from kfac_tags.optim import recipes
from kfac_tags.optim.observation import Evaluation, observe_factors
from kfac_tags.optim.rules import orthogonal
from kfac_tags.optim.rules.base import Damping, RuleState
from kfac_tags.optim.settings import Setting, check_setting, value_at
from kfac_tags.tracer.tracing import naming_non_arrays


def scale_by_kfac(
    loss: LossFunction,
    example_batch: chex.ArrayTree,
    *,
    key: chex.PRNGKey,
    rule: str = "natural",
    damping: Setting | None = None,
    momentum: Setting | None = None,
    curvature_period: int | None = None,
    inverse_period: int | None = None,
    decay: float = 0.8,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by the inverse of the damped K-FAC matrix of `loss`.

    With a layer's factors `A` and `B`, and the ratio `π²` of their mean eigenvalues, its update
    `G` becomes

        (A + π √damping I)⁻¹ G (B + √damping / π I)⁻¹.

    With `rule="orthogonal"` it becomes that rule's direction in `Optimizer`, momentum included.

    Like optax's `scale_by_*`, it keeps the sign. Frozen parameters get zero updates. So do all if
    the updates or the new factors are not finite, and the state then stays as it was.

    Args:
        loss, rule, curvature_period, inverse_period, decay, **options: as in `Optimizer`.
        example_batch: gives the shapes of a batch.
        damping: a number or an optax schedule. Only the orthogonal rule has a default.
        momentum: that of the orthogonal rule.
        key: draws the signs of the backward passes.

    Returns:
        A transformation that is called as `tx.update(grads, state, params, batch=batch)`.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 1.0).mean()
        >>> w, x = jnp.zeros(2), jnp.array([[1.0, 0.0], [0.0, 10.0]])
        >>> tx = kt.scale_by_kfac(loss, x, damping=0.0, key=jax.random.key(0))
        >>> updates, state = tx.update(jax.grad(loss)(w, x), tx.init(w), w, batch=x)
        >>> print((w - updates).round(3))
        [1.  0.1]
    """
    refreshing = recipes.Refreshing(curvature_period, inverse_period, decay)
    chosen = recipes.make_rule(rule, refreshing, momentum, options.get("mode"))
    if rule == "natural" and damping is None:
        raise ValueError(f"`scale_by_kfac` ({here()}) does not tune itself. Pass a `damping`.")
    if rule == "natural" and momentum is not None:
        raise ValueError(
            f"The natural rule of `scale_by_kfac` ({here()}) holds no momentum. Chain it with "
            "`optax.sgd(rate, momentum)`."
        )
    ridge = orthogonal.DAMPING if damping is None else damping
    check_setting("damping", ridge)
    check_setting("momentum", momentum, below=1)
    check_key(key)
    analyser, guard = Analyser(loss, Options.of(options)), FormatGuard()

    @lenient
    def init(params: Any) -> RuleState:
        if rule == "natural":
            check_signs(analyser, params, example_batch)
        return chosen.init(analyser.for_batch(params, example_batch), key)

    def precondition(grads: Leaves, state: Any, params: Any, batch: Any) -> Any:
        split = SplitBatch(analyser, params, batch)
        layout, trained = split.analysis.layout, {i: grads[i] for i in split.params}
        check_state(getattr(state, "sums", state), chosen.measured(split.analysis))
        devices.check_shared("The gradient", trained, split.devices.axes)
        value, due = value_at(ridge, state.steps, layout.dtype), chosen.due(state.steps)
        dampings = Damping(value, dict.fromkeys(layout.weights, value))

        observed = observe_factors(split, chosen.request(state, split, due), Evaluation(trained))
        state = chosen.refresh(state, observed, dampings, due)
        scaled, state = chosen.apply(state, observed, trained)

        updates = {
            i: jnp.where(observed.healthy, scaled.get(i, 0), jnp.zeros_like(a)).astype(a.dtype)
            for i, a in grads.items()
        }
        return updates, state, None

    compiled = jax.jit(devices.automatic(precondition, 2))

    @lenient
    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None or "batch" not in extra:
            raise TypeError(
                f"`scale_by_kfac` ({here()}) needs the parameters and the batch. Call "
                "`tx.update(grads, state, params, batch=batch)`."
            )
        guard.check(getattr(state, "sums", None))
        tree: Any = jax.tree.structure(params)
        leaves = tree.flatten_up_to(updates)
        floats = {
            i: a for i, a in enumerate(leaves) if jnp.issubdtype(jax.typeof(a).dtype, jnp.floating)
        }
        with naming_non_arrays(params, extra["batch"]):
            scaled, state, _ = compiled(floats, state, params, extra["batch"])
        guard.trust(state.sums)
        numbered = enumerate(jax.tree.leaves(params))
        return tree.unflatten(
            [scaled[i] if i in scaled else jnp.zeros_like(p) for i, p in numbered]
        ), state

    return optax.GradientTransformationExtraArgs(init, update)
