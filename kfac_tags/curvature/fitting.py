"""K-FAC and EK-FAC over a data set."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import complex_leaves, meshes, paths
from kfac_tags._base.errors import check_choice, check_key, here
from kfac_tags._base.flags import lenient
from kfac_tags.blocks import statistics
from kfac_tags.blocks.checks import check_shapes, sums_for
from kfac_tags.curvature.block_operators import (
    BlockOperator,
    EigenOperator,
    KroneckerOperator,
    Spectrum,
)
from kfac_tags.curvature.observations import Counts, Observations, Tally, sizes
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.factors.moments import Measurement
from kfac_tags.estimation.options import Options
from kfac_tags.estimation.passes import centring, probes
from kfac_tags.estimation.passes.checks import check_labels, check_weights
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example.squares import Bases, Parts, Squares, coordinates
from kfac_tags.estimation.splitting.joining import Joining, Weighted
from kfac_tags.estimation.splitting.parts import Index, Whole
from kfac_tags.estimation.splitting.split_batch import SplitBatch, Totals
from kfac_tags.estimation.splitting.streams import Stream
from kfac_tags.graph_matcher.facts import loss_inputs, value_shape


class Fitted(NamedTuple):
    operator: BlockOperator
    weight: Array  # what the sum of the batches' weighted losses was divided by
    tally: Tally | None
    counts: Counts | None


def within(subset: paths.Paths | None, params: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the parameters outside any `subset` frozen too."""
    if subset is None:
        return options
    chosen = paths.select("subset", subset, params)
    chosen -= paths.frozen(options.get("frozen", ()), params)
    return options | {"frozen": paths.others(chosen, params)}


# Gives means and sums, from a part's forward pass, a key, and arrays that all parts share.
Statistic = Callable[[Forward, Array, Any], tuple[Any, Any]]


