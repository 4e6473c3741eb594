"""K-FAC as an optax transformation."""

import collections
from typing import Any, NamedTuple

import chex
import jax
import optax

from kfac_tags._base.errors import check_key, here
from kfac_tags._base.flags import lenient
from kfac_tags.estimation.options import LossFunction
from kfac_tags.optim.preconditioner import Preconditioner
from kfac_tags.optim.rules import make_rule
from kfac_tags.optim.rules.base import LAYERS_DECAY
from kfac_tags.optim.schedules import Setting
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.subtrees import has_masked, on_real_parts

# `inject_hyperparams` makes the transformation anew for each update. It finds here what the one
# that ran `init` has compiled.
_INJECTED: collections.deque[tuple[Any, Preconditioner]] = collections.deque(maxlen=8)


class _Default(float):
    """A default that each rule may replace. `inject_hyperparams` exposes only a number."""


_RULES_OWN = _Default(LAYERS_DECAY)


class EmptyWithoutExampleParams(NamedTuple):
    """The state inside a mask, until the first update shows the shapes of the whole model.

    A wrapper that cannot let a state grow, such as `MultiSteps`, shows this name in its error.
    """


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
    decay: float = _RULES_OWN,
    factors: str | None = None,
    example_params: chex.ArrayTree | None = None,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by the inverse of the damped K-FAC matrix of `loss`.

    With a layer's factors `A` and `B`, and the ratio `π²` of their mean eigenvalues, its update
    `G` becomes

        (A + π √damping I)⁻¹ G (B + √damping / π I)⁻¹.

    With another `rule` it becomes that rule's direction in `Optimizer`, momentum included.

    Like optax's `scale_by_*`, it keeps the sign. Frozen parameters get zero updates. If the updates
    or the new factors are not finite, it returns NaN and keeps its state.

    Inside `masked` or `multi_transform`, `update` needs the whole model as `all_params=`, and the
    other parameters count as frozen. Inside `MultiSteps`, the layers' factors are those of the last
    mini-batch.

    Args:
        loss, rule, curvature_period, inverse_period, decay, factors, **options: as in `Optimizer`.
        example_batch: gives the shapes of a batch.
        damping: a number or an optax schedule. Only the orthogonal rule has a default.
        momentum: that of the orthogonal rule or of SPRING.
        example_params: gives the shapes of the whole model to an `init` that is inside a mask.
            Without it, the first update makes the state there.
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
    options |= options.pop("options", {})  # as `inject_hyperparams` passes them
    settings = Settings(
        momentum=momentum,
        damping=damping,
        curvature_period=curvature_period,
        inverse_period=inverse_period,
        decay=None if decay is _RULES_OWN else decay,
        factors=factors,
        takes_steps=False,
    )
    make_rule(rule, settings.checked(), options)
    check_key(key)
    fixed, arrays = settings.split()
    own, identity = Preconditioner(loss, rule, fixed, options), (loss, rule, fixed, options)

    def current() -> Preconditioner:
        alike = (known for of, known in _INJECTED if of == identity)
        return next(alike, own) if arrays and not own.shapes else own

    def first_state(params: Any, whole: Any) -> Any:
        if arrays:
            _INJECTED.appendleft((identity, own))
        return own.init(params, whole, example_batch, arrays, key)

    @lenient
    def init(params: Any) -> Any:
        if has_masked(params):
            if not jax.tree.leaves(params):
                return optax.EmptyState()
            if example_params is None:
                return EmptyWithoutExampleParams()
            return first_state(params, example_params)
        if jax.tree.leaves(params):
            return first_state(params, params)
        # `tree_map_params` asks which parts of a state are copies of the parameters. None is, and
        # one leaf says so of the whole where its structure is not known.
        shapes = current().shapes
        return shapes[0] if len(set(map(jax.tree.structure, shapes))) == 1 else 0

    @lenient
    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None or "batch" not in extra:
            raise TypeError(
                f"`scale_by_kfac` ({here()}) needs the parameters and the batch. Call "
                "`tx.update(grads, state, params, batch=batch)`, or with nnx "
                "`optimizer.update(model, grads, batch=batch)`. Where a trainer passes no batch, "
                "as flax's `TrainState` does not, use `kfac_tags.orthogonal`."
            )
        if not jax.tree.leaves(params):
            return updates, state
        whole = extra.get("all_params") if has_masked(params) else params
        if whole is None or has_masked(whole):
            raise TypeError(
                f"`scale_by_kfac` ({here()}) is inside a mask, and the loss needs the parameters "
                "that this hides. Call `tx.update(grads, state, params, batch=batch, "
                "all_params=params)`."
            )
        if isinstance(state, EmptyWithoutExampleParams):
            state = first_state(params, whole)
        return current().update(updates, state, params, whole, extra["batch"], arrays)

    return optax.GradientTransformationExtraArgs(*on_real_parts(init, update))
