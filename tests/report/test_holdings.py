"""`Optimizer.explain` reports what that optimizer holds and does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import kfac_tags as kt
from tests.reference import draw, normal

KEY = jax.random.key(0)
PARAMS = draw(table=(7, 3), w=(3, 5), b=(5,), scale=(5,), head=(5, 2), fixed=(2,))
ARGS = jnp.arange(4), normal(4, 2)
SPRING = {"rule": "spring", "learning_rate": 0.5, "damping": 0.1}


def loss(p, ids, y):
    h = jnp.tanh(p["table"][ids] @ p["w"] + p["b"]) * p["scale"]
    return ((jnp.tanh(h @ p["head"]) * p["fixed"] - y) ** 2).mean()


def rows(report):
    return {entry.path[2:-2]: entry for entry in report.entries}


def test_the_orthogonal_rule_shows_factors_only_for_hidden_layers():
    opt = kt.Optimizer(loss, total_steps=50, frozen="fixed", rate_multipliers={"head": 0.5})
    found = rows(report := opt.explain(PARAMS, *ARGS))
    assert {name: (e.role, e.block, e.factors) for name, e in found.items()} == {
        "table": ("embedding", "adam", ""),
        "w": ("hidden", "kronecker", "3x3 * diag(5)"),
        "b": ("hidden", "adam", ""),
        "scale": ("scale", "adam", ""),
        "head": ("head", "adam", ""),
        "fixed": ("", "none", ""),
    }
    rates = [found[name].rate for name in ("w", "head", "fixed")]
    assert rates == [pytest.approx(0.1), pytest.approx(0.05), None]
    assert report.pretrained == ()
    assert "hidden     0.1 " in str(report)


@pytest.mark.parametrize(
    ("settings", "block", "rate"),
    [
        ({"total_steps": 50, "learning_rate": 0.25}, "kronecker", 0.25),
        ({}, "kronecker", None),
        (SPRING, "exact", 0.5),
    ],
)
def test_memory_is_that_of_the_state_under_every_rule(settings, block, rate):
    opt = kt.Optimizer(loss, **settings)
    report = opt.explain(*jax.eval_shape(lambda: (PARAMS, *ARGS)))
    state = opt.init(PARAMS, *ARGS, key=KEY)
    assert report.costs.state_bytes == sum(a.nbytes for a in jax.tree.leaves(state))
    assert report.costs.step_flops > report.costs.gradient_flops
    assert (rows(report)["w"].block, rows(report)["w"].rate) == (block, pytest.approx(rate))


def test_the_rate_of_a_pretrained_weight_is_the_one_that_it_moves_at():
    def moved(**settings):
        opt = kt.Optimizer(loss, rule="orthogonal", learning_rate=lambda _: 0.1, **settings)
        params, *_ = opt.step(PARAMS, opt.init(PARAMS, *ARGS, key=KEY), *ARGS)
        return np.linalg.norm(params["w"] - PARAMS["w"]), opt.explain(PARAMS, *ARGS)

    (full, _), (slow, report) = moved(pretrained=False), moved(pretrained="w")
    assert report.pretrained == ("['w']",)
    assert rows(report)["w"].rate == pytest.approx(0.1 * slow / full, rel=1e-3)
    assert slow < full / 5


def test_the_long_side_of_an_adapter_shows_its_diagonal():
    adapted = lambda p, x: (jnp.tanh(x @ p["a"] @ p["b"]) @ p["head"]).var()
    params = jax.eval_shape(lambda: draw(a=(2048, 4), b=(4, 8), head=(8, 1)))
    entry = kt.Optimizer(adapted, total_steps=9).explain(params, jnp.ones((2, 2048))).entries[0]
    assert entry.factors == "diag(2048) * 4x4"


def test_the_transformation_reports_what_the_optimizer_does():
    settings = {"total_steps": 50, "frozen": "fixed", "pretrained": "w", "no_decay": "head"}
    tx = kt.orthogonal(loss, PARAMS, *ARGS, **settings)
    found, expected = tx.explain(PARAMS), kt.Optimizer(loss, **settings).explain(PARAMS, *ARGS)
    assert (found.entries, found.pretrained) == (expected.entries, ("['w']",))
    assert found.costs.state_bytes == sum(a.nbytes for a in jax.tree.leaves(tx.init(PARAMS)))
    assert rows(tx.explain({"head": PARAMS["head"]}))["w"].kind == "frozen"


def test_a_report_takes_a_model_that_changes_its_variables():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    report = kt.Optimizer(lambda m, x: m(x).var(), total_steps=9).explain(model, ARGS[1])
    assert "head" in {entry.role for entry in report.entries}