class Fitting:
    """Fits K-FAC or EK-FAC to a stream of batches, of which it holds one at a time."""

    def __init__(self, analyser: Analyser, params: Any, stream: Stream, key: Array | None) -> None:
        self._analyser, self._params, self._stream = analyser, params, stream
        self._key, self._joining = jax.random.key(0) if key is None else key, Joining(analyser)
        check_key(self._key)
        # JAX's own cache of static arguments would keep the loss alive after this object.
        self._compiled: dict[tuple[Statistic, bool, bool], Callable[..., Weighted]] = {}

    @functools.cached_property
    def whole(self) -> Whole:
        """What the batches need to know of each other."""
        return self._joining.whole(self._params, self._stream)

    @property
    def outputs(self) -> int:
        """The most outputs of the model that one loss value depends on."""
        tags = self._analyser.for_batch(self._params, self._stream.first).tags
        sizes = (sum(math.prod(v.stacked_shape) for v in loss_inputs([tag])) for tag in tags)
        return max(n // max(math.prod(value_shape(tag)), 1) for n, tag in zip(sizes, tags))

    def __call__(self, method: str, observations: Observations | None = None) -> Fitted:
        """The curvature of the loss, or with `observations` that of their weighted sum."""
        check_choice("method", method, ("kfac", "ekfac"))
        analyser, stream = self._analyser, self._stream
        stream.reads_again |= method == "ekfac"
        is_first = observations is None or observations.shift is None
        if is_first:
            check_labels(analyser, self._params, stream.first)
            check_weights(analyser, self._params, stream.first)
        found = self.add_up(self._factors, None, observations, is_first, is_first)
        layout, version = analyser.layouts[0], jnp.asarray(statistics.FORMAT, jnp.int32)
        (curvature, tally, is_sound), (_, first, counts) = _estimate(found), found.sums
        if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
            raise ValueError(
                f"`{stream.caller}` ({here()}) found a curvature that is not finite, or a loss "
                "value with a negative weight. `find_non_finite(loss, params, batch)` names the "
                "first layer at fault. Check the weights and the labels of the loss too."
            )
        operator = KroneckerOperator(layout, version, curvature)
        if method == "kfac":
            return Fitted(operator, found.divisor, tally, counts)
        bases = operator.spectrum().bases
        found = self.add_up(_squares, bases, observations)
        second = found.sums[1]
        if not isinstance(second, jax.core.Tracer) and not 0.5 <= (second + 1) / (first + 1) <= 2:
            raise ValueError(
                f"`{stream.caller}` ({here()}) read {first:.0f} loss values the first time "
                f"and {second:.0f} the second. Pass batches that start anew at each reading."
            )
        spectrum = Spectrum(bases, _eigenvalues(found))
        return Fitted(EigenOperator(layout, version, spectrum), found.divisor, tally, counts)

    def eigenvalues(self, bases: Bases, observations: Observations) -> Parts:
        """The curvature along the vectors of any `bases`, as EK-FAC measures it."""
        return _eigenvalues(self.add_up(_squares, bases, observations))

    def tally(self, observations: Observations) -> tuple[Tally, Counts]:
        """The weights and the counts of the loss values in all batches, from an extra reading."""
        self._stream.reads_again = True
        found = self.add_up(_nothing, (), observations, with_sizes=True)
        return found.mean()[1], found.sums[2]

    def _factors(self, forward: Forward, key: Array, _: None) -> Measurement:
        found = measure(forward, key)
        # A batch of another shape may be matched in another way.
        check_shapes(jax.eval_shape(Measurement.state, found), sums_for(self._analyser.layouts[0]))
        return found

    def add_up(
        self,
        statistic: Statistic,
        shared: Any,
        observations: Observations | None,
        with_effects: bool = False,
        with_sizes: bool = False,
    ) -> Weighted:
        """Reads all batches, and adds up the results of `statistic`.

        The result's means are `(means, tally)`, and its sums `(sums, loss values, counts)`. The
        counts have their `sizes` only `with_sizes`, which takes another pass.
        """
        given = self._params, self.whole, self._key, shared, observations
        if (job := (statistic, with_effects, with_sizes)) not in self._compiled:
            self._compiled[job] = meshes.compiled(functools.partial(self._of_batch, *job))
        of_batch = functools.partial(self._compiled[job], given)
        return self._joining.add_up(self._params, self._stream, of_batch)

    def _of_batch(
        self,
        statistic: Statistic,
        with_effects: bool,
        with_sizes: bool,
        given: Any,
        number: int,
        batch: Any,
    ) -> Weighted:
        params, whole, key, shared, observations = given
        split = SplitBatch(self._analyser, params, batch, whole)

        def part(forward: Forward, index: Index) -> Totals[Any, Any]:
            forward, tally, counts = forward.definite(), None, None
            if observations is not None:
                forward, tally, counts = observations.weigh(forward, split.unit(forward))
            drawn = jax.random.fold_in(key, number * split.count + index)
            means, sums = statistic(forward, drawn, shared)
            return Totals((means, tally), (sums, forward.count, counts))

        means, sums, _ = (split.with_effects() if with_effects else split).reduce(part)
        if observations is not None and with_sizes and not isinstance(observations.noises, tuple):
            written = SplitBatch(self._analyser, params, batch, as_written=True)
            found_sizes = written.reduce(lambda forward, _: Totals(None, sizes(forward))).sums
            sums = *sums[:2], sums[2]._replace(sizes=found_sizes)
        found = Weighted.of(split.weight(sums[1]), means, sums, split.analysis.layout.dtype)
        return split.devices.spread(found)


def _nothing(*_: Any) -> tuple[None, None]:
    return None, None


@jax.jit
def _estimate(found: Weighted) -> tuple[statistics.Curvature, Tally | None, Array]:
    """The curvature, the tally, and whether the curvature is sound."""
    means, tally = found.mean()
    state = Measurement(means, found.sums[0]).state()
    return statistics.estimate(state), tally, statistics.is_finite(state) & (found.divisor > 0)


def _squares(forward: Forward, key: Array, bases: Bases) -> tuple[tuple[Parts, list[Any]], None]:
    """The diagonal of the uncentred curvature in `bases`, and the mean scores in them."""
    layout, mode = forward.analysis.layout, forward.analysis.mode
    squares = Squares(forward, layout, bases)
    if mode == "exact":
        total = probes.sum_exact(forward, squares, by_example=True)
    else:
        probe = probes.sampled if mode == "sampled" else probes.empirical
        total = squares(probe(forward, key), signed=True)
    means = centring.mean_scores(forward)
    return (total, [(coordinates(layout, bases, m.gradient), m.mass) for m in means]), None


@jax.jit
def _eigenvalues(found: Weighted) -> Parts:
    squares, means = found.mean()[0]
    scores = [centring.per_root_mass(*pair) for pair in means]
    return {k: jnp.maximum(a - sum(s[k] ** 2 for s in scores), 0) for k, a in squares.items()}


@lenient
def kfac(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The K-FAC curvature of the loss on all `batches` as one.

    The block of a layer with inputs `a` and output cotangents `g` is

        G ≈ mean(a aᵀ) ⊗ sum(g gᵀ)

    over the layer's rows. A batch weighs as much as its loss is divided by.

    Args:
        loss: a function of the parameters and a batch, which returns a scalar.
        params: where the curvature is taken.
        batches: an iterable of batches. For a loss of several arguments, each is a tuple of them.
        mode, sharing, **options: as in `Estimator`.
        key: draws the signs of the backward passes. Without it, a fixed one is used.
        progress: whether to count the batches on standard error.

    Returns:
        A block-diagonal `Operator`, with exact solves, log-determinants and samples.

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature, 2015.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.kfac(loss, w, [x], mode="exact").solve(w).round(3))
        [[1.  ]
         [0.25]]
    """
    analyser = Analyser(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    params = complex_leaves.split(params)
    stream = Stream("kfac", analyser, params, batches, progress)
    return Fitting(analyser, params, stream, key)("kfac").operator


@lenient
def ekfac(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """K-FAC's eigenvectors, with the curvature along each as its eigenvalue.

    With the eigenvectors `U` of a K-FAC block, and each example's backward pass `u`, it is

        G ≈ U diag(sum((Uᵀ u)²)) Uᵀ.

    Args:
        loss, params, mode, sharing, key, progress, **options: as in `kfac`.
        batches: an iterable of batches, which is read twice.

    Returns:
        A block-diagonal `Operator`, with exact solves, log-determinants and samples.

    References:
        George et al., Fast Approximate Natural Gradient Descent in a Kronecker-factored
        Eigenbasis, 2018.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.ekfac(loss, w, [x], mode="exact").top_eigenvalues(2).round(3))
        [4. 1.]
    """
    analyser = Analyser(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    params = complex_leaves.split(params)
    stream = Stream("ekfac", analyser, params, batches, progress)
    return Fitting(analyser, params, stream, key)("ekfac").operator
