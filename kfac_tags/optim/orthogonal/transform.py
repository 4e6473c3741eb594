"""The orthogonal rule as a plain optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_tags._base import devices, meshes, paths, propagation
from kfac_tags._base.errors import here
from kfac_tags._base.flags import lenient
from kfac_tags.blocks.checks import check_shapes, sums_for
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.placement import made_beside
from kfac_tags.estimation.options import Options
from kfac_tags.optim import subtrees
from kfac_tags.optim.controls import Controls, Groups, Multipliers
from kfac_tags.optim.orthogonal.model import Model
from kfac_tags.optim.orthogonal.pace import Pace
from kfac_tags.optim.orthogonal.roles import Roles
from kfac_tags.optim.orthogonal.update import MOMENTS, OrthogonalState, OrthogonalUpdate
from kfac_tags.optim.rules.orthogonal import Orthogonal
from kfac_tags.optim.schedules import Setting
from kfac_tags.optim.settings import Settings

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
) -> optax.GradientTransformation:
    """An optimizer to use in place of `optax.adamw`, with its own learning rate and weight decay.

    It traces `function` once, and so knows which weights are hidden matrices. For each of those,
    with its momentum `X` and the inverse fourth roots `L` and `R` of the running sums of `G Gᵀ` and
    `Gᵀ G` over its gradients `G`, the core of the rule in docs/tuning.md is:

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
            and `axis_name`; see docs/api.md.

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
    rule = Orthogonal.of(settings, {})
    model = Model(function, params, args, rule, chosen)
    made = _Transformation(model, rule.settings, controls.groups(model.params), chosen.axis_name)
    return optax.GradientTransformation(*subtrees.on_real_parts(made.init, made.update))


