"""Chooses the most exact form of a posterior's curvature that fits a budget."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.errors import check_choice, here
from kfac_tags.blocks.layout import Layout
from kfac_tags.curvature import krylov
from kfac_tags.curvature.bayes.covariances import Eigenpairs, FittedCurvature
from kfac_tags.curvature.bayes.linearised import Linearised
from kfac_tags.curvature.operators import MAX_BASIS_BYTES, MOST_DECOMPOSED, check_rank
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.graph_matcher.facts import loss_inputs, value_shape
from kfac_tags.graph_matcher.flops import count_flops

# The budget of the default: the numbers that a posterior keeps, its rank, and the work of its fit.
MOST_ELEMENTS, MOST_RANK, MOST_FLOPS = 2**25, 512, 2e12
_FIRST_RANK = 32
_BLOCKS = 5  # of products, that Lanczos takes for a matrix whose rank it is given
_PASSES = 4  # a product's work, in forward passes


def check_method(method: str | None, rank: Any, mode: str | None, layout: Layout) -> None:
    """Raises unless these arguments of `laplace` fit each other and the model."""
    if method is not None:
        check_choice("method", method, ("dense", "low_rank", "kfac", "ekfac"))
    if (rank is None) == (method == "low_rank"):
        raise ValueError(f'`rank` and method="low_rank" ({here()}) go together. Pass both or none.')
    if method not in ("dense", "low_rank"):
        return
    if mode == "empirical":
        raise ValueError(
            f'method="{method}" ({here()}) takes the exact Gauss-Newton matrix. Leave out `mode`.'
        )
    n = layout.size
    if rank is not None:
        check_rank("rank", rank, n)
    needed = 4 * min(krylov.basis_size(rank or n), n) * n * layout.dtype.itemsize
    if needed > MAX_BASIS_BYTES:
        raise ValueError(
            f'method="{method}" ({here()}) needs {needed / 2**30:,.0f} GiB for {n:,} parameters, '
            f"and the limit is {MAX_BASIS_BYTES / 2**30:.0f} GiB. Pass a `subset`, a low `rank` "
            'with method="low_rank", or method="kfac".'
        )


def most_exact(
    model: Linearised, analysis: Analysis, count: Array, is_normal: bool
) -> tuple[str, int | None, FittedCurvature]:
    """The default method, its rank and its curvature, for `count` loss values in all.

    Eigenpairs are taken only if they leave nothing out. A truncated matrix would give the other
    directions the prior's variance, which is further from the truth than K-FAC is.
    """
    layout, ends = analysis.layout, loss_inputs(analysis.tags)
    if analysis.mode == "empirical" or isinstance(count, jax.core.Tracer):
        return "kfac", None, model.curvature("kfac", None)
    batches = float(count) / sum(math.prod(value_shape(tag)) for tag in analysis.tags)
    results = {var for node in analysis.path for var in node.outputs}
    work = _PASSES * batches * (count_flops(analysis.graph, results) + analysis.activations)
    products = MOST_FLOPS / max(work, 1)
    if layout.size <= min(MOST_DECOMPOSED, products):
        return "dense", None, model.curvature("dense", None)

    most = int(min(MOST_RANK, MOST_ELEMENTS / layout.size, products / _BLOCKS))
    rows = round(batches * sum(math.prod(var.stacked_shape) for var in ends))
    if 0 < rows <= most:
        return "low_rank", rows, model.curvature("low_rank", rows)
    # A regression on few inputs has a spectrum that falls to the rounding far sooner than that.
    rank = _FIRST_RANK
    while is_normal and rank <= most:
        pairs = model.curvature("low_rank", rank)
        assert isinstance(pairs, Eigenpairs)
        fall = pairs.values[-1] / pairs.values[0]
        rounding = max(4 * jnp.finfo(layout.dtype).eps, 1e-9)
        if fall < rounding:
            return "low_rank", rank, pairs
        # Even if the spectrum went on falling exponentially, it would need this rank.
        needed = rank * jnp.log(rounding) / jnp.log(fall)
        if not 0 < needed < most / 2:
            break
        rank = math.ceil(2 * needed)
    return "kfac", None, model.curvature("kfac", None)
