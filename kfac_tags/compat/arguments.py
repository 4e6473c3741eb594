"""Which arguments of kfac-jax's optimizer are honoured, which change nothing, and which raise."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from kfac_tags._base.errors import check_choice, check_count, check_number, here
from kfac_tags.tracer.calls.signatures import parameters

Schedule = Callable[..., Any]
MODES = {
    **dict.fromkeys(("fisher_gradients", "fisher_curvature_prop", "ggn_curvature_prop"), "sampled"),
    **dict.fromkeys(("fisher_exact", "ggn_exact"), "exact"),
    "fisher_empirical": "empirical",
}
# These steer the adaptive damping, which raises, or say how the work is done.
_WITHOUT_EFFECT = {
    *("min_damping", "max_damping", "damping_adaptation_interval", "damping_adaptation_decay"),
    *("damping_lower_threshold", "damping_upper_threshold", "include_damping_in_quad_change"),
    *("always_use_exact_qmodel_for_damping_adjustment", "should_vmap_estimator_samples"),
    *("distributed_precon_apply", "distributed_inverses", "debug", "layer_tag_to_block_ctor"),
    *("forbid_setting_attributes_after_finalize", "modifiable_attribute_exceptions"),
    "reject_damping_increase_factor",
}
_TUNES = "`kfac_tags.Optimizer` tunes the step size, the momentum and the damping itself."
_CHOOSES = "`kfac_tags.Optimizer` takes `diagonal=` and `frozen=` to choose the blocks."
# The one value that is supported, and the way round.
_FIXED: dict[str, tuple[Any, str]] = {
    "use_adaptive_learning_rate": (False, _TUNES),
    "use_adaptive_momentum": (False, _TUNES),
    "use_adaptive_damping": (False, _TUNES),
    "initial_damping": (None, "Pass `damping` to `step`."),
    "use_automatic_registration": (True, _CHOOSES),
    "patterns_to_skip": ((), _CHOOSES),
    "custom_estimator_ctor": (None, "Use `kfac_tags.register_layer` for a layer of your own."),
    "use_exact_inverses": (False, "The operators of `kfac_tags.kfac` have exact inverses."),
    "num_estimator_samples": (1, 'Use estimation_mode="fisher_exact" for less noise.'),
    "norm_to_scale_identity_weight_per_block": (None, "All blocks share one damping."),
    "regularized_parameters_path_exclusions": ("", "`l2_reg` applies to all parameters."),
    "value_func_for_estimator": (None, "Tag the loss in the function that is differentiated."),
    "use_initial_damping_calibration": (False, _TUNES),
    "use_step_rejection": (False, _TUNES),
    "precon_damping_schedule": (None, "Use `precon_damping_mult`."),
    "precon_power": (-1.0, "The preconditioner is the inverse."),
    "include_per_param_norms_in_stats": (False, "Compute them from the parameters."),
    "include_registered_loss_in_stats": (False, "Return that loss in `aux`."),
}


def leading_size(batch: Any) -> int | None:
    """The length of the first array of `batch`, which kfac-jax takes for the batch size."""
    return next((a.shape[0] for a in jax.tree.leaves(batch)[:1] if a.shape), None)


def counts_data(schedule: Schedule | None) -> bool:
    """Whether `schedule` also takes the number of examples so far."""
    return schedule is not None and any(p.name == "data_seen" for p in parameters(schedule))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments that are honoured, with kfac-jax's names and defaults."""

    l2_reg: Any
    value_func_has_aux: bool
    value_func_has_state: bool
    value_func_has_rng: bool
    learning_rate_schedule: Schedule | None = None
    momentum_schedule: Schedule | None = None
    damping_schedule: Schedule | None = None
    precon_damping_mult: float = 1.0
    norm_constraint: Any = None
    num_burnin_steps: int = 10
    estimation_mode: str | None = None
    curvature_ema: float = 0.95
    curvature_update_period: int = 1
    inverse_update_period: int = 5
    register_only_generic: bool = False
    batch_process_func: Callable[[Any], Any] | None = None
    batch_size_extractor: Callable[[Any], int | None] = leading_size
    multi_device: bool = False
    pmap_axis_name: str = "kfac_axis"
    include_norms_in_stats: bool = False
    invalid_metric_value: Any = math.nan

    def __post_init__(self) -> None:
        if self.estimation_mode is not None:
            check_choice("estimation_mode", self.estimation_mode, MODES)
        check_count("curvature_update_period", self.curvature_update_period)
        check_count("inverse_update_period", self.inverse_update_period)
        check_number("curvature_ema", self.curvature_ema, lambda d: 0 <= d <= 1, "0 to 1")
        for name in ("l2_reg", "num_burnin_steps", "norm_constraint", "precon_damping_mult"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, lambda x: 0 <= x <= math.inf, "a number of at least 0")

    @property
    def schedules(self) -> dict[str, Schedule | None]:
        """By the name of the setting."""
        return {n: getattr(self, f"{n}_schedule") for n in ("learning_rate", "momentum", "damping")}

    @classmethod
    def of(cls, auto_register_kwargs: Any = None, **given: Any) -> "Arguments":
        """Raises for an argument that would change the result, and is not supported."""
        for name in set(auto_register_kwargs or ()) - {"graph_patterns"}:
            raise _unsupported(f"auto_register_kwargs[{name!r}]", _CHOOSES)
        honoured = {field.name for field in dataclasses.fields(cls)}
        for name in given.keys() - honoured - _WITHOUT_EFFECT:
            if name not in _FIXED:
                raise TypeError(
                    f"`kfac_jax.Optimizer` ({here()}) got the argument `{name}`, which "
                    "`kfac_tags.compat` does not know. docs/from-kfac-jax.md lists those it does."
                )
            value, (supported, remedy) = given[name], _FIXED[name]
            if (tuple(value) if isinstance(value, list) else value) != supported:
                raise _unsupported(f"{name}={value!r}", remedy)
        return cls(**{name: value for name, value in given.items() if name in honoured})


def _unsupported(argument: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(
        f"`{argument}` ({here()}) is not supported by `kfac_tags.compat`. Leave it out. {remedy}"
    )
