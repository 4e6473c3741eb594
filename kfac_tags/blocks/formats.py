"""Refuses a state or a saved curvature whose format this version does not know.

Outside `jit` the format can be read, and an unknown one raises. Inside, it is only known when the
program runs. A step is then skipped, and an operator gives NaN.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.errors import here
from kfac_tags.blocks.statistics import FORMAT, EstimatorState

T = TypeVar("T")


def check_format(number: Any) -> None:
    """Raises if `number` can be read, and is not this version's format."""
    if not isinstance(number, jax.core.Tracer) and np.any(np.asarray(number) != FORMAT):
        raise ValueError(
            f"The state or curvature at {here()} has format {np.max(np.asarray(number))}, and this "
            f"version of kfac_tags reads format {FORMAT}. Install the version that wrote it, or "
            "make a new one. Nothing was changed."
        )


def if_known(number: Any, tree: T) -> T:
    """`tree` under a known format. Under another it raises if it can, and else gives NaN."""
    check_format(number)
    if not isinstance(number, jax.core.Tracer):
        return tree
    return jax.tree.map(lambda a: jnp.where(number == FORMAT, a, jnp.nan), tree)


def is_usable(sums: EstimatorState) -> Array:
    """Whether `sums` has this version's format, or is all zeros and so has none yet."""
    return (sums.format == FORMAT) | ((sums.format == 0) & (sums.weight == 0))


class FormatGuard:
    """Checks the states that are passed to a compiled step.

    Reading an array waits for the device. So the state that the last step returned is not read,
    and a training loop runs ahead of the device as it would without the check.
    """

    def __init__(self) -> None:
        self._trusted: Any = None

    def check(self, sums: Any) -> None:
        """Raises if `sums` is known to have another format."""
        if not isinstance(sums, EstimatorState) or sums.format is self._trusted:
            return
        if any(not isinstance(a, jax.core.Tracer) and np.any(np.asarray(a)) for a in sums[:2]):
            check_format(sums.format)

    def trust(self, sums: EstimatorState) -> None:
        """Notes the result of a step whose state was checked."""
        if not isinstance(sums.format, jax.core.Tracer):
            self._trusted = sums.format
