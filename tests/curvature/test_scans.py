"""Influence at scale: subsets, tokens, low ranks, groups, micro-batches, devices and resuming."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from kfac_tags.curvature.scoring import products
from tests.estimation.test_devices import mesh
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = pytest.mark.usefixtures("x64")
DAMPING = 0.05


def model(p, x):
    return jnp.tanh(jnp.cumsum(x @ p["u"], 1) * p["s"]) @ p["v"]


def loss(p, batch):
    x, mask = batch
    return ((model(p, x) - 1) ** 2 * mask).sum() / mask.sum()


class Problem:
    """Eight masked sequences, with the gradient of each token's loss by plain JAX."""

    def __init__(self):
        self.params = draw(s=(4,), u=(5, 4), v=(4,))
        self.mask = np.float64(np.arange(3) <= np.arange(8)[:, None] % 3)
        self.batch = np.asarray(normal(8, 3, 5)), self.mask
        flat, unravel = ravel_pytree(self.params)
        values = lambda v: (model(unravel(v), self.batch[0]) - 1) ** 2 * self.mask
        self.tokens = np.asarray(jax.jit(jax.jacrev(values))(flat))
        self.queries = self.tokens.sum(1) / self.mask.sum(1, keepdims=True)
        self.fitted = self.fit()

    def fit(self, **options):
        return kt.influence(
            loss, self.params, [self.batch], damping=DAMPING, mode="exact", **options
        )

    def directions(self, matrix=None):
        matrix = self.fitted.curvature.to_dense() if matrix is None else matrix
        return np.linalg.solve(matrix + DAMPING * np.eye(28), self.queries.T).T

    def scores(self, directions=None):
        """[query, example, token]."""
        directions = self.directions() if directions is None else directions
        return np.einsum("qp,etp->qet", directions, self.tokens) / self.mask.sum()

    def parts(self):
        return [tuple(a[i : i + 2] for a in self.batch) for i in range(0, 8, 2)]


@pytest.fixture(scope="module")
def of():
    with jax.enable_x64():
        return Problem()


def test_tokens_of_batches_of_different_lengths(of):
    first, rest = (tuple(a[at] for a in of.batch) for at in (np.s_[:1, :1], np.s_[1:]))
    assert_close(of.fitted.scores(of.batch, [first, rest], per_token=True), of.scores())


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [lambda a: a.T, jnp.ravel, lambda a: a.T.ravel()])
def test_tokens_are_found_however_the_loss_lays_them_out(of, arrange):
    def other(p, batch):
        out, mask = arrange(model(p, batch[0])), arrange(batch[1])
        return (kt.squared_error(out, 1.0) * mask).sum() / mask.sum()

    fitted = kt.influence(other, of.params, [of.batch], damping=DAMPING, method="kfac")
    expected = of.scores(of.directions(fitted.curvature.to_dense()))
    assert_close(fitted.scores(of.batch, [of.batch], per_token=True), expected)


def test_subset(of):
    fitted = of.fit(subset="u")
    directions = of.directions(fitted.curvature.to_dense())
    directions[:, :4] = directions[:, 24:] = 0
    assert_close(fitted.scores(of.batch, [of.batch]), of.scores(directions).sum(2))


def test_low_rank_is_the_truncated_singular_value_decomposition(of):
    directions = of.directions()
    u, s, vt = np.linalg.svd(directions[:, 4:24].reshape(8, 5, 4), full_matrices=False)
    directions[:, 4:24] = (u[..., :2] * s[:, None, :2] @ vt[:, :2]).reshape(8, 20)
    expected = of.scores(directions)
    assert_close(of.fitted.scores(of.batch, [of.batch], rank=2, per_token=True), expected)
    top = of.fitted.top_k(of.batch, [of.batch], 3, rank=2)
    assert_close(top.scores, -np.sort(-expected.sum(2))[:, :3])


def test_queries_go_in_groups_and_gradients_in_strips(of, monkeypatch):
    monkeypatch.setattr(products, "ELEMENTS", 64)
    fitted, three = of.fit(), {"max_query_bytes": 3 * 28 * 8}
    assert_close(fitted.scores(of.batch, [of.batch], **three), of.scores().sum(2))


