"""`Optimizer`, which joins the steps of `optim/` with the reports of `report/`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes, paths
from kfac_tags._base.errors import check_key, describe, here
from kfac_tags._base.flags import lenient_methods
from kfac_tags.blocks.layout import Leaves
from kfac_tags.blocks.placement import made_beside
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes.checks import check_signs
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.optim.adaptive import tuning
from kfac_tags.optim.controls import Controls, Multipliers
from kfac_tags.optim.rules import make_rule
from kfac_tags.optim.rules.base import check_state
from kfac_tags.optim.schedules import Setting
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import OptimizerState, Outcome, Stats
from kfac_tags.report.holdings import Holdings, OptimizerReport, reported_rates
from kfac_tags.report.table import Report
from kfac_tags.tracer.calls import explicit
from kfac_tags.tracer.calls.arguments import PackedLoss, unpack
from kfac_tags.tracer.calls.signatures import lacks
from kfac_tags.tracer.tracing import naming_non_arrays


@lenient_methods
class Optimizer:
    """K-FAC for `loss(params, *args, **kwargs)`, with one of three update rules.

    With `total_steps`, it is the orthogonal rule under its own schedule, which suits mini-batches.
    With a layer's momentum `X`, and the inverse cube roots `L` and `R` of its factors, its
    core is:

        Z = L msign(L X R) R,    δ = -learning_rate · Z / rms(Z) / √fan_in

    Without, it is the natural rule, which tunes itself and suits full and large batches. With the
    K-FAC matrix `P` under factored Tikhonov damping:

        δ = -learning_rate · P⁻¹ g + momentum · δ_last

    `rule="spring"` is exact on the batch, which suits wavefunctions and least-squares fits.
    With the samples' gradients as the rows of `O`, and the loss's gradient `Oᵀε`:

        φ = momentum · φ + Oᵀ (O Oᵀ + damping · I)⁻¹ (ε - momentum · O φ),    δ = -learning_rate · φ

    A step is a pure function, which may be jitted or scanned.

    Args:
        loss: a function of the parameters and any further arguments, which returns a scalar.
        total_steps: the length of the run. The rate warms up, and falls to zero at the last step.
            Any further steps are small.
        rule: "natural", "orthogonal" or "spring", in place of the one that `total_steps` implies.
        learning_rate, momentum, damping: a number, an optax schedule, or None. The natural rule
            tunes those that are None on a loss, SPRING also on a density, and the orthogonal rule
            has defaults. With `total_steps`, a number as `learning_rate` is the peak of the
            built-in schedule.
        curvature_period, inverse_period: steps between new factors and between new inverses.
            With None, the rule chooses them.
        norm_constraint: the largest `δᵀPδ` of a natural step, before momentum is added, or the
            largest `δᵀδ` of a SPRING step.
        weight_decay: under the orthogonal rule, the `λ` of the hidden layers, which have one by
            default with `total_steps`. As in AdamW, a step takes away `learning_rate · λ · params`.
            The natural rule adds `weight_decay / 2 * |params|²` to its objective instead, but not
            to `stats.loss`.
        decoupled_decay: a number or a schedule, as the `λ` of all parameters under any rule.
        no_decay: the paths of the parameters that both kinds of weight decay leave alone.
        rate_multipliers: a dict from paths to numbers or schedules, which multiply the steps and
            the decoupled decay of those parameters. Where several apply, their product does.
        pretrained: True, False, or the paths of the parameters that are trained already. The
            orthogonal rule moves those no faster than suits fine-tuning. By default it finds them
            from their values at the first step.
        decay: what is left of the older batches' weight after each update of the factors. By
            default it is 0.95 or more for the gradient's factors, and 0.8 for the layers'.
        factors: where the orthogonal rule's factors come from. "gradient" takes `G Gᵀ` and `Gᵀ G`
            of each layer's gradient. "layers" takes K-FAC's, on a few examples. The default is
            "gradient", unless `mode`, `sharing` or `keep_zero_rows` says how to measure layers.
        donate: let `step` reuse the memory of `params` and `state`, which are then lost.
        **options: `has_aux`, `mode`, `frozen` and others; see docs/options.md.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015. Jordan et al., Muon: An optimizer for hidden layers in neural networks,
        2024. Goldshlager et al., A Kaczmarz-inspired approach to accelerate the optimization of
        neural network wavefunctions, 2024.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: ((x @ w - 1) ** 2).mean()
        >>> w, x = jnp.zeros(2), jnp.array([[1.0, 0.0], [0.0, 10.0]])
        >>> opt = kt.Optimizer(loss)
        >>> state = opt.init(w, x, key=jax.random.key(0))
        >>> for _ in range(50):
        ...     w, state, stats = opt.step(w, state, x)
        >>> print(f"{w[0]:.2f} {w[1]:.2f}")
        1.00 0.10
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        *,
        total_steps: int | None = None,
        rule: str | None = None,
        learning_rate: Setting | None = None,
        momentum: Setting | None = None,
        damping: Setting | None = None,
        curvature_period: int | None = None,
        inverse_period: int | None = None,
        norm_constraint: Setting | None = None,
        weight_decay: float | None = None,
        decoupled_decay: Setting | None = None,
        no_decay: paths.Paths = (),
        rate_multipliers: Multipliers | None = None,
        pretrained: paths.Paths = None,
        decay: float | None = None,
        factors: str | None = None,
        donate: bool = False,
        **options: Any,
    ) -> None:
        settings = Settings(
            total_steps=total_steps,
            learning_rate=learning_rate,
            momentum=momentum,
            damping=damping,
            norm_constraint=norm_constraint,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            curvature_period=curvature_period,
            inverse_period=inverse_period,
            decay=decay,
            factors=factors,
        ).checked()
        if rule is None:
            rule = "natural" if total_steps is None else "orthogonal"
        self._rule = make_rule(rule, settings, options)
        if pretrained is not None and rule != "orthogonal":
            raise ValueError(
                f"`pretrained` ({here()}) is an argument of the orthogonal rule. Leave it out, or "
                "pass `total_steps`."
            )
        self._controls = Controls(no_decay, rate_multipliers, pretrained)
        chosen = Options.of(options)
        self._loss = PackedLoss(loss, chosen.axis_name, runs_alone=True)
        self._analyser = self._rule.needs.analyser(self._loss, chosen)
        # A report takes no step, so the loss may change its variables there.
        self._explainer = self._rule.needs.analyser(PackedLoss(loss, chosen.axis_name), chosen)
        self._compiled = jax.jit(
            self._step_unfrozen, static_argnums=0, donate_argnums=(1, 2) if donate else ()
        )
        self._frozen: dict[Any, set[int]] = {}  # by the tree of the parameters

    def init(self, params: Any, *args: Any, key: chex.PRNGKey, **kwargs: Any) -> OptimizerState:
        """The state before the first step. The loss's other arguments only give shapes.

        A loss that needs an argument called `key` gets this one.
        """
        check_key(key)
        params, batch = self._pack(self._analyser, params, args, kwargs, key)
        analysis = self._analyser.for_batch(params, batch)
        if not analysis.params:
            raise ValueError(
                f"{describe(analysis.loss)} has no parameter to train. Pass floating-point arrays "
                "as `params`, and leave some of them unfrozen."
            )
        self._controls.groups(params)
        if self._rule.needs.curvature:
            check_signs(self._analyser, params, batch)
        empty = functools.partial(self._empty_state, analysis)
        return made_beside(params, analysis.layout, empty, key)

    def explain(self, params: Any, *args: Any, **kwargs: Any) -> Report:
        """The report of `kfac_tags.explain`, with what this optimizer holds and does.

        Each entry has the factors that the state keeps, the parameter's `role`, and the largest
        learning `rate` that it gets in the run. That is None if the rate tunes itself. Given only
        shapes, the rates are those of fresh weights. The model is not run.
        """
        key = jax.random.key(0)
        values, batch = self._pack(self._explainer, params, args, kwargs, key)
        part = self._explainer.first_part(values, batch)
        params, batch = meshes.without_shardings((values, part))
        analysis = self._explainer(params, batch)
        holdings = Holdings(
            self._rule.needs.factors(analysis),
            self._rule.needs.otherwise,
            *reported_rates(self._rule, analysis, self._controls.groups(values), values),
            jax.eval_shape(functools.partial(self._empty_state, analysis), key),
            functools.partial(self._step, self._explainer),
            self._explainer.fallbacks(analysis),
        )
        return OptimizerReport(analysis, params, batch, holdings)

    def _pack(
        self, analyser: Analyser, params: Any, args: Any, kwargs: dict[str, Any], key: Array
    ) -> tuple[Any, Any]:
        if lacks(self._loss.__wrapped__, "key", 1 + len(args) + ("batch" in kwargs)):
            kwargs = kwargs | {"key": key}
        return analyser.loss.pack(params, args, kwargs)

    def _empty_state(self, analysis: Analysis, key: Array) -> OptimizerState:
        layout, histories = (
            analysis.layout,
            self._rule.needs.histories(self._rule.settings, analysis),
        )

        def zeros(is_kept: bool) -> dict[str, Array]:
            leaves = analysis.params if is_kept else ()
            return layout.named({i: jnp.zeros(layout.shapes[i], layout.dtype) for i in leaves})

        return OptimizerState(
            self._rule.init(analysis, key),
            tuning.init(layout.dtype),
            *map(zeros, histories),
        )

    def step(
        self, params: Any, state: OptimizerState, *args: Any, **kwargs: Any
    ) -> tuple[Any, OptimizerState, Stats]:
        """The parameters and the state after one step on the loss, and what the step saw."""
        packed, batch = self._loss.with_static_leaves(params, args, kwargs)
        leaves, tree = jax.tree.flatten(packed)
        if tree not in self._frozen:
            self._frozen[tree] = paths.select("frozen", self._analyser.options.frozen, packed)
        # Frozen leaves are no results of the compiled step, which would copy or donate them.
        unfrozen = dict(enumerate(leaves))
        with naming_non_arrays(packed, batch):
            frozen = {i: jnp.asarray(unfrozen.pop(i)) for i in self._frozen[tree]}
            unfrozen, state, stats = self._compiled(tree, unfrozen, state, frozen, batch)
        moved = _joined(tree, unfrozen | frozen)
        return moved if packed is params else unpack(moved), state, stats

    def _step_unfrozen(
        self, tree: Any, unfrozen: Leaves, state: OptimizerState, frozen: Leaves, batch: Any
    ) -> Any:
        def step(unfrozen: Leaves, state: OptimizerState, frozen: Leaves, batch: Any) -> Any:
            moved, state, stats = self._step(
                self._analyser, _joined(tree, unfrozen | frozen), state, batch
            )
            return {i: moved.get(i, a) for i, a in unfrozen.items()}, state, stats

        # Reading every leaf's type is slow, so it is done once for each trace, not at each step.
        batch = explicit.with_shardings(_joined(tree, unfrozen | frozen), batch)
        return meshes.automatic(step, 2)(unfrozen, state, frozen, batch)

    def _step(self, analyser: Analyser, params: Any, state: OptimizerState, batch: Any) -> Outcome:
        split = SplitBatch(analyser, params, batch)
        kept = self._rule.needs.histories(self._rule.settings, split.analysis)
        if not isinstance(state, OptimizerState) or tuple(map(bool, state[2:])) != kept:
            raise ValueError(
                f"The state at {here()} was not made by this optimizer, or by one with the same "
                "rule and settings. Call `step(params, state, batch)` with one from `init`. "
                "`adopt(old, new)` carries over what fits."
            )
        check_state(self._rule, state.preconditioner, split.analysis)
        return self._rule.update(split, self._controls.groups(params), state)


def _joined(tree: Any, leaves: Leaves) -> Any:
    return tree.unflatten([leaves[i] for i in range(len(leaves))])
