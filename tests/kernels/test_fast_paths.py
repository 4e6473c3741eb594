"""Each fast path against its plain formula."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import kfac_tags as kt
from kfac_tags._base import devices
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.blocks.statistics import Curvature
from kfac_tags.kernels import inverses, patches, products
from tests.reference import assert_close, draw, normal, regression

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=["cpu", "default"])
def each_platform(request, monkeypatch):
    """Runs the CPU's kernels, and then the accelerators', on whatever device there is."""
    chosen = lambda *args, **branches: branches[request.param](*args)
    monkeypatch.setattr(lax, "platform_dependent", chosen)


@pytest.mark.parametrize(("width", "groups"), [(1, 1), (7, 2), (520, 2), (1001, 1)])
def test_symmetric_product_equals_the_full_one(width, groups):
    rows = normal(9, groups, width)
    assert_close(jax.jit(products.gram)(rows), np.einsum("rgi,rgj->gij", rows, rows))


def definite(groups, width, seed=0):
    rows = np.random.default_rng(seed).normal(size=(groups, width + 3, width))
    return rows.mT @ rows


@pytest.mark.usefixtures("each_platform")
def test_stacked_and_padded_inverses_equal_numpys():
    shapes = {"a": (2, 1, 5), "b": (1, 130, 129), "c": (1, 301, 7)}
    blocks = {k: (definite(g, m), 50 * definite(g, n, 1)) for k, (g, m, n) in shapes.items()}
    dampings = {"a": 0.1, "b": 30.0, "c": 2.0}
    found = jax.jit(lambda c: damped_inverse(c, dampings))(Curvature(blocks, {})).blocks
    for name, (a, b) in blocks.items():
        pi = np.sqrt(np.trace(a, 0, 1, 2) / a.shape[1] / (np.trace(b, 0, 1, 2) / b.shape[1]))
        pi, root = pi[:, None, None], dampings[name] ** 0.5
        left = np.linalg.inv(a + pi * root * np.eye(a.shape[1]))
        right = np.linalg.inv(b + root / pi * np.eye(b.shape[1]))
        v = np.asarray(normal(*shapes[name]))
        assert_close(found[name][0] @ v @ found[name][1], left @ v @ right)


@pytest.mark.usefixtures("each_platform")
def test_more_factors_than_one_stack_holds():
    every = [definite(1, 3, seed) for seed in range(35)]
    scales, ridges, gains = np.random.default_rng(0).uniform(0.5, 2, (3, 35))
    damping = inverses.Ridges(scales, ridges, gains)
    found = jax.jit(lambda *a: inverses.invert(*a, devices.ONE))(every, damping)
    for inverse, factor, scale, ridge, gain in zip(found, every, scales, ridges, gains):
        assert_close(inverse, gain * np.linalg.inv(scale * factor + ridge * np.eye(3)))


def invert_undamped(matrix):
    one = np.ones(1, "f")
    invert = lambda a: inverses.invert([a], inverses.Ridges(one, 0 * one, one), devices.ONE)
    return np.float64(jax.jit(invert)(np.float32(matrix)[None])[0][0])


@pytest.mark.usefixtures("each_platform")
def test_ill_conditioned_inverse_stays_definite_in_float32():
    basis = np.linalg.qr(definite(1, 300)[0])[0]
    matrix = (basis * np.geomspace(1e-4, 10, 300)) @ basis.T
    inverse, root = invert_undamped(matrix), np.linalg.cholesky(matrix)
    np.testing.assert_allclose(np.linalg.eigvalsh(root.T @ inverse @ root), 1, atol=0.05)


@pytest.mark.usefixtures("each_platform")
def test_failed_cholesky_recovers():
    rows = np.float32(normal(2, 40))
    values = np.linalg.eigvalsh(invert_undamped(rows.T @ rows / 2))
    assert 0 < values.min() < values.max() < 1e7


@pytest.mark.slow
@given(
    space=st.sampled_from([(7,), (6, 5), (5, 4, 4)]),
    stride=st.sampled_from([1, 1, 2]),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    padding=st.sampled_from(["SAME", "VALID"]),
    hidden=st.sampled_from(["examples", "positions"]),
    mapped=st.booleans(),
    platform=st.sampled_from(["cpu", "cpu", "default"]),
)
def test_convolution_factor_equals_that_of_jaxs_patches(
    space, stride, dilation, groups, padding, hidden, mapped, platform
):
    window = (3, 2, 2)[: len(space)]
    x, params = normal(3, 4, *space), {"w": normal(2, 4 // groups, *window), "b": normal(2)}
    strides, gaps = (stride,) * len(space), (dilation,) * len(space)
    columns = np.asarray(lax.conv_general_dilated_patches(x, window, strides, padding, None, gaps))
    mask = np.ones((3, 1, *columns.shape[2:]))
    mask[1] = 0
    if hidden == "positions":
        mask[0, 0, 0] = 0

    def conv(p, x):
        y = lax.conv_general_dilated(x, p["w"], strides, padding, None, gaps, None, groups)
        return y + p["b"].reshape(2, *[1] * len(space))

    def loss(p, x):
        y = jax.vmap(lambda a: conv(p, a[None])[0])(x) if mapped else conv(p, x)
        return (kt.squared_error(y, 0.0) * mask).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "LEAST_ROWS", 0)
        patch.setattr(patches, "LEAST_SHARED_WIDTH", 0)
        patch.setattr(lax, "platform_dependent", lambda *a, **of: of[platform](*a))
        operator = kt.kfac(loss, params, [x], mode="exact")

    # The layer is linear and its outputs are independent, so its block is the Hessian.
    v = {"w": normal(*params["w"].shape, seed=2), "b": normal(2, seed=3)}
    rows = np.moveaxis(columns * mask, 1, -1).reshape(-1, groups, v["w"][0].size)
    rows = np.repeat(rows, 2 // groups, axis=1)
    change = np.einsum("roi,oi->ro", rows, v["w"].reshape(2, -1)) + mask.reshape(-1, 1) * v["b"]
    product = 2 * np.einsum("ro,roi->oi", change, rows).reshape(v["w"].shape)
    assert_close(jax.jit(lambda o, v: o @ v)(operator, v), {"w": product, "b": 2 * change.sum(0)})


@pytest.mark.cpu_compiler
@pytest.mark.parametrize(("size", "groups"), [(7, 1), (3, 2)])
def test_convolution_in_a_branch_is_right_and_has_its_features_last(size, groups):
    def model(p, x):
        h = jnp.tanh(
            lax.conv_general_dilated(x, p["a"], (1, 1), "SAME", feature_group_count=groups)
        )
        return lax.conv(h, p["b"], (2, 2), "SAME")

    params, x = draw(a=(4, 2 // groups, 3, 3), b=(3, 4, 3, 2)), normal(2, 2, size, size)
    plain = lambda p: jnp.mean(model(p, x) ** 2)
    product = jax.jit(lambda p: jax.jvp(jax.grad(plain), (p,), (p,))[1])(params)
    assert_close(kt.hessian(regression(model), params, [x]) @ params, product)
    if groups == 1:
        opt = kt.Optimizer(regression(model), learning_rate=1, momentum=0, damping=1)
        state = opt.init(params, x, key=jax.random.key(0))
        text = jax.jit(opt.step).lower(params, state, x).compile().as_text()
        assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}
