"""The exact Gauss-Newton matrix, Hessian and empirical Fisher matrix, known by their products."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base import complex_leaves, meshes
from kfac_tags._base.flags import lenient, lenient_methods
from kfac_tags.blocks.layout import Leaves
from kfac_tags.curvature.operators import Operator, ravel_leaves, unravel_leaves
from kfac_tags.estimation.analyser import Analyser, check_likelihood
from kfac_tags.estimation.options import Options, Purpose
from kfac_tags.estimation.passes import by_example, centring, probes
from kfac_tags.estimation.passes.checks import check_labels
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import weighted
from kfac_tags.estimation.splitting.joining import Joining, Weighted
from kfac_tags.estimation.splitting.parts import Index, Whole
from kfac_tags.estimation.splitting.split_batch import SplitBatch, Totals
from kfac_tags.estimation.splitting.streams import Stream
from kfac_tags.kernels.mapping import map_model
from kfac_tags.kernels.reductions import dot
from kfac_tags.tracer.running.forward_mode import pushforward

Product = Callable[[Forward, Leaves], Leaves]


def _hessian(forward: Forward, vector: Leaves) -> Leaves:
    scalar = functools.partial(forward.scalar, forward.analysis.original)
    return pushforward(jax.grad(scalar), forward.params)(forward.like_params(vector))


def _empirical_fisher(forward: Forward, vector: Leaves) -> Leaves:
    """The product of the empirical Fisher matrix with `vector`.

    An example's values of negative weight make a gradient of their own, whose outer product is
    subtracted.
    """
    slopes, tangents = probes.gradients(forward), forward.push(vector)

    def of_sign(weights: list[Array], sign: int) -> by_example.Cotangents:
        losses = (dataclasses.replace(f, weight=w) for f, w in zip(forward.losses, weights))
        roots = list(map(weighted, losses, slopes))
        along = by_example.totals(forward, by_example.inner(forward, roots, tangents))
        return by_example.scaled(forward, roots, sign * along)

    positive = [f.weight for f in forward.losses]
    found = of_sign(positive, 1)
    if forward.analysis.has_weights:
        negative = [jnp.abs(w) - own for w, own in zip(forward.signed_weights, positive)]
        found = jax.tree.map(jnp.add, found, of_sign(negative, -1))
    return forward.pull(found)[0]


_PURPOSES: dict[Product, Purpose] = {
    Forward.gauss_newton: Purpose.LIKELIHOOD,
    _hessian: Purpose.HESSIAN,
    _empirical_fisher: Purpose.ESTIMATE,
}


class _Products:
    """The compiled products of an exact operator, which are the static part of its pytree."""

    def __init__(self, name: str, product: Product, analyser: Analyser, progress: bool) -> None:
        self._name = name
        self._product = product
        self._analyser = analyser
        self._progress = progress
        self._joining = Joining(analyser, with_penalty=product is _hessian)
        self._compiled = meshes.compiled(self._of_batch)

    def __str__(self) -> str:
        return self._name

    def stream(self, params: Any, batches: Iterable[Any]) -> Stream:
        stream = Stream(self._name, self._analyser, params, batches, self._progress)
        stream.reads_again = True
        return stream

    def __call__(self, params: Any, stream: Stream, vectors: Leaves) -> Leaves:
        """The products of all batches as one with a stack of `vectors`."""
        whole = self._joining.whole(params, stream)
        found = self._joining.add_up(
            params, stream, lambda _, batch: self._compiled(params, batch, whole, vectors)
        )
        return _images(found, vectors)

    def _of_batch(self, params: Any, batch: Any, whole: Whole, vectors: Leaves) -> Weighted:
        """A batch's products, and the mean scores to take out of them."""
        analyser, dtype = self._analyser, next(iter(vectors.values())).dtype

        def of_part(forward: Forward, _: Index) -> Totals[Any, Array]:
            product = functools.partial(self._product, forward)
            means = centring.mean_scores(forward) if self._product is Forward.gauss_newton else ()
            images = map_model(product, {i: vectors[i] for i in forward.params})
            return Totals((images, [(m.gradient, m.mass) for m in means]), forward.count)

        split = SplitBatch(analyser, params, batch, whole)
        means, count, _ = split.reduce(of_part)
        return Weighted.of(split.weight(count), means, None, dtype)


