"""The library's errors and warnings, and how they find the user's line."""

import functools
import inspect
import math
import os
import sysconfig
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<frozen")


class NoLossError(ValueError):
    """The function has no loss that gives the curvature which was asked for."""


class FallbackError(ValueError):
    """Under `strict=True`, a parameter got no structured block."""


class FallbackWarning(UserWarning):
    """A parameter got no structured block."""


class ConvergenceWarning(UserWarning):
    """An iterative method stopped before it reached its tolerance."""


def user_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """`file:line` of the first of `frames` that is outside Python and installed packages."""
    for file, line in frames:
        if not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file):
            return f"{os.path.basename(file)}:{line}"
    return None


def _stack() -> list[tuple[str, int]]:
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        generated = (code.co_filename, code.co_name) == ("<string>", "__init__")  # by a dataclass
        frames.append((__file__ if generated else code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def here() -> str:
    """The user's line that led to the current call."""
    return user_line(_stack()) or "unknown line"


def warn(warning: Warning) -> None:
    """Issues `warning` from the user's line."""
    level = next((i for i, frame in enumerate(_stack()) if user_line([frame])), 1)
    warnings.warn(warning, stacklevel=level)


def describe(function: Callable[..., Any]) -> str:
    """A function's name and place, as in "`loss` (train.py:41)"."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    place = user_line([(code.co_filename, code.co_firstlineno)]) if code else None
    return f"`{name}` ({place or here()})"


def check_loss(loss: Any) -> None:
    """Raises unless the argument `loss` can be called."""
    if not callable(loss):
        raise TypeError(f"The loss at {here()} is not a function. Pass `loss(params, batch)`.")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Raises unless the argument `name` is one of `choices`."""
    choices = tuple(choices)
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} ({here()}) is not known. Use one of {listed}.")


def check_number(name: str, value: Any, valid: Callable[[float], bool], wanted: str) -> None:
    """Raises unless the argument `name` is `valid`. A traced value cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    try:
        fine = not isinstance(value, str) and valid(float(value))
    except (TypeError, ValueError, OverflowError):
        fine = False
    if not fine:
        raise ValueError(f"{name}={value!r} ({here()}) is not valid. Pass {wanted}.")


def check_count(name: str, value: Any, most: float = 2**31 - 1) -> None:
    """Raises unless the argument `name` is a positive whole number. Counters have 32 bits."""
    wanted = "a whole number of at least 1" + (f" and at most {most:,}" if most < math.inf else "")
    check_number(name, value, lambda n: 1 <= n <= most and n % 1 == 0, wanted)


def check_key(key: Any) -> None:
    """Raises unless the argument `key` is a PRNG key, typed or raw."""
    if not hasattr(key, "dtype") or not (
        jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.dtype == jnp.uint32
    ):
        raise TypeError(f"key={key!r} ({here()}) is no PRNG key. Pass `jax.random.key(seed)`.")
