"""Large weights are matched by their strides, with the same result as by numbering them."""

import tracemalloc

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import kfac_tags as kt
from kfac_tags.graph_matcher.params import positions
from tests.reference import regression

MODELS = {
    "tied": lambda w, x: jnp.tanh(x @ w[0]) @ w[0].T,
    "layers": lambda w, x: jnp.tanh(x @ w[0]) @ w[1] @ w[0],
    "fused": lambda w, x: sum(x @ part for part in jnp.split(w[1], 2, 1)),
    "overlapping": lambda w, x: x @ w[0, :, :3] + x @ w[0, :, 1:4],
    "heads": lambda w, x: jnp.einsum("ni,ihd->nhd", x, w[1].reshape(len(w[0]), 2, -1)),
    "scanned twice": lambda w, x: lax.scan(lambda h, a: (jnp.tanh(h @ a) @ a.T, None), x, w)[0],
}


def report(name, width):
    w, x = (jax.ShapeDtypeStruct(s, "float32") for s in ((2, width, width), (5, width)))
    return kt.explain(regression(MODELS[name]), w, x)


@pytest.mark.parametrize("name", MODELS)
def test_strides_give_the_blocks_that_numbering_gives(name, monkeypatch):
    def blocks():
        layout = report(name, 6)._analysis.layout
        return [(b.name, b.source.shape, b.size, b.tied) for b in layout.blocks], layout.diagonals

    numbered = blocks()
    monkeypatch.setattr(positions, "MOST_NUMBERED", 0)
    assert blocks() == numbered


@pytest.mark.parametrize("name", MODELS)
def test_explain_takes_no_memory_of_a_weights_size(name):
    tracemalloc.start()
    try:
        entries = report(name, 8192).entries
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert ("FALLBACK" in entries[0].note) == (name == "overlapping")
