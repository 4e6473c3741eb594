"""The influence of training examples on queries (Koh and Liang, 2017; Grosse et al., 2023)."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base import complex_leaves, meshes, paths
from kfac_tags._base.errors import check_count, describe
from kfac_tags._base.flags import lenient, lenient_methods
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks.factors import Kronecker
from kfac_tags.curvature import krylov
from kfac_tags.curvature.block_operators import BlockOperator, EigenOperator
from kfac_tags.curvature.exact import ExactOperator, ggn
from kfac_tags.curvature.fitting import Fitting, within
from kfac_tags.curvature.operators import check_damping
from kfac_tags.curvature.scoring import scans
from kfac_tags.curvature.scoring.directions import Direction, as_leaves, count_bytes, truncated
from kfac_tags.curvature.scoring.examples import ExampleLosses
from kfac_tags.curvature.scoring.journal import Journal
from kfac_tags.curvature.scoring.products import products
from kfac_tags.curvature.scoring.queries import Queries
from kfac_tags.curvature.scoring.refinement import Refinement
from kfac_tags.curvature.scoring.scans import Scan, Top
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.squares import Parts, Squares
from kfac_tags.estimation.splitting.divisors import SUM
from kfac_tags.estimation.splitting.parts import Whole
from kfac_tags.estimation.splitting.split_batch import SplitBatch
from kfac_tags.estimation.splitting.streams import Stream
from kfac_tags.kernels.products import product_rounding
from kfac_tags.tracer.calls.arguments import PackedLoss
from kfac_tags.tracer.tracing import signature

MAX_QUERY_BYTES = 2**31
Folder = str | os.PathLike[str]
T = TypeVar("T")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "curvature", "count", "damping"],
    meta_fields=["analyser", "refinement"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class Influence:
    """A score is by how much a query's loss would rise if one training example were left out.

    That is `∇L_queryᵀ (G + damping · I)⁻¹ ∇L_example / N` to first order, where the training loss
    is the mean of `N` examples' `L`, and `G` is its curvature. So a helpful example scores above
    zero. It is a pytree, which `influence` makes.

    Attributes:
        curvature: the fitted `Operator`, `G`.
        damping: the one in use.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x, y: ((x @ w - y) ** 2).mean()
        >>> batch = jnp.ones((4, 1)), jnp.array([1.0, 1.0, 5.0, 1.0])  # One label is wrong.
        >>> print(kt.influence(loss, jnp.array([2.0]), [batch]).self_influence([batch]).argmax())
        2
    """

    analyser: Analyser
    params: Any
    curvature: BlockOperator
    count: Array  # the weight of all training batches; see `Divisor`
    damping: Array
    refinement: Refinement | None = None

    def __repr__(self) -> str:
        return f"<Influence under {self.curvature!r}>"

    def refined(
        self, batches: Iterable[Any], *, tolerance: float | None = None, max_steps: int = 100
    ) -> "Influence":
        """The same, with `G` the exact Gauss-Newton matrix of the training `batches`.

        Each query is then solved by conjugate gradients, with the fitted curvature as their
        preconditioner. Each step reads all `batches`. `tolerance` is as in that operator's `solve`.
        """
        krylov.check_limits(tolerance, max_steps)
        analyser = self.analyser.for_examples
        exact = ggn(analyser.loss.__wrapped__, self.params, batches, **vars(analyser.options))
        assert isinstance(exact, ExactOperator)
        return dataclasses.replace(self, refinement=Refinement(exact, tolerance, max_steps))

    def _inverse(self) -> Parts:
        values = self.curvature.eigenvalues()
        return {name: reciprocal(a + self.damping) for name, a in values.items()}

    def _queries(self, loss: LossFunction | None, batch: Any) -> Queries:
        return Queries(self.analyser.for_examples, self.params, batch, loss)

    def _run(
        self,
        method: Callable[..., T],
        fixed: tuple[Any, ...],
        *args: Any,
        loss: LossFunction | None = None,
    ) -> T:
        """`method(self, *fixed, *args)`, compiled. The last argument is the batch."""
        analyser, arrays = self.analyser, (self.params, self.curvature, self.count, self.damping)

        def make() -> Callable[..., T]:
            return meshes.compiled(lambda own, *a: method(Influence(analyser, *own), *fixed, *a))

        traced = None if loss is None else PackedLoss(loss)
        program = analyser.programs.get((method, fixed), make, traced, (self.params, args[-1]))
        return program(arrays, *args)

    def _approximate(
        self,
        loss: LossFunction | None,
        rank: int | None,
        inverts: bool,
        chosen: Array,
        queries: Any,
    ) -> Direction:
        """The gradient of each `chosen` query, times the fitted inverse if it `inverts`."""
        layout, bases = self.curvature.layout, self.curvature.spectrum().bases
        gradient = self._queries(loss, queries).gradient(layout, bases, len(chosen))
        inverse = self._inverse() if inverts else {}

        def direction(query: Array) -> Direction:
            parts = {name: a * inverse.get(name, 1) for name, a in gradient(query).items()}
            parts |= {name: Kronecker.of(b).from_basis(parts[name]) for name, b in bases.items()}
            return truncated(layout, parts, rank)

        return lax.map(direction, chosen)

    def _directions(
        self, loss: LossFunction | None, rank: int | None, queries: Any, chosen: np.ndarray
    ) -> Direction:
        """The inverse curvature times the gradient of each `chosen` query."""
        approximate = functools.partial(self._run, Influence._approximate, loss=loss)
        if self.refinement is None:
            return approximate((loss, rank, True), chosen, queries)
        layout, inverse, found = self.curvature.layout, self._inverse(), []
        for query in chosen[:, None]:
            gradient = approximate((loss, None, False), query, queries)
            leaves = as_leaves(layout, jax.tree.map(lambda a: a[0], gradient))
            solved = self.refinement.solve(leaves, self.damping, self.curvature, inverse)
            found.append(truncated(layout, layout.parts(solved), rank))
        return jax.tree.map(lambda *each: jnp.stack(each), *found)

    def _of_examples(self, batch: Any, of_part: Callable[[ExampleLosses], Array]) -> Array:
        """[query, example, ...], from `of_part` of each micro-batch, at its share of the loss."""
        split = SplitBatch(self.analyser.for_examples, self.params, batch, Whole())

        def checked(forward: Forward) -> Array:
            examples = ExampleLosses(forward)
            return per_group(of_part(examples), examples.faults)

        found, values = split.each(checked)
        weight = split.weight(values)
        share = weight.of_batch / self.count
        if weight is SUM:
            # A stored fit of format 1 may have taken a constant divisor for a mean.
            share = jnp.where(self.count == 1, share, values / self.count)
        return split.devices.replicate(found * share).swapaxes(0, 1)

    def _scores(self, per_token: bool, directions: Direction, batch: Any) -> Array:
        layout = self.curvature.layout
        return self._of_examples(batch, lambda of: products(of, layout, directions, per_token))

    def _own_scores(self, inverse: Parts, batch: Any) -> Array:
        layout, bases = self.curvature.layout, self.curvature.spectrum().bases

        def of_part(examples: ExampleLosses) -> Array:
            squares = Squares(examples.forward, layout, bases, inverse)(examples.cotangents)
            sizes = examples.alone(self.analyser.for_examples, self.params)
            return (sizes * sum(squares.values()))[:, None]

        return self._of_examples(batch, of_part)

    def _stream(self, caller: str, batches: Iterable[Any], progress: bool) -> Stream:
        return Stream(caller, self.analyser.for_examples, self.params, batches, progress)

    def _journal(self, folder: Folder | None, job: Any) -> Journal | None:
        def rounding(batch: Any) -> float:
            analysis = self.analyser.for_examples.for_batch(self.params, batch)
            return max(analysis.rounding, product_rounding(analysis.layout.dtype))

        return None if folder is None else Journal(folder, job, self.params, self.damping, rounding)

    def _groups(
        self, loss: LossFunction | None, rank: int | None, queries: Any, max_bytes: int
    ) -> list[np.ndarray]:
        """The numbers of the queries, in the fewest equal groups that fit."""
        check_count("max_query_bytes", max_bytes, math.inf)
        if rank is not None:
            check_count("rank", rank, math.inf)
        count = self._queries(loss, queries).count
        most = max(int(max_bytes) // count_bytes(self.curvature.layout, rank), 1)
        return np.array_split(np.arange(count), -(-count // most))

    def _against(
        self,
        keep: Callable[[Iterator[np.ndarray]], T],
        stream: Stream,
        queries: Any,
        loss: LossFunction | None,
        per_token: bool,
        rank: int | None,
        max_bytes: int,
        checkpoints: Folder | None,
    ) -> list[T]:
        """What is kept of the scores of each group of queries."""
        signature((queries,))  # names a leaf that is no array
        packer = self.analyser.loss if loss is None else PackedLoss(loss)
        queries = packer.pack_batch(self.params, queries)
        groups = self._groups(loss, rank, queries, max_bytes)
        stream.reads_again, job = len(groups) > 1, (queries, per_token, rank or 0, len(groups))
        scan = Scan(stream, self._journal(checkpoints, job))

        def of_group(number: int, chosen: np.ndarray) -> T:
            directions = self._directions(loss, rank and int(rank), queries, chosen)
            score = functools.partial(self._run, Influence._scores, (bool(per_token),), directions)
            return keep(scan.read(score, number))

        return [of_group(*pair) for pair in enumerate(groups)]

    def scores(
        self,
        queries: Any,
        batches: Iterable[Any],
        *,
        query_loss: Callable[..., Any] | None = None,
        per_token: bool = False,
        rank: int | None = None,
        max_query_bytes: int = MAX_QUERY_BYTES,
        checkpoints: Folder | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """[query, example], for one batch of `queries` and the examples of all `batches`.

        Args:
            query_loss: what is measured on each query alone, in place of the training loss.
            per_token: gives [query, example, *position]: the share of each of an example's loss
                values. That takes a forward pass for each query.
            rank: keeps only so many singular values of each block of each query's direction.
            max_query_bytes: queries that need more go in groups, each of which reads `batches`.
            checkpoints: a folder that keeps the scores so far. The same call goes on from there.
            progress: whether to count the batches on standard error.
        """
        stream = self._stream("scores", batches, progress)
        settings = query_loss, per_token, rank, max_query_bytes, checkpoints
        return np.vstack(self._against(scans.joined, stream, queries, *settings))

    def top_k(
        self,
        queries: Any,
        batches: Iterable[Any],
        k: int,
        *,
        harmful: bool = False,
        query_loss: Callable[..., Any] | None = None,
        rank: int | None = None,
        max_query_bytes: int = MAX_QUERY_BYTES,
        checkpoints: Folder | None = None,
        progress: bool = False,
    ) -> Top:
        """The `k` highest `scores` of each query, or the lowest if `harmful`, in fixed memory."""
        check_count("k", k, math.inf)
        keep = functools.partial(scans.highest, k=int(k), lowest=harmful)
        settings = query_loss, False, rank, max_query_bytes, checkpoints
        found = self._against(keep, self._stream("top_k", batches, progress), queries, *settings)
        return Top(*map(np.vstack, zip(*found)))

    def self_influence(
        self, batches: Iterable[Any], *, checkpoints: Folder | None = None, progress: bool = False
    ) -> np.ndarray:
        """[example]: each example's score with itself as the query. Wrong labels score high."""
        stream = self._stream("self_influence", batches, progress)
        scan = Scan(stream, self._journal(checkpoints, "self_influence"))
        score: Any = functools.partial(self._run, Influence._own_scores, (), self._inverse())
        if self.refinement is not None:

            def score(batch: Any) -> np.ndarray:
                return np.diag(self.scores(batch, [batch]))[None]

        return scans.joined(scan.read(score))[0]


@lenient
def influence(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    damping: Any = None,
    subset: paths.Paths | None = None,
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
        subset: the paths of the parameters that count; all by default.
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
    analyser = Analyser(loss, Options.of(within(subset, params, options)))
    params = complex_leaves.split(params)
    stream = Stream("influence", analyser, params, batches, progress)
    fitting = Fitting(analyser, params, stream, key)
    if fitting.whole.examples is not None:
        raise ValueError(
            f"The terms of {describe(loss)} have several divisors, so an example's share in the "
            "loss depends on all other batches. Divide all terms by the same number, or sum them."
        )
    operator, count, *_ = fitting(method)
    operator = EigenOperator(operator.layout, operator.format, operator.spectrum())
    if damping is None:
        damping = 0.1 * sum(a.sum() for a in operator.eigenvalues().values()) / operator.layout.size
    return Influence(analyser, params, operator, count, jnp.asarray(damping, operator.layout.dtype))