class _Transformation:
    """Translates between optax's trees and the numbered leaves of a layout.

    Its state is the rule's, with the moments in trees like the parameters. flax and
    `optax.tree_map_params` then shard those as they shard Adam's.
    """

    def __init__(
        self, model: Model, settings: Settings, groups: Groups, axis_name: devices.AxisName
    ) -> None:
        self._model, self._settings, self._groups = model, settings, groups
        self._axis_name = axis_name

    def _trained(self, params: Any) -> tuple[list[int | None], frozenset[int]]:
        """The number of each leaf of `params`, and the numbers of those that are trained."""
        numbers, shapes = subtrees.locate(params, self._model.params), jax.tree.leaves(params)
        real = (i for i, a in zip(numbers, shapes) if i is not None and subtrees.is_real(a))
        sizes = [a.size for a in jax.tree.leaves(self._model.params)]
        return numbers, frozenset(i for i in real if sizes[i]) - self._model.frozen

    @lenient
    def init(self, params: Any) -> OrthogonalState:
        numbers, trained = self._trained(params)
        states = self._model.findings.states
        if numbers and not trained and not subtrees.has_masked(params):
            raise ValueError(
                f"`orthogonal` ({here()}) has no parameter to train. Pass floating-point arrays to "
                "`init`, and leave some of them unfrozen."
            )
        if not trained:
            # Either a mask hides all leaves, or `tree_map_params` asks where they go in a state.
            # One leaf stands for each other field, if the structure of that is not known.
            blank = OrthogonalState._make(jnp.zeros(()) for _ in OrthogonalState._fields)
            is_asked = not numbers and not subtrees.has_masked(params)
            known = next(iter(states.values())) if is_asked and len(states) == 1 else blank
            if not any(state.residuals for state in states.values()):
                known = known._replace(residuals={})
            nothing = jax.tree.map(lambda _: optax.MaskedNode(), params)
            return known._replace(**dict.fromkeys(_moments(known), nothing))
        roles, (leaves, tree) = self._model.roles(trained), jax.tree.flatten(params)
        own, names = dict(zip(numbers, leaves)), roles.layout.names
        dtypes = [own[i].dtype for i in trained]
        make = functools.partial(
            OrthogonalUpdate(roles, self._settings).init, jax.random.key(0), dtypes
        )
        state = made_beside([own.get(i, 0) for i in range(len(names))], roles.layout, make)
        states[trained] = jax.tree.map(lambda _: 0, state)

        def as_tree(moments: dict[str, Array]) -> Any:
            found = roles.layout.numbered(moments)
            placed = (found[i] if i in trained else optax.MaskedNode() for i in numbers)
            return jax.tree.unflatten(tree, placed)

        return state._replace(**{name: as_tree(getattr(state, name)) for name in _moments(state)})

    @lenient
    def update(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, OrthogonalState]:
        if params is None:
            raise TypeError(
                f"`orthogonal` ({here()}) needs the parameters, as `optax.adamw` does. Call "
                "`tx.update(grads, state, params)`."
            )
        numbers, trained = self._trained(params)
        if not trained:
            return subtrees.updates_like(params, updates, numbers, {}), state
        tree: Any
        leaves, tree = jax.tree.flatten(params)
        roles, given = self._model.roles(trained), dict(zip(numbers, tree.flatten_up_to(updates)))
        check_shapes(getattr(state, "sums", state), sums_for(roles.hidden))
        own = {i: a for i, a in zip(numbers, leaves) if i is not None and i in trained}
        names = [roles.layout.names[i] for i in own]
        flat: dict[str, Any] = {
            name: jax.tree.flatten(getattr(state, name)) for name in _moments(state)
        }
        check_shapes(flat[MOMENTS[0]][0], list(own.values()))
        named = state._replace(**{k: dict(zip(names, arrays)) for k, (arrays, _) in flat.items()})
        grads = {i: jnp.zeros_like(own[i]) if given[i] is None else given[i] for i in own}

        steps, new = self._compiled(trained, roles)(own, named, grads)
        trees = {k: of.unflatten(map(getattr(new, k).get, names)) for k, (_, of) in flat.items()}
        return subtrees.updates_like(params, updates, numbers, steps), new._replace(**trees)

    def _compiled(self, trained: frozenset[int], roles: Roles) -> Callable[..., Any]:
        """`_update`, compiled once for all values of the settings that are arrays."""
        leaves, tree = jax.tree.flatten((self._settings, self._groups))
        arrays = {i: a for i, a in enumerate(leaves) if hasattr(a, "shape")}
        fixed = tuple(None if i in arrays else a for i, a in enumerate(leaves))
        known, axis_name = self._model.findings.compiled, self._axis_name

        def update(arrays: dict[int, Array], *operands: Any) -> Any:
            given = (arrays.get(*leaf) for leaf in enumerate(fixed))
            pace = Pace(roles, *jax.tree.unflatten(tree, given))
            bound = functools.partial(_update, pace, axis_name)
            return meshes.automatic(bound, 2)(*operands)[:2]

        return functools.partial(known.setdefault((trained, tree, fixed), jax.jit(update)), arrays)


def _moments(state: OrthogonalState) -> list[str]:
    """The fields of `state` that are like the parameters. Most states have no residuals."""
    return [name for name in MOMENTS if jax.tree.leaves(getattr(state, name))]


def _update(
    pace: Pace, axis_name: devices.AxisName, params: Leaves, state: OrthogonalState, grads: Leaves
) -> tuple[Leaves, OrthogonalState, None]:
    updater = OrthogonalUpdate(pace.roles, pace.settings)
    sharing = devices.Devices.of(axis_name, params, ())
    fresh = functools.partial(updater.init, jax.random.key(0), [a.dtype for a in params.values()])
    check_shapes(state, jax.eval_shape(fresh))
    devices.check_shared("The gradient", grads, sharing.axes)

    def placed(leaves: Leaves) -> Leaves:
        return leaves if sharing.mesh is None else propagation.sharded_like(leaves, params)

    direction, new = updater.update(placed(grads), state, params, sharing)
    steps, new = pace.steps(placed(direction), params, state, new)
    steps = {i: jnp.where(new.steps > state.steps, a, jnp.nan) for i, a in steps.items()}
    return {i: a.astype(grads[i].dtype) for i, a in steps.items()}, new, None
