"""Teaches folx's forward Laplacian that a tag is an identity. folx is never imported here."""

import sys
from typing import Any

from jax.extend import core


def _first(args: Any, kwargs: Any, sparsity_threshold: int) -> Any:
    # Values under a Laplacian feed no tagged loss, so the tag itself is not needed there.
    return args[0]


def introduce(primitive: core.Primitive) -> None:
    """Without this, folx warns at each tag and computes a full Hessian."""
    register = getattr(sys.modules.get("folx"), "register_function", None)
    if register is not None:
        register(primitive, _first)
