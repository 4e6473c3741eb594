"""The influence of training examples on queries (Koh and Liang, 2017; Grosse et al., 2023)."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import devices
from kfac_tags._base.errors import check_count, here
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.formats import check_format
from kfac_tags.curvature import streams
from kfac_tags.curvature.block_operators import BlockOperator, EigenOperator
from kfac_tags.curvature.fitting import Fitting
from kfac_tags.curvature.operators import check_damping
from kfac_tags.estimation import by_example, probes
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.forward import Forward, Leaves, weighted
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.squares import Squares

MAX_QUERY_BYTES = 2**31


class Top(NamedTuple):
    """For each query, the highest scores first, and the places of their examples in the stream."""

    scores: np.ndarray
    indices: np.ndarray


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "curvature", "count", "damping"],
    meta_fields=["analyser"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """A score is by how much a query's loss would rise if one training example were left out.

    That is `∇L_queryᵀ (G + damping · I)⁻¹ ∇L_example / N` to first order, where the training loss
    is the mean of `N` examples' `L`, and `G` is its curvature. So a helpful example scores above
    zero. It is a pytree.
    """

    analyser: Analyser
    params: Any
    curvature: BlockOperator
    count: Array  # the training loss's values of non-zero weight
    damping: Array

    def __repr__(self) -> str:
        return f"<Influence under {self.curvature!r}>"

    def _inverse(self) -> dict[str, Array]:
        values = self.curvature.eigenvalues()
        return {name: reciprocal(a + self.damping) for name, a in values.items()}

    def _gradients(
        self, analyser: Analyser, batch: Any
    ) -> tuple[Forward, probes.Cotangents, Array]:
        """The cotangents of the sum of the loss values, and each example's number of values."""
        forward = Forward(analyser(self.params, batch), self.params, batch)
        rows = forward.analysis.batch_axes.examples
        for tag, subaxis in zip(forward.analysis.tags, rows.of_loss):
            if subaxis is None and rows.count > 1:
                raise ValueError(
                    f"The values of the loss at {tag.line} belong to no example, so they have no "
                    "influence. Give them the batch axis, or write that term without a tag."
                )
        pairs = zip(forward.losses, probes.gradients(forward))
        cotangents = [weighted(f, weighted(f, [forward.count * a for a in g])) for f, g in pairs]
        counts = by_example.totals(forward, [f.weight != 0 for f in forward.losses])
        return forward, cotangents, counts

    @functools.partial(devices.compiled, static=(1,))
    def _directions(self, analyser: Analyser, queries: Any) -> Leaves:
        forward, cotangents, counts = self._gradients(analyser, queries)
        needed = len(counts) * sum(a.size for a in forward.params.values()) * counts.itemsize
        if needed > MAX_QUERY_BYTES:
            raise ValueError(
                f"The {len(counts):,} queries at {here()} need {needed / 2**30:,.1f} GiB, and the "
                f"limit is {MAX_QUERY_BYTES / 2**30:.0f} GiB. Pass fewer at a time."
            )
        inverse = self._inverse()

        def direction(query: Array) -> Leaves:
            gradient = forward.pull(by_example.only(forward, cotangents, query))[0]
            share = reciprocal(counts[query]) / self.count
            return {i: share * a for i, a in self.curvature.with_values(inverse, gradient).items()}

        return lax.map(direction, jnp.arange(len(counts)))

    @devices.compiled
    def _scores(self, directions: Leaves, batch: Any) -> Array:
        forward, cotangents, _ = self._gradients(self.analyser, batch)
        return lax.map(functools.partial(by_example.slopes, forward, cotangents), directions)

    @devices.compiled
    def _own_scores(self, batch: Any) -> Array:
        forward, cotangents, counts = self._gradients(self.analyser, batch)
        layout, bases = self.curvature.layout, self.curvature.spectrum().bases
        squares = Squares(forward, layout, bases, self._inverse())(cotangents)
        return sum(squares.values()) * reciprocal(counts) / self.count

    def _stream(
        self,
        caller: str,
        queries: Any,
        batches: Iterable[Any],
        loss: LossFunction | None,
        progress: bool,
    ) -> Iterator[np.ndarray]:
        check_format(self.curvature.format)
        streams.check_batches(caller, batches)
        analyser = (
            self.analyser
            if loss is None
            else Analyser(loss, self.analyser.options, needs_blocks=False)
        )
        directions = self._directions(analyser, queries)
        for batch in streams.read(caller, batches, progress):
            yield np.asarray(self._scores(directions, batch))

    def scores(
        self,
        queries: Any,
        batches: Iterable[Any],
        *,
        query_loss: LossFunction | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """[query, example], for one batch of `queries` and the examples of all `batches`."""
        return np.hstack(list(self._stream("scores", queries, batches, query_loss, progress)))

    def top_k(
        self,
        queries: Any,
        batches: Iterable[Any],
        k: int,
        *,
        harmful: bool = False,
        query_loss: LossFunction | None = None,
        progress: bool = False,
    ) -> Top:
        """The `k` highest scores of each query, or the lowest if `harmful`, in constant memory."""
        check_count("k", k)
        best, seen = None, 0
        for scores in self._stream("top_k", queries, batches, query_loss, progress):
            new = Top(scores, np.broadcast_to(seen + np.arange(scores.shape[1]), scores.shape))
            seen += scores.shape[1]
            both = new if best is None else Top(*map(np.hstack, zip(best, new)))
            order = np.argsort(both.scores if harmful else -both.scores, kind="stable")[:, : int(k)]
            best = Top(*(np.take_along_axis(a, order, 1) for a in both))
        assert best is not None
        return best

    def self_influence(self, batches: Iterable[Any], *, progress: bool = False) -> np.ndarray:
        """[example]: each example's score with itself as the query. Wrong labels score high."""
        check_format(self.curvature.format)
        streams.check_batches("self_influence", batches)
        read = streams.read("self_influence", batches, progress)
        return np.concatenate([np.asarray(self._own_scores(batch)) for batch in read])


def influence(
    loss: LossFunction,
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    damping: Any = None,
    method: str = "ekfac",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Influence:
    """Fits the curvature of the training `batches`, to score examples with.

    The score of one of `N` training examples for a query is

        ∇L_queryᵀ (G + damping · I)⁻¹ ∇L_example / N.

    Args:
        loss, params, batches, key, progress, **options: as in `kfac`.
        damping: by default a tenth of the mean eigenvalue. For a model that was trained with an
            L2 term, pass that term's curvature.
        method: "ekfac" or "kfac".

    Returns:
        An `Influence`, which scores a stream of examples.

    References:
        Koh and Liang, Understanding Black-box Predictions via Influence Functions, 2017. Grosse et
        al., Studying Large Language Model Generalization with Influence Functions, 2023.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.influence(loss, w, [x], damping=0.0, mode="exact").scores(x, [x]).round(3))
        [[2. 0.]
         [0. 8.]]
    """
    if damping is not None:
        check_damping(damping)
    analyser = Analyser(loss, Options.of(options))
    operator, count, _ = Fitting("influence", analyser, params, batches, key, progress)(method)
    operator = EigenOperator(operator.layout, operator.format, operator.spectrum())
    if damping is None:
        size = sum(math.prod(operator.layout.shapes[i]) for i in operator.layout.trained)
        damping = 0.1 * sum(a.sum() for a in operator.eigenvalues().values()) / size
    return Influence(analyser, params, operator, count, jnp.asarray(damping, operator.layout.dtype))
