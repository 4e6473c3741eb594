"""K-FAC and EK-FAC over a data set."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import meshes, paths
from kfac_tags._base.errors import check_choice, check_key, here
from kfac_tags._base.flags import lenient
from kfac_tags.blocks import statistics
from kfac_tags.curvature import streams
from kfac_tags.curvature.block_operators import (
    BlockOperator,
    EigenOperator,
    KroneckerOperator,
    Spectrum,
)
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation import centring, probes
from kfac_tags.estimation.analyser import Analyser
from kfac_tags.estimation.batches import Index, SplitBatch, Totals
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.measure import measure
from kfac_tags.estimation.moments import Measurement
from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.estimation.signs import check_signs
from kfac_tags.estimation.splitting import Weight
from kfac_tags.estimation.squares import Bases, Parts, Squares, coordinates


class Fitted(NamedTuple):
    operator: BlockOperator
    weight: Array  # what the sum of the batches' weighted losses was divided by
    extra: Any


def within(subset: paths.Paths | None, params: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the parameters outside any `subset` frozen too."""
    if subset is None:
        return options
    chosen = paths.select("subset", subset, params)
    chosen -= paths.select("frozen", options.get("frozen", ()), params)
    return options | {"frozen": paths.others(chosen, params)}


Statistic = Callable[
    [Forward, Array, Any], tuple[Any, Any]
]  # of a key and of bases: means and sums


class Fitting:
    """Fits K-FAC or EK-FAC to a stream of batches, of which it holds one at a time.

    Args:
        observations: if given, it changes the losses' weights to those of a mean of observations,
            and returns something more to add up. Batches then weigh as their loss values.
    """

    def __init__(
        self,
        caller: str,
        analyser: Analyser,
        params: Any,
        batches: Iterable[Any],
        key: Array | None,
        progress: bool,
        observations: Callable[[Forward], Any] | None = None,
    ) -> None:
        self._caller, self._analyser, self._params, self._batches = (
            caller,
            analyser,
            params,
            batches,
        )
        self._key = jax.random.key(0) if key is None else key
        self._progress, self._observations = progress, observations
        check_key(self._key)

    def __call__(self, method: str) -> Fitted:
        check_choice("method", method, ("kfac", "ekfac"))
        streams.check_batches(self._caller, self._batches, again=method == "ekfac")
        found = self._add_up(self._factors, None)
        layout, version = self._analyser.layouts[0], jnp.asarray(statistics.FORMAT, jnp.int32)
        (curvature, is_finite), (_, first, extra) = _estimate(found), found.sums
        if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
            raise ValueError(
                f"`{self._caller}` ({here()}) found a curvature that is not finite. "
                "`find_non_finite(loss, params, batch)` names the first layer at fault."
            )
        operator = KroneckerOperator(layout, version, curvature)
        if method == "kfac":
            return Fitted(operator, found.divisor, extra)
        bases = operator.spectrum().bases
        found = self._add_up(_squares, bases)
        second = found.sums[1]
        if not isinstance(second, jax.core.Tracer) and not 0.5 <= (second + 1) / (first + 1) <= 2:
            raise ValueError(
                f"`{self._caller}` ({here()}) read {first:.0f} loss values the first time "
                f"and {second:.0f} the second. Pass batches that start anew at each reading."
            )
        spectrum = Spectrum(bases, _eigenvalues(found))
        return Fitted(EigenOperator(layout, version, spectrum), found.divisor, extra)

    def _factors(self, forward: Forward, key: Array, _: None) -> Measurement:
        found = measure(forward, key)
        # A batch of another shape may be matched in another way.
        statistics.check_state(jax.eval_shape(Measurement.state, found), self._analyser.layouts[0])
        return found

    def _add_up(self, statistic: Statistic, bases: Bases | None) -> streams.Weighted:
        """The means of `statistic`, and its sums with the loss values and the observations."""
        analyser, observations = self._analyser, self._observations

        @meshes.compiled
        def of_batch(params: Any, batch: Any, bases: Any, key: Array, number: int) -> Any:
            split = SplitBatch(analyser, params, batch, as_written=observations is not None)

            def part(forward: Forward, index: Index) -> Totals[Any, Any]:
                extra = observations and observations(forward)
                drawn = jax.random.fold_in(key, number * split.count + index)
                means, sums = statistic(forward, drawn, bases)
                return Totals(means, (sums, forward.count, extra))

            means, sums, _ = (split.heard() if bases is None else split).reduce(part)
            weight = Weight(sums[1], sums[1]) if observations else split.weight(sums[1])
            found = streams.Weighted.of(weight, means, sums, split.analysis.layout.dtype)
            return split.devices.spread(found)

        def result(number: int, batch: Any) -> streams.Weighted:
            analyser.expect(self._params, batch)
            if number == 0 and bases is None:
                check_signs(analyser, self._params, batch)
            return of_batch(self._params, batch, bases, self._key, number)

        return streams.add_up(result, streams.read(self._caller, self._batches, self._progress))


@jax.jit
def _estimate(found: streams.Weighted) -> tuple[statistics.Curvature, Array]:
    """The curvature, and whether it is finite."""
    state = Measurement(found.mean(), found.sums[0]).state()
    return statistics.estimate(state), statistics.is_finite(state)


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
def _eigenvalues(found: streams.Weighted) -> Parts:
    squares, means = found.mean()
    scores = [centring.per_root_mass(*pair) for pair in means]
    return {k: jnp.maximum(a - sum(s[k] ** 2 for s in scores), 0) for k, a in squares.items()}


def kfac(
    loss: LossFunction,
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The K-FAC curvature of the loss on all `batches` as one. They are read once.

    The block of a layer with inputs `a` and output cotangents `g` is

        G ≈ mean(a aᵀ) ⊗ sum(g gᵀ)

    over the layer's rows. A batch weighs as much as its loss is divided by.

    Args:
        loss: a function of the parameters and a batch, which returns a scalar.
        params: where the curvature is taken.
        batches: an iterable of batches.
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
    return Fitting("kfac", analyser, params, batches, key, progress)("kfac").operator


@lenient
def ekfac(
    loss: LossFunction,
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
        batches: an iterable of batches that can be read twice.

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
    return Fitting("ekfac", analyser, params, batches, key, progress)("ekfac").operator
