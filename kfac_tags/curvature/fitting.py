"""K-FAC and EK-FAC over a data set."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import devices
from kfac_tags._base.errors import check_choice, here
from kfac_tags.blocks import factors, statistics
from kfac_tags.curvature import streams
from kfac_tags.curvature.block_operators import (
    BlockOperator,
    EigenOperator,
    KroneckerOperator,
    Spectrum,
)
from kfac_tags.curvature.estimator import check_state
from kfac_tags.curvature.operators import Operator
from kfac_tags.estimation import probes
from kfac_tags.estimation.analyser import Models
from kfac_tags.estimation.analysis import LossFunction, Options
from kfac_tags.estimation.batches import Found, Passes
from kfac_tags.estimation.forward import Forward
from kfac_tags.estimation.measure import measure
from kfac_tags.estimation.squares import Bases, Parts, Squares
from kfac_tags.optim.rules.natural import check_key


class Fitted(NamedTuple):
    operator: BlockOperator
    weight: Array  # the loss values of non-zero weight
    extra: Any


class Fitting:
    """Streams over batches.

    Args:
        prepare: may change the losses' weights, and returns something more to add up.
    """

    def __init__(
        self,
        caller: str,
        models: Models,
        params: Any,
        batches: Iterable[Any],
        key: Array | None,
        progress: bool,
        prepare: Callable[[Forward], Any] = lambda _: None,
    ) -> None:
        self._caller, self._models, self._params, self._batches = caller, models, params, batches
        self._key = jax.random.key(0) if key is None else key
        self._progress, self._prepare = progress, prepare
        check_key(self._key)

    def __call__(self, method: str) -> Fitted:
        check_choice("method", method, ("kfac", "ekfac"))
        streams.check_batches(self._caller, self._batches, again=method == "ekfac")
        sums, extra = self._add_up(self._factors, None)
        layout, version = self._models.layouts[0], jnp.asarray(statistics.FORMAT, jnp.int32)
        curvature = jax.jit(statistics.estimate)(sums)
        self._check_finite(jax.jit(statistics.is_finite)(sums))
        operator = KroneckerOperator(layout, version, curvature)
        if method == "kfac":
            return Fitted(operator, sums.weight, extra)
        bases = operator.spectrum().bases
        (count, squares), _ = self._add_up(_eigenvalues, bases)
        if (
            not isinstance(count, jax.core.Tracer)
            and not 0.5 <= (count + 1) / (sums.weight + 1) <= 2
        ):
            raise ValueError(
                f"`{self._caller}` ({here()}) read {sums.weight:.0f} loss values the first time "
                f"and {count:.0f} the second. Pass batches that start anew at each reading."
            )
        values = _divide(squares, count)
        return Fitted(EigenOperator(layout, version, Spectrum(bases, values)), count, extra)

    def _factors(self, forward: Forward, key: Array, _: None) -> statistics.EstimatorState:
        sums = measure(forward, key)
        # A batch of another shape may be matched in another way.
        check_state(sums, self._models.layouts[0])
        return sums

    def _check_finite(self, is_finite: Array) -> None:
        if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
            raise ValueError(
                f"`{self._caller}` ({here()}) found a curvature that is not finite. "
                "`find_non_finite(loss, params, batch)` names the first layer at fault."
            )

    def _add_up(self, look: Callable[[Forward, Array, Any], Any], given: Any) -> tuple[Any, Any]:
        def of_batch(params: Any, batch: Any, given: Any, key: Array, number: int) -> Any:
            passes = Passes(self._models, params, batch)

            def part(forward: Forward, index: Any) -> Found:
                extra = self._prepare(forward)
                drawn = jax.random.fold_in(key, number * passes.count + index)
                return Found(sums=(look(forward, drawn, given), extra))

            return passes.over(part).sums

        compiled, total = devices.compiled(of_batch), None
        for i, batch in enumerate(streams.read(self._caller, self._batches, self._progress)):
            new = compiled(self._params, batch, given, self._key, i)
            # Waiting keeps the batches from piling up in the queue of the device.
            total = jax.block_until_ready(new if total is None else _add(total, new))
        assert total is not None
        return total


@jax.jit
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


@jax.jit
def _divide(tree: Any, count: Array) -> Any:
    return jax.tree.map(lambda a: a * factors.reciprocal(count), tree)


def _eigenvalues(forward: Forward, key: Array, bases: Bases) -> tuple[Array, Parts]:
    """The diagonal of the batch's curvature in `bases`, times the batch's weight."""
    squares, mode = Squares(forward, forward.model.layout, bases), forward.model.options.mode
    if mode == "exact":
        total = probes.sum_exact(forward, squares, by_example=True)
    else:
        probe = probes.sampled if mode == "sampled" else probes.empirical
        total = squares(probe(forward, key), signed=True)
    for samples, unsigned in probes.mean_scores(forward):
        mean = squares.of_sum(forward.pull(unsigned)[0])
        total = {name: jnp.maximum(a - mean[name] / samples, 0) for name, a in total.items()}
    return forward.count, {name: forward.count * a for name, a in total.items()}


def kfac(
    loss: LossFunction,
    params: Any,
    batches: Iterable[Any],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The K-FAC curvature of the mean loss over `batches`, which are read once.

    A batch weighs as many as it has loss values of non-zero weight. Without a `key`, a fixed one
    is used. `progress` counts the batches on standard error. The other arguments are those of
    `Estimator`.
    """
    models = Models(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    return Fitting("kfac", models, params, batches, key, progress)("kfac").operator


def ekfac(
    loss: LossFunction,
    params: Any,
    batches: Iterable[Any],
    *,
    mode: str = "sampled",
    sharing: str = "expand",
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """K-FAC's eigenvectors, with the curvature along each as its eigenvalue (George et al., 2018).

    It reads `batches` twice. The arguments are those of `kfac`.
    """
    models = Models(loss, Options.of({"mode": mode, "sharing": sharing, **options}))
    return Fitting("ekfac", models, params, batches, key, progress)("ekfac").operator
