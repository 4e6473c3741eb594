"""Loaders as people have them give the result of a clean list."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from tqdm import tqdm

import kfac_tags as kt
from kfac_tags.estimation.splitting import streams
from tests.reference import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
BATCHES = [np.random.default_rng(i).normal(size=(16, 4)) * (i + 1) for i in range(3)]


def loss(w, x):
    return ((x @ w - 1) ** 2).mean()


def refilling(wrap):
    raw = np.empty(BATCHES[0].nbytes + 64, np.uint8)
    # JAX does not copy a buffer that is aligned.
    buffer = raw[-raw.ctypes.data % 64 :][: BATCHES[0].nbytes].view(float).reshape(16, 4)
    for batch in BATCHES:
        buffer[:] = batch
        yield wrap(buffer)


class WithoutLength:
    def __iter__(self):
        return iter(BATCHES)

    def __len__(self):
        raise TypeError("It streams.")


LOADERS = {
    "generator": lambda: iter(BATCHES),
    "tqdm of a generator": lambda: tqdm((b for b in BATCHES), disable=True),
    "without a length": WithoutLength,
    "empty batches": lambda: [BATCHES[0][:0], *BATCHES, BATCHES[0][:0]],
    "refilling": lambda: refilling(lambda a: a),
    "refilling through JAX": lambda: refilling(jnp.asarray),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_result_of_its_list(name):
    w, x, make = normal(4, 1), np.vstack(BATCHES), LOADERS[name]
    expected, exact = 2 * x.T @ x / len(x), kt.ggn(loss, w, make(), progress=True)
    assert_close([exact @ w, exact @ w], [expected @ w] * 2)
    influence = kt.influence(loss, w, make(), damping=0.0, mode="exact")
    assert_close(influence.curvature.to_dense(), expected)
    slopes = 2 * (x @ w - 1) * x
    scores = influence.scores(x[:2], make(), max_query_bytes=1)
    assert_close(scores, slopes[:2] @ np.linalg.solve(expected, slopes.T) / len(x))


def test_a_generator_that_is_too_large_to_keep_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "MOST_KEPT_BYTES", 600)
    with pytest.raises(ValueError, match=r"test_loaders\.py:\d+.*starts anew"):
        kt.ekfac(loss, normal(4, 1), iter(BATCHES))


def test_a_function_that_has_changed_is_not_taken_from_a_cache():
    w, x, settings = normal(4, 1), BATCHES[0], {}
    influence, posterior = kt.influence(loss, w, [x]), kt.laplace(loss, w, [x])
    model = lambda w, x: x @ w * settings["gain"] + settings["shift"]
    query = lambda w, x: model(w, x).sum()
    scores = []
    for settings["gain"], settings["shift"] in (1, np.zeros(1)), (2, np.zeros(1)), (2, np.ones(1)):
        assert_close(posterior.predict(model, x).mean, model(w, x))
        scores.append(influence.scores(x, [x], query_loss=query))
    assert_close(scores[1], 2 * scores[0])


@pytest.mark.slow
@pytest.mark.parametrize("use", ["influence", "predict", "ggn"])
def test_what_a_loss_closes_over_goes_with_its_owner(use):
    def run():
        w, x, base = normal(4, 1), BATCHES[0], normal(300, 300)
        model = lambda w, x: x @ base[:4, :4] @ w
        own = lambda w, x: (model(w, x) ** 2).mean()
        if use == "influence":
            kt.influence(own, w, [x]).scores(x, [x], query_loss=own)
        elif use == "predict":
            kt.laplace(own, w, [x]).predict(model, x)
        else:
            kt.ggn(own, w, iter([x])) @ w
        return weakref.ref(base)

    first, _ = run(), run()
    gc.collect()
    assert first() is None
