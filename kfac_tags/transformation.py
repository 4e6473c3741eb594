"""`orthogonal`, which joins the orthogonal rule's optax transformation with its report."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from kfac_tags._base import complex_leaves, paths
from kfac_tags._base.errors import here
from kfac_tags._base.flags import lenient
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.optim import subtrees
from kfac_tags.optim.controls import Controls, Groups, Multipliers
from kfac_tags.optim.orthogonal import arguments
from kfac_tags.optim.orthogonal.model import Model
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import roles_of
from kfac_tags.optim.orthogonal.transform import Transformation, fresh, steps_of
from kfac_tags.optim.schedules import Setting
from kfac_tags.optim.settings import Settings
from kfac_tags.report.holdings import Holdings, OptimizerReport
from kfac_tags.report.table import Report

_OPTIONS = (
    "has_aux",
    "frozen",
    "diagonal",
    "strict",
    "max_factor_size",
    "wide_factors",
    "axis_name",
)


@lenient
def orthogonal(
    function: Callable[..., Any],
    params: Any,
    *args: Any,
    total_steps: int | None = None,
    learning_rate: Setting | None = None,
    momentum: Setting | None = None,
    damping: Setting | None = None,
    weight_decay: Setting | None = None,
    decoupled_decay: Setting | None = None,
    no_decay: paths.Paths = (),
    rate_multipliers: Multipliers | None = None,
    pretrained: paths.Paths = None,
    curvature_period: int | None = None,
    inverse_period: int | None = None,
    decay: float | None = None,
    **options: Any,
) -> "OrthogonalTransformation":
    """An optimizer to use in place of `optax.adamw`, with its own learning rate and weight decay.

    It traces `function` once, and so knows which weights are hidden matrices. For each of those,
    with its momentum `X` and the inverse cube roots `L` and `R` of the running sums of `G Gᵀ` and
    `Gᵀ G` over its gradients `G`, of which the wider keeps only its diagonal, the core of the rule
    in docs/mathematics.md is:

        Z = L msign(L X R) R,    update = -learning_rate · (size · Z / rms(Z) + weight_decay · W)

    Embeddings, output layers and vectors take Adam's step. Weights that are trained already move
    at a rate that suits fine-tuning. The updates are those of `Optimizer(total_steps=)`. If the
    gradient is not finite, they are NaN and the state stays.

    Args:
        function: the loss or only the model, as `function(params, *args)`.
        params, *args: its arguments, which only give shapes and may be `jax.ShapeDtypeStruct`s.
            `init` takes `params` or any part of them, and the rest count as frozen.
        total_steps: the number of updates in the run, which sets all other defaults.
        learning_rate: the peak of the built-in schedule, or a schedule of your own. Its usual
            values are 30 to 100 times AdamW's.
        momentum, damping, weight_decay, decoupled_decay, no_decay, rate_multipliers, pretrained,
            curvature_period, inverse_period, decay: as in `Optimizer`.
        **options: `has_aux`, `frozen`, `diagonal`, `strict`, `max_factor_size`, `wide_factors`
            and `axis_name`; see docs/options.md.

    Returns:
        An optax transformation. Its `explain(params)` reports each parameter's role and rate.

    References:
        Jordan et al., Muon: An optimizer for hidden layers in neural networks, 2024. Gupta et al.,
        Shampoo: Preconditioned stochastic tensor optimization, 2018.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, kfac_tags as kt
        >>> model = lambda p, x: jnp.tanh(x @ p["w"]) @ p["head"]
        >>> loss = lambda p, x: ((model(p, x) - x) ** 2).mean()
        >>> params, x = {"w": jnp.eye(2), "head": jnp.zeros((2, 2))}, jnp.eye(2)
        >>> tx = kt.orthogonal(model, params, x, total_steps=100)
        >>> state = tx.init(params)
        >>> for _ in range(100):
        ...     updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{loss(params, x):.2f}")
        0.00
    """
    # `inject_hyperparams` passes all arguments by their names.
    args, options = options.pop("args", args), options.pop("options", {}) | options
    if unknown := set(options) - set(_OPTIONS):
        raise TypeError(
            f"`orthogonal` ({here()}) takes no keyword {unknown.pop()!r}. Beside those in its "
            f"signature, it takes {', '.join(_OPTIONS)}. Bind the function's own keywords with "
            "`functools.partial`."
        )
    settings = Settings(
        total_steps=total_steps,
        learning_rate=learning_rate,
        momentum=momentum,
        damping=damping,
        weight_decay=weight_decay,
        decoupled_decay=decoupled_decay,
        curvature_period=curvature_period,
        inverse_period=inverse_period,
        decay=decay,
    ).checked()
    controls, chosen = Controls(no_decay, rate_multipliers, pretrained), Options.of(options)
    settings, model = arguments.completed(settings), Model(function, params, args, chosen)
    groups = controls.groups(model.params)
    inner = Transformation(model, settings, groups, chosen.axis_name)
    made = OrthogonalTransformation(*subtrees.on_real_parts(inner.init, inner.update))
    made._explain = functools.partial(_explain, model, inner, settings, groups)
    return made


class OrthogonalTransformation(optax.GradientTransformationExtraArgs):
    """The result of `orthogonal`. Like `optax.adamw`, its `update` ignores further keywords."""

    _explain: Callable[[Any], Report]

    def explain(self, params: Any) -> Report:
        """The report of `Optimizer.explain`, for the `params` that `init` would get."""
        return self._explain(params)


@lenient
def _explain(
    model: Model, inner: Transformation, settings: Settings, groups: Groups, params: Any
) -> Report:
    params = complex_leaves.split(params)
    numbers, trained = inner.trained(params)
    analyser = model.analyser(trained)
    analysis = analyser(model.params, model.batch)
    shapes = jax.tree.leaves(model.params)
    given = dict(zip(numbers, jax.tree.leaves(params)))
    pace = Pace(roles_of(analysis), settings, groups)

    def step(params: Any, state: Any, batch: Any) -> Any:
        own = {i: a for i, a in enumerate(jax.tree.leaves(params)) if i in trained}
        gradient = Forward(analysis, params, batch).value_and_grad()[2]
        return steps_of(pace, analysis.options.axis_name, own, state, gradient)

    holdings = Holdings(
        pace.roles.hidden,
        "adam",
        *pace.reported([given.get(*leaf) for leaf in enumerate(shapes)]),
        jax.eval_shape(lambda: fresh(pace.roles, [shapes[i].dtype for i in trained])),
        step,
        analyser.fallbacks(analysis),
    )
    return OptimizerReport(analysis, model.params, model.batch, holdings)