@meshes.compiled
def _images(found: Weighted, vectors: Leaves) -> Leaves:
    """The products of all batches as one."""
    images, scores = found.mean()
    for score in (centring.per_root_mass(*pair) for pair in scores):
        slopes = jax.vmap(functools.partial(dot, score))(vectors)
        images = {i: a - jnp.tensordot(slopes, score[i], 0) for i, a in images.items()}
    return {
        i: images[i].astype(a.dtype) if i in images else jnp.zeros_like(a)
        for i, a in vectors.items()
    }


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["params", "batches"], meta_fields=["products"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
@lenient_methods
class ExactOperator(Operator):
    """Each product reads all batches once."""

    products: _Products
    params: Any
    batches: Any

    def __repr__(self) -> str:
        return f"<{self.products} operator: {self.size:,} parameters>"

    @property
    def _shapes(self) -> Any:
        wide = any(jnp.result_type(a) == jnp.float64 for a in jax.tree.leaves(self.params))
        dtype = jnp.float64 if wide else jnp.float32
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(jnp.shape(a), dtype), self.params)

    def _products(self, rows: Array) -> Array:
        unravel = functools.partial(unravel_leaves, tuple(jax.tree.leaves(self._shapes)))
        return jax.vmap(ravel_leaves)(self.times(dict(enumerate(jax.vmap(unravel)(rows)))))

    def times(self, vectors: Leaves) -> Leaves:
        """The products with a stack of `vectors`, which need hold only the trained leaves."""
        stream = self.batches
        if not isinstance(stream, Stream):
            stream = self.products.stream(self.params, stream)
        return self.products(self.params, stream, vectors)


@lenient
def _operator(
    name: str,
    product: Product,
    loss: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    progress: bool,
    options: dict[str, Any],
) -> Operator:
    analyser = Analyser(loss, Options.of(options), needs_blocks=False, purpose=_PURPOSES[product])
    products, params = _Products(name, product, analyser, progress), complex_leaves.split(params)
    stream = products.stream(params, batches)
    # A fault in the loss shows now, and not at the first product.
    analysis = analyser.for_batch(params, stream.first)
    if product is Forward.gauss_newton:
        check_likelihood(analysis)
        check_labels(analyser, params, stream.first)
    return ExactOperator(products, params, batches if stream.is_list else stream)


def ggn(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The Gauss-Newton matrix of the tagged or recognised losses, which `kfac` approximates.

    With the Jacobian `J` of a loss's inputs and that loss's Hessian `H`, it is `G = Σ Jᵀ H J`.
    Batches are weighed as in `kfac`.

    Args:
        loss, params, progress, **options: as in `kfac`.
        batches: an iterable of batches, which each product reads.

    Returns:
        An `Operator`, each of whose products reads all batches.

    References:
        Schraudolph, Fast Curvature Matrix-Vector Products for Second-Order Gradient Descent, 2002.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print((kt.ggn(loss, w, [x]) @ w).round(3))
        [[1.]
         [4.]]
    """
    return _operator("ggn", Forward.gauss_newton, loss, params, batches, progress, options)


def hessian(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The Hessian `∇²loss` on all `batches` as one, with its untagged terms.

    Args:
        loss: a function of the parameters and a batch. It may compute any scalar.
        params, batches, progress, **options: as in `ggn`.

    Returns:
        An `Operator`, each of whose products reads all batches.

    References:
        Pearlmutter, Fast Exact Multiplication by the Hessian, 1994.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: (x * w**3).sum()
        >>> print(kt.hessian(loss, jnp.ones(2), [jnp.array([1.0, 2.0])]).to_dense())
        [[ 6.  0.]
         [ 0. 12.]]
    """
    return _operator("hessian", _hessian, loss, params, batches, progress, options)


def empirical_fisher(
    loss: Callable[..., Any],
    params: chex.ArrayTree,
    batches: Iterable[chex.ArrayTree],
    *,
    progress: bool = False,
    **options: Any,
) -> Operator:
    """The sum of `u uᵀ` over the examples, where `u` sums `√weight · ∇value` over its loss values.

    For the mean of one loss value per example, that is the mean of `∇loss ∇lossᵀ`.

    Args:
        loss, params, batches, progress, **options: as in `ggn`.

    Returns:
        An `Operator`, each of whose products reads all batches.

    References:
        Kunstner et al., Limitations of the Empirical Fisher Approximation for Natural Gradient
        Descent, 2019.

    Examples:
        >>> import jax.numpy as jnp, kfac_tags as kt
        >>> loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> print(kt.empirical_fisher(loss, w, [x]).diagonal().round(3))
        [[ 2.]
         [32.]]
    """
    return _operator(
        "empirical_fisher", _empirical_fisher, loss, params, batches, progress, options
    )
