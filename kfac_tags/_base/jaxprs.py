"""Evaluates a jaxpr with a rule of the caller's for each equation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core, source_info_util

from kfac_tags._base import versions

Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]  # gives the results from the operands


def evaluate(closed: Any, rule: Rule, *args: Any) -> list[Any]:
    """The results of a jaxpr. What `rule` computes keeps the user's lines and named scopes."""
    jaxpr, consts = versions.unpack(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        value = atom.val if isinstance(atom, core.Literal) else env[atom]
        # JAX's own subclass of NumPy's array may name the mesh that it was traced under.
        return np.asarray(value) if isinstance(value, np.ndarray) else value

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            env.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.outvars))


def bind(eqn: core.JaxprEqn, params: dict[str, Any], *args: Any) -> list[Any]:
    """The results of the primitive of `eqn`, with these parameters and operands."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return list(out) if eqn.primitive.multiple_results else [out]
