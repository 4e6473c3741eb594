"""Settings that change from step to step, and the steps at which periodic work is due."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.errors import check_number

Setting = float | Array | Callable[[Array], Any]  # a number or an optax schedule
Due = Array | bool  # a plain bool is known while tracing, and costs no branch
T = TypeVar("T")
_SETTLE = 8  # steps before a default period first doubles


def value_at(setting: Setting, count: Array, dtype: Any) -> Array:
    """The value of `setting` after `count` steps."""
    return jnp.asarray(setting(count) if callable(setting) else setting, dtype)


def check_setting(name: str, setting: Setting | None, below: float = math.inf) -> None:
    """Raises unless `setting` starts in [0, `below`)."""
    if setting is not None:
        wanted = "a number of at least 0" + (f" and below {below}" if below < math.inf else "")
        first = setting(jnp.zeros((), jnp.int32)) if callable(setting) else setting
        check_number(name, first, lambda x: 0 <= x < below, f"{wanted}, or a schedule of them")


def is_due(count: Array, period: int | None, longest: int) -> Due:
    """Whether work with this `period` falls on step `count`.

    Without a `period`, it doubles from 1 up to `longest`: early on, the curvature changes fast.
    """
    if isinstance(period, Array):
        return count % period.astype(count.dtype) == 0
    if period is not None:
        return period == 1 or count % int(period) == 0
    doublings = (count >= _SETTLE * 2 ** jnp.arange(longest.bit_length() - 1)).sum()
    return count % 2**doublings == 0


def when(due: Due, compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which traces only one branch if `due` is known."""
    if isinstance(due, bool):
        return compute() if due else otherwise()
    return lax.cond(due, compute, otherwise)
