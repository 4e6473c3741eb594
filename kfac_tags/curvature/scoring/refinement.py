"""Solves with the exact Gauss-Newton matrix, with EK-FAC as the preconditioner."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kfac_tags.blocks.layout import Leaves
from kfac_tags.curvature import krylov
from kfac_tags.curvature.block_operators import BlockOperator
from kfac_tags.curvature.exact import ExactOperator
from kfac_tags.curvature.operators import ravel_leaves
from kfac_tags.estimation.per_example.squares import Parts


@dataclasses.dataclass(frozen=True, eq=False)
class Refinement:
    """Conjugate gradients on the trained leaves alone. Each step reads all batches."""

    exact: ExactOperator
    tolerance: float | None
    max_steps: int

    def solve(
        self, gradient: Leaves, damping: Array, basis: BlockOperator, inverse: Parts
    ) -> Leaves:
        """`(exact + damping · I)⁻¹ gradient`. In `basis`, `inverse` approximates that matrix."""
        b, unravel = ravel_pytree(gradient)

        def product(x: Array) -> Array:
            return ravel_leaves(self.exact.times(jax.vmap(unravel)(x[None]))) + damping * x

        def precondition(x: Array) -> Array:
            return ravel_leaves(basis.with_values(inverse, unravel(x)))

        if not jnp.isfinite(b).all():
            return unravel(jnp.nan * b)
        limits = self.tolerance, self.max_steps
        remedy = "Raise `damping`, `max_steps` or `tolerance`."
        return unravel(krylov.conjugate_gradients(product, b, precondition, *limits, remedy))
