"""The influence of training examples on queries (Koh and Liang, 2017; Grosse et al., 2023)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import devices
from kfac_tags._base.errors import check_count, here, warn
from kfac_tags._base.flags import lenient, lenient_methods
from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.formats import check_format
from kfac_tags.curvature import streams
from kfac_tags.curvature.block_operators import BlockOperator, EigenOperator
from kfac_tags.curvature.fitting import Fitting
from kfac_tags.curvature.operators import check_damping
from kfac_tags.estimation import by_example, probes
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.splitting import Splitter
from kfac_tags.estimation.squares import Squares
from kfac_tags.estimation.tangents import first_that_traces
from kfac_tags.kernels.reductions import total
from kfac_tags.tracer.tracing import naming_non_arrays

MAX_QUERY_BYTES = 2**31


class Top(NamedTuple):
    """For each query, the highest scores first, and the places of their examples in the stream."""

    scores: np.ndarray
    indices: np.ndarray


class _Examples(NamedTuple):
    """The examples of one batch."""

    forward: Forward
    cotangents: probes.Cotangents  # of the batch's loss
    share: Array  # of the batch in the training loss
    faults: Array  # NaN for an example whose loss is not finite, and else 1


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "curvature", "count", "damping"],
    meta_fields=["analyser"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class Influence:
    """A score is by how much a query's loss would rise if one training example were left out.

    That is `∇L_queryᵀ (G + damping · I)⁻¹ ∇L_example / N` to first order, where the training loss
    is the mean of `N` examples' `L`, and `G` is its curvature. So a helpful example scores above
    zero. It is a pytree.
    """

    analyser: Analyser
    params: Any
    curvature: BlockOperator
    count: Array  # the weight of all training batches; see `Splitter.weight`
    damping: Array

    def __repr__(self) -> str:
        return f"<Influence under {self.curvature!r}>"

    def _inverse(self) -> dict[str, Array]:
        values = self.curvature.eigenvalues()
        return {name: reciprocal(a + self.damping) for name, a in values.items()}

    def _examples(self, batch: Any) -> _Examples:
        forward = Forward(self.analyser(self.params, batch), self.params, batch, quiet=True)
        rows = forward.analysis.batch_axes.examples
        for tag, subaxis in zip(forward.analysis.tags, rows.of_loss):
            if subaxis is None and rows.count > 1:
                raise ValueError(
                    f"The values of the loss at {tag.line} belong to no example, so they have no "
                    "influence. Give them the batch axis, or write that term without a tag."
                )
        cotangents, faults = [], []
        for loss, weight, slopes in zip(
            forward.losses, forward.signed_weights, probes.gradients(forward)
        ):
            spread = lax.expand_dims(weight, range(weight.ndim, slopes[0].ndim))
            cotangents.append(tuple(jnp.where(spread == 0, 0, spread * a) for a in slopes))
            faults.append(
                (weight != 0) & ~jnp.isfinite(loss.family.values(loss.inputs, loss.targets))
            )
        known = self.analyser.splitter(self.params, batch).weight(self.params, batch)
        share = (forward.count if known is None else known.of_batch) / self.count
        return _Examples(
            forward,
            cotangents,
            share,
            jnp.where(by_example.totals(forward, faults) > 0, jnp.nan, 1),
        )

    def _alone(self, batch: Any, examples: _Examples) -> Array:
        """For each example, its loss as a batch of one over its term in the loss of `batch`."""
        forward, params = examples.forward, self.params
        within = by_example.totals(forward, list(map(jnp.abs, forward.signed_weights)))
        found = self.analyser.splitter(params, batch).examples
        analyser = Analyser(self.analyser.loss, self.analyser.options, needs_blocks=False)

        def weight(example: Array) -> Array:
            one = found.take(batch, example, 1)
            weights = Forward(analyser(params, one), params, one, quiet=True).signed_weights
            return total(map(jnp.abs, weights))

        if found.size == len(within) and first_that_traces([weight], jnp.zeros((), int)):
            return jnp.where(
                within > 0, lax.map(weight, jnp.arange(found.size)) * reciprocal(within), 0
            )
        # Examples that are no rows of the batch's arrays get the mean of their values.
        values = by_example.totals(forward, [a != 0 for a in forward.signed_weights])
        return forward.count * reciprocal(values)

    @functools.partial(devices.compiled, static=(1,))
    def _directions(self, query_loss: LossFunction | None, queries: Any) -> Leaves:
        """The inverse curvature times the gradient of each query."""
        count, gradient = (
            self._own_gradients(queries)
            if query_loss is None
            else self._gradients(query_loss, queries)
        )
        layout, inverse = self.curvature.layout, self._inverse()
        needed = (
            count * sum(math.prod(layout.shapes[i]) for i in layout.trained) * layout.dtype.itemsize
        )
        if needed > MAX_QUERY_BYTES:
            raise ValueError(
                f"The {count:,} queries at {here()} need {needed / 2**30:,.1f} GiB, and the "
                f"limit is {MAX_QUERY_BYTES / 2**30:.0f} GiB. Pass fewer at a time."
            )
        return lax.map(
            lambda i: self.curvature.with_values(inverse, gradient(i)), jnp.arange(count)
        )

    def _own_gradients(self, queries: Any) -> tuple[int, Callable[[Array], Leaves]]:
        """The number of queries, and the gradient of one's tagged losses."""
        examples = self._examples(queries)
        forward, sizes = examples.forward, self._alone(queries, examples) * examples.faults

        def gradient(query: Array) -> Leaves:
            found = forward.pull(by_example.only(forward, examples.cotangents, query))[0]
            return {i: sizes[query] * a for i, a in found.items()}

        return len(sizes), gradient

    def _gradients(self, loss: LossFunction, queries: Any) -> tuple[int, Callable[[Array], Leaves]]:
        """The number of queries, and the gradient of `loss` on one of them alone."""
        found = Splitter(loss, self.analyser.options, self.params, queries).examples
        (leaves, tree), trained = jax.tree.flatten(self.params), self.curvature.layout.trained

        def scalar(chosen: Leaves, query: Any) -> Array:
            result = loss(
                jax.tree.unflatten(tree, [chosen.get(*pair) for pair in enumerate(leaves)]), query
            )
            return result[0] if isinstance(result, tuple | list) else result

        def gradient(query: Array) -> Leaves:
            one = found.take(queries, query, 1)
            value, grads = jax.value_and_grad(scalar)({i: leaves[i] for i in trained}, one)
            return {i: jnp.where(jnp.isfinite(value), a, jnp.nan) for i, a in grads.items()}

        return max(found.size, 1), gradient

    @devices.compiled
    def _scores(self, directions: Leaves, batch: Any) -> Array:
        forward, cotangents, share, faults = self._examples(batch)
        return (
            share
            * faults
            * lax.map(functools.partial(by_example.slopes, forward, cotangents), directions)
        )

    @devices.compiled
    def _own_scores(self, batch: Any) -> Array:
        examples = forward, cotangents, share, faults = self._examples(batch)
        layout, bases = self.curvature.layout, self.curvature.spectrum().bases
        squares = Squares(forward, layout, bases, self._inverse())(cotangents)
        return share * faults * self._alone(batch, examples) * sum(squares.values())

    def _stream(
        self, caller: str, of_batch: Callable[[Any], Array], batches: Iterable[Any], progress: bool
    ) -> Iterator[np.ndarray]:
        """The scores of each batch. Warns at the end if some are not finite."""
        faults, seen = [], 0
        for batch in streams.read(caller, batches, progress):
            scores = np.asarray(of_batch(batch))
            faults += (seen + np.flatnonzero(~np.isfinite(np.atleast_2d(scores)).all(0))).tolist()
            seen += scores.shape[-1]
            yield scores
        if faults:
            warn(
                RuntimeWarning(
                    f"`{caller}` ({here()}) gives NaN for {len(faults):,} of the {seen:,} "
                    f"examples, first for {faults[:5]}: their loss or a query's is not finite. "
                    "Check their labels, or call `find_non_finite`."
                )
            )

    def _against(
        self,
        caller: str,
        queries: Any,
        batches: Iterable[Any],
        loss: LossFunction | None,
        progress: bool,
    ) -> Iterator[np.ndarray]:
        check_format(self.curvature.format)
        streams.check_batches(caller, batches)
        with naming_non_arrays(queries):
            directions = self._directions(loss, queries)
        return self._stream(caller, functools.partial(self._scores, directions), batches, progress)

    def scores(
        self,
        queries: Any,
        batches: Iterable[Any],
        *,
        query_loss: LossFunction | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """[query, example], for one batch of `queries` and the examples of all `batches`."""
        return np.hstack(list(self._against("scores", queries, batches, query_loss, progress)))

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
        for scores in self._against("top_k", queries, batches, query_loss, progress):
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
        return np.concatenate(
            list(self._stream("self_influence", self._own_scores, batches, progress))
        )


@lenient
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
