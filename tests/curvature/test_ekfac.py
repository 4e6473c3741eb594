import jax
import numpy as np
import pytest

import kfac_tags as kt
from tests.curvature import networks
from tests.reference import (
    assert_close,
    draw,
    indices,
    keep_blocks,
    normal,
    regression,
    true_curvature,
)

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
@pytest.mark.parametrize("network", networks.ALL)
def test_ekfac_is_the_projection_of_the_exact_block_and_so_never_further(network):
    model, params, x, layers = network()
    places = [[indices(params)[name] for name in layer] for layer in layers]
    exact = keep_blocks(true_curvature(model, params, x), *places)
    plain, corrected = (
        np.asarray(make(regression(model), params, [x], mode="exact").to_dense())
        for make in (kt.kfac, kt.ekfac)
    )
    assert_close(plain @ corrected, corrected @ plain)
    # What is left is orthogonal to every matrix with these eigenvectors.
    for other in (np.eye(len(exact)), plain, corrected, corrected @ corrected):
        assert_close((corrected * other).sum(), (exact * other).sum())
    for place in places:
        at = np.ix_(*[np.concatenate([a.ravel() for a in place])] * 2)
        assert (
            np.linalg.norm((corrected - exact)[at]) <= np.linalg.norm((plain - exact)[at]) + 1e-12
        )


@pytest.mark.parametrize("network", [networks.mlp, networks.tied_recurrent])
def test_sampled_eigenvalues_have_the_exact_sum_on_average(network):
    model, params, x, _ = network()
    found = kt.ekfac(regression(model), params, [x] * 600).trace()
    assert_close(found, np.trace(true_curvature(model, params, x)), 0.08)


def test_unequal_batches_change_nothing():
    model, params, x, _ = networks.mlp()
    whole, split = (
        kt.ekfac(regression(model), params, batches, mode="exact").to_dense()
        for batches in ([x], [x[:1], x[1:]])
    )
    assert_close(split, whole)


def test_centred_scores_of_one_output_give_their_total_variance():
    w, x = draw(w=(3,))["w"], normal(9, 3) + 2
    loss = lambda w, x: kt.log_density(x @ w, centre=True).mean()
    assert_close(kt.ekfac(loss, w, [x], key=jax.random.key(1)).trace(), x.var(0).sum())
    assert_close(kt.ggn(loss, w, [x]).to_dense(), np.cov(x.T, bias=True))
