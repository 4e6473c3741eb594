"""Keeps the curvature and its damped inverse up to date. Both optimizers are built on it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags._base.errors import check_count, check_number, here
from kfac_tags.blocks import statistics
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.blocks.layout import Layout
from kfac_tags.blocks.statistics import Curvature, EstimatorState
from kfac_tags.estimation.batches import Found, Passes
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.measure import measure

Setting = float | Array | Callable[[Array], Any]  # a number or an optax schedule
Due = Array | bool
_SETTLE = 8  # steps before the default periods first double
_LONGEST_CURVATURE_PERIOD, _LONGEST_INVERSE_PERIOD = 8, 16


def value_at(setting: Setting, count: Array, dtype: Any) -> Array:
    return jnp.asarray(setting(count) if callable(setting) else setting, dtype)


def check_setting(name: str, setting: Setting | None, below: float = math.inf) -> None:
    """Raises unless `setting` starts in [0, `below`)."""
    if setting is not None:
        wanted = "a number of at least 0" + (f" and below {below}" if below < math.inf else "")
        first = setting(jnp.zeros((), jnp.int32)) if callable(setting) else setting
        check_number(name, first, lambda x: 0 <= x < below, f"{wanted}, or a schedule of them")


class PreconditionerState(NamedTuple):
    steps: Array  # the steps that were not skipped
    key: Array  # raw key data, which any checkpoint format can hold
    sums: EstimatorState
    inverse: Curvature


def when(due: Due, compute: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`lax.cond`, which traces only one branch if `due` is known."""
    if isinstance(due, bool):
        return compute() if due else otherwise()
    return lax.cond(due, compute, otherwise)


def _is_due(count: Array, period: int | None, longest: int) -> Array | bool:
    """Without a `period`, it doubles up to `longest`: early on, the curvature changes fast."""
    if period is not None:
        return period == 1 or count % int(period) == 0
    doublings = (count >= _SETTLE * 2 ** jnp.arange(longest.bit_length() - 1)).sum()
    return count % 2**doublings == 0


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    curvature_period: int | None
    inverse_period: int | None
    decay: float

    def __post_init__(self) -> None:
        for name in ("curvature_period", "inverse_period"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_number("decay", self.decay, lambda d: 0 <= d <= 1, "a number from 0 to 1")

    def init(self, layout: Layout, key: Array) -> PreconditionerState:
        sums = statistics.empty_state(layout)
        shapes = jax.eval_shape(statistics.estimate, sums)
        inverse = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        seed = jax.random.bits(key, (2,), jnp.uint32)
        return PreconditionerState(jnp.zeros((), jnp.int32), seed, sums, inverse)

    def due(self, count: Array, early: Array | bool = False) -> tuple[Due, Due]:
        """Whether the factors and the inverses are. `early` cuts the inverses' default period."""
        factors = _is_due(count, self.curvature_period, _LONGEST_CURVATURE_PERIOD)
        inverses = _is_due(count, self.inverse_period, _LONGEST_INVERSE_PERIOD)
        return factors, inverses | early if self.inverse_period is None else inverses

    def observe(
        self,
        state: PreconditionerState,
        passes: Passes,
        look: Callable[[Forward], Found],
        is_healthy: Callable[[Any], Array],
        due: Due,
    ) -> tuple[PreconditionerState, Found, Array]:
        """Calls `look`, and adds the batch to the sums if that is due, in the same forward pass.

        Also returns whether the factors are finite, and `is_healthy` of the means that it found.
        """
        if passes.kept is None:
            return self._observe(state, passes, look, is_healthy, due)
        # Outside the branches, `look` is compiled once.
        found = passes.over(lambda forward, _: look(forward))
        state, _, healthy = self._observe(
            state, passes, lambda _: Found(), lambda _: is_healthy(found.means), due
        )
        return state, found, healthy

    def _observe(
        self,
        state: PreconditionerState,
        passes: Passes,
        look: Callable[[Forward], Found],
        is_healthy: Callable[[Any], Array],
        due: Due,
    ) -> tuple[PreconditionerState, Found, Array]:
        def look_and_measure(forward: Forward, part: Array | int) -> Found:
            key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
            sums = measure(forward, jax.random.fold_in(key, state.steps * passes.count + part))
            return look(forward)._replace(sums=sums)

        def add() -> tuple[EstimatorState, Found, Array]:
            found = passes.over(look_and_measure)
            keep = is_healthy(found.means) & statistics.is_finite(found.sums)
            sums = statistics.accumulate(state.sums, found.sums, self.decay, keep)
            return passes.devices.replicate(sums), found._replace(sums=None), keep

        def leave() -> tuple[EstimatorState, Found, Array]:
            found = passes.over(lambda forward, _: look(forward))
            return state.sums, found, is_healthy(found.means)

        sums, found, healthy = when(due, add, leave)
        return state._replace(sums=sums), found, healthy

    def invert(
        self,
        state: PreconditionerState,
        damping_of: Callable[[str], Array],
        healthy: Array,
        devices: Devices,
        due: Due,
    ) -> PreconditionerState:
        """Renews the inverses if that is due, and counts the step."""

        def renew() -> Curvature:
            return damped_inverse(statistics.estimate(state.sums), damping_of, devices)

        inverse = when(due is not False and healthy & due, renew, lambda: state.inverse)
        return state._replace(steps=state.steps + healthy, inverse=devices.replicate(inverse))


def check_key(key: Any) -> None:
    if not hasattr(key, "dtype") or not (
        jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.dtype == jnp.uint32
    ):
        raise TypeError(f"key={key!r} ({here()}) is no PRNG key. Pass `jax.random.key(seed)`.")
