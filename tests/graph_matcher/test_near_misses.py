"""A random loss gets the dense Gauss-Newton matrix of the user's own function, or is refused."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot, relu, sigmoid, softmax, softplus

import kfac_tags as kt
from tests.graph_matcher.loss_spellings import pick
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = pytest.mark.usefixtures("x64")
bce = optax.sigmoid_binary_cross_entropy
NOISE = 0.5 * np.eye(3) + 0.5 / 3


def keras(z, b):
    p = softmax(z)
    return -(b["soft"] * jnp.log(jnp.clip(p / p.sum(-1, keepdims=True), 1e-30, 1))).sum(-1)


def transposed_huber(z, b):
    size, delta = abs(z - b["real"]).T, b["share"].T[::-1]
    return jnp.where(size < delta, size * size / 2, delta * (size - delta / 2)).T


# Each gives values whose leading axis is that of the examples. None of these may be refused.
USUAL = {
    "cross-entropy": lambda z, b: optax.softmax_cross_entropy_with_integer_labels(z, b["label"]),
    "keras": keras,
    "one-hot pick": lambda z, b: -jnp.log((softmax(z) * b["one-hot"]).sum(-1)),
    "binary": lambda z, b: bce(z, b["share"]),
    "square": lambda z, b: (z - b["real"]) ** 2,
    "huber": lambda z, b: optax.huber_loss(z, b["real"], delta=b["share"]),
    "poisson": lambda z, b: jnp.exp(z) - b["count"] * z,
    "poisson of a rate": lambda z, b: (rate := softplus(z)) - b["count"] * jnp.log(rate),
    "guarded poisson": lambda z, b: jnp.exp(z) - b["count"] * jnp.log(jnp.exp(z) + 1e-7),
    "poisson density": lambda z, b: -jax.scipy.stats.poisson.logpmf(b["count"], jnp.exp(z)),
    "gamma": lambda z, b: b["share"] * jnp.exp(-z) + z,
    "log-cosh": lambda z, b: optax.log_cosh(z, b["real"]),
    "pseudo-huber": lambda z, b: jnp.sqrt(1 + (z - b["real"]) ** 2),
    "exponential": lambda z, b: jnp.exp(-jnp.sign(b["real"]) * z),
    "squared hinge": lambda z, b: relu(1 - jnp.sign(b["real"]) * z) ** 2,
    "expectile": lambda z, b: jnp.where(z > b["real"], 0.8, 0.2) * (z - b["real"]) ** 2,
    "fourth power": lambda z, b: (z - b["real"]) ** 4,
    "barrier": lambda z, b: bce(z, b["share"]) + relu(abs(z) - 10) ** 2,
    "soft barrier": lambda z, b: bce(z, b["share"]) + 1e-3 * softplus(z - 12),
    "huber as a difference": lambda z, b: (
        b["share"] * (e := z - b["real"]) ** 2 - b["share"] * relu(abs(e) - 1) ** 2
    ),
    "transposed huber": transposed_huber,
}
# These are not convex in the model's outputs, or only as functions of a whole row.
OTHERS = {
    "label noise": lambda z, b: -jnp.log(pick(softmax(z) @ NOISE, b["label"])),
    "soft pick": lambda z, b: -jnp.log((softmax(z) * b["soft"]).sum(-1)),
    "several positives": lambda z, b: (
        -jnp.log((jnp.exp(z) * b["share"]).sum(-1) / jnp.exp(z).sum(-1))
    ),
    "ensemble": lambda z, b: -jnp.log(pick(softmax(jnp.stack([z, -z, 2 * z])).mean(0), b["label"])),
    "wide guard": lambda z, b: -jnp.log(sigmoid(z) + 0.01),
    "focal": lambda z, b: optax.sigmoid_focal_loss(z, b["share"]),
    "cauchy": lambda z, b: jnp.log1p((z - b["real"]) ** 2),
    "entropy": lambda z, b: (softmax(z) * log_softmax(z)).sum(-1),
    "smooth maximum": lambda z, b: logsumexp(z, -1),
    "absolute": lambda z, b: abs(z - b["real"]),
}
REDUCTIONS = {
    "mean": lambda v, b: v.mean(),
    "sum": lambda v, b: v.sum(),
    "signed": lambda v, b: (v.reshape(len(v), -1).sum(1) * b["real"][:, 0]).mean(),
    "weighted": lambda v, b: v.reshape(len(v), -1).mean(1) @ b["share"][:, 0] / b["share"].sum(),
    "scan": lambda v, b: lax.scan(lambda total, row: (total + row.sum(), None), 0.0, v)[0],
}


def problem(scale=1.0):
    labels = jnp.arange(6) % 3
    batch = {"x": scale * normal(6, 2), "label": labels, "one-hot": one_hot(labels, 3)}
    batch |= {"soft": optax.smooth_labels(batch["one-hot"], 0.2), "real": normal(6, 3, seed=2)}
    batch |= {"share": sigmoid(normal(6, 3, seed=3)), "count": np.arange(18.0).reshape(6, 3) % 4}
    return draw(w=(2, 3), b=(3,)), batch


def model(p, b):
    return b["x"] @ p["w"] + p["b"]


def check(outer, scale=1.0):
    params, batch = problem(scale)
    found = kt.ggn(lambda p, b: outer(model(p, b), b), params, [batch]).to_dense()
    expected = gauss_newton(lambda p: model(p, batch), lambda z: outer(z, batch), params)
    assert_close(found, expected, 1e-7)


TERM = st.tuples(
    st.sampled_from([*USUAL, *OTHERS]),
    st.sampled_from(list(REDUCTIONS)),
    st.sampled_from([1.0, 0.3, -0.5]),
    st.sampled_from([lambda f: f, jax.jit, jax.checkpoint]),
)


@pytest.mark.slow
@hypothesis.given(st.lists(TERM, min_size=1, max_size=2), st.sampled_from([1.0, 6.0]))
def test_random_losses_get_their_own_matrix_or_are_refused(terms, scale):
    def outer(z, b):
        return sum(
            weight * REDUCTIONS[reduction](call((USUAL | OTHERS)[name])(z, b), b)
            for name, reduction, weight, call in terms
        )

    is_usual = all(name in USUAL for name, *_ in terms)
    try:
        check(outer, scale)
    except kt.NoLossError:
        assert not is_usual
        hypothesis.event("refused")


@pytest.mark.slow
@pytest.mark.parametrize("name", USUAL)
def test_usual_losses_are_not_refused(name):
    check(lambda z, b: USUAL[name](z, b).mean(), 10.0 if "barrier" in name else 1.0)


@pytest.mark.parametrize("name", OTHERS)
def test_no_term_is_left_out(name):
    outer = lambda z, b: OTHERS[name](z, b).mean() + (z**2).mean()
    if name == "absolute":
        return check(outer)
    with pytest.raises(kt.NoLossError, match=r"test_near_misses\.py:\d+"):
        check(outer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "huber as a difference", "log-cosh"])
def test_a_loss_without_a_name_has_the_results_of_its_tagged_twin(name):
    params, batch = problem()
    batch["share"] = jnp.ones((6, 3))
    twins = {
        "poisson": (lambda z, t: jnp.exp(z) - t * z, "count"),
        "huber as a difference": (lambda z, t: 2 * optax.huber_loss(z, t), "real"),
        "log-cosh": (optax.log_cosh, "real"),
    }
    function, target = twins[name]

    def results(values):
        loss = lambda p, b: values(model(p, b), b).mean()
        posterior, exact = (
            kt.laplace(loss, params, [batch]),
            kt.kfac(loss, params, [batch], mode="exact"),
        )
        fisher = kt.empirical_fisher(loss, params, [batch]) @ params
        return posterior.log_marginal_likelihood(), exact.to_dense(), fisher

    twin = results(lambda z, b: kt.convex_loss(function)(z, b[target]))
    assert_close(results(USUAL[name]), twin)


def test_negative_weights_keep_their_sign_in_the_empirical_fisher_and_make_no_likelihood():
    w, x, weights = normal(3), normal(6, 3, seed=2), normal(6, seed=3)
    loss = lambda w, b: (b[1] * (b[0] @ w - 1) ** 2).sum()
    slopes = 2 * (x @ w - 1)[:, None] * x
    found = kt.empirical_fisher(loss, w, [(x, weights)]).to_dense()
    assert_close(found, slopes.T * weights @ slopes)
    with pytest.raises(kt.NoLossError, match="negative weight"):
        kt.laplace(loss, w, [(x, weights)])
