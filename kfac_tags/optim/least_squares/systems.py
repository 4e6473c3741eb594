"""Chooses how to find the `φ` that minimises `‖O φ - ε‖² + λ ‖φ - u‖²`."""

import math
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.per_example.jacobian import count_rows
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.kernels import solvers
from kfac_tags.optim.least_squares.among_parameters import AmongParameters
from kfac_tags.optim.least_squares.among_samples import AmongSamples
from kfac_tags.optim.least_squares.problem import Problem

WIDEST = 4096  # the side of the largest matrix that a self-tuned fit factorises
SKETCH_ROWS = 1024  # of each sketch of a larger problem
SKETCHES = 8  # in one step, so that its pass over the whole batch costs little beside them
MOST_ACTIVATIONS = 2**26  # of a batch that stays whole
_PART_ACTIVATIONS = 2**23


class System(Protocol):
    """The problem of one batch under one damping `λ`."""

    def solve(self, target: Array, start: Leaves) -> Leaves:
        """The minimiser for the `target` `ε` and the `start` `u`."""

    def estimate(self, target: Array, start: Leaves) -> Leaves:
        """The same from a single pass, for a caller that iterates by itself."""


def _is_among_parameters(analysis: Analysis, rows: int) -> bool:
    # In single precision, one walker near a node would round all others out of `OᵀO`.
    is_safe = analysis.has_objective or analysis.layout.dtype == jnp.float64
    return analysis.layout.size < rows and is_safe


def system_for(problem: Problem, damping: Array, is_tuned: bool) -> System:
    """Solves among the samples or among the parameters, whichever are fewer."""
    analysis = problem.batch.analysis

    def solver(gram: Array) -> solvers.Solve:
        if is_tuned:
            return solvers.definite_solver(gram, damping)
        return solvers.damped_solver(gram, damping, is_noisy=not analysis.has_objective)

    if _is_among_parameters(analysis, len(problem.scales)):
        return AmongParameters(problem, damping, solver)
    return AmongSamples(problem, damping, solver)


def sketch_share(batch: SplitBatch) -> float | None:
    """The part of the examples that a sketch takes, if `batch` is too large to solve and splits."""
    rows = count_rows(batch.analysis) * batch.count
    is_wide = min(rows, batch.analysis.layout.size) > WIDEST
    return SKETCH_ROWS / rows if is_wide and batch.is_separable else None


def in_bounded_memory(batch: SplitBatch, is_sketched: bool) -> SplitBatch:
    """`batch`, in micro-batches if it is large and they need not be paired with each other."""
    analysis = batch.analysis
    is_linear = is_sketched or _is_among_parameters(analysis, count_rows(analysis))
    if not is_linear or analysis.activations <= MOST_ACTIVATIONS:
        return batch
    return batch.in_micro_batches(math.ceil(analysis.activations / _PART_ACTIVATIONS))