@pytest.mark.slow
def test_micro_batches(of):
    fitted, expected = of.fit(micro_batch_size=3), of.scores()
    assert_close(fitted.scores(of.batch, [of.batch], per_token=True), expected)
    assert_close(fitted.self_influence([of.batch]), np.diag(expected.sum(2)))


@pytest.mark.eight_devices
def test_devices(of):
    batch = jax.device_put(of.batch, NamedSharding(mesh(AxisType.Auto), P("data")))
    fitted = kt.influence(loss, of.params, [batch], damping=DAMPING, mode="exact")
    assert_close(fitted.scores(batch, [batch]), of.scores().sum(2))


def test_refined_scores_are_those_of_the_exact_gauss_newton_matrix(of):
    outer = lambda out: ((out - 1) ** 2 * of.mask).sum() / of.mask.sum()
    exact = gauss_newton(lambda p: model(p, of.batch[0]), outer, of.params)
    expected, refined = of.scores(of.directions(exact)).sum(2), of.fitted.refined(of.parts())
    first = of.parts()[0]
    assert_close(refined.scores(first, of.parts()), expected[:2], 1e-7)
    assert_close(refined.self_influence([first]), np.diag(expected)[:2], 1e-7)
    with pytest.warns(kt.ConvergenceWarning):
        of.fitted.refined(of.parts(), max_steps=1).scores(first, [first])


@pytest.mark.slow
def test_a_scan_resumes_under_other_rounding_but_not_with_other_parameters(tmp_path):
    def narrow(p, x):
        x, u, v = (a.astype(jnp.bfloat16) for a in (x, p["u"], p["v"]))
        return kt.squared_error((jnp.tanh(x @ u) @ v).astype(float), 1.0).mean()

    params, x = draw(u=(8, 16), v=(16, 2)), normal(64, 8)
    fit = lambda p, **options: kt.influence(narrow, p, [x], mode="empirical", **options)
    first, again = (
        fit(params).scores(x[:3], [x], checkpoints=tmp_path),
        fit(params, micro_batch_size=24),
    )
    resumed = again.scores(x[:3], [x, x], checkpoints=tmp_path)
    np.testing.assert_array_equal(resumed[:, :64], first)
    assert 1e-4 < np.abs(resumed[:, 64:] - first).max() / np.abs(first).max() < 0.05
    with pytest.raises(ValueError, match="parameters"):
        fit(params | {"v": params["v"] * 1.01}).scores(x[:3], [x], checkpoints=tmp_path)


def test_each_file_of_a_folder_belongs_to_one_scan(of, tmp_path):
    scan = lambda fitted: fitted.scores(of.batch, of.parts(), checkpoints=tmp_path)
    expected = scan(of.fitted)
    (tmp_path / "scores-0-0.npz").unlink()
    with pytest.raises(ValueError, match="curvature or damping"):
        scan(of.fit(method="kfac"))
    assert not (tmp_path / "scores-0-0.npz").exists()
    for number, length in enumerate((0, 100), 1):
        os.truncate(tmp_path / f"scores-0-{number}.npz", length)
    assert_close(scan(of.fitted), expected)
    assert len([np.load(path).close() for path in tmp_path.iterdir()]) == 4
    with pytest.raises(ValueError, match="is a URL"):
        of.fitted.scores(of.batch, of.parts(), checkpoints=pathlib.Path("gs://bucket/scan"))


def test_a_scan_resumes_and_refuses_the_folder_of_another(of, tmp_path):
    def killed():
        yield from of.parts()[:3]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        of.fitted.scores(of.batch, killed(), checkpoints=tmp_path)
    # A mark in a stored result shows that it is not computed again.
    with np.load(tmp_path / "scores-0-2.npz") as stored:
        marked = {"scores": stored["scores"] + 1, "digest": stored["digest"]}
    np.savez(tmp_path / "scores-0-2.npz", **marked)
    expected = of.scores().sum(2) + (np.arange(8) // 2 == 2)
    assert_close(of.fitted.scores(of.batch, of.parts(), checkpoints=tmp_path), expected)
    with pytest.raises(ValueError, match=r"test_scans.*another scan.*batch 0"):
        of.fitted.scores(of.batch, of.parts()[::-1], checkpoints=tmp_path)
    with pytest.raises(ValueError, match="curvature or damping"):
        of.fit(method="kfac").scores(of.batch, of.parts(), checkpoints=tmp_path)
