"""The manual's code and the examples run."""

import importlib.metadata
import pathlib
import re
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize

import kfac_tags as kt
from kfac_tags.optim.rules import RULES

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """The pages write their plots."""
    monkeypatch.chdir(tmp_path)


def run_page(name):
    names = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL):
        exec(compile(code, name, "exec"), names)
    return names


def test_readme():
    page = types.SimpleNamespace(**run_page("README.md"))
    assert page.loss(page.params, page.x, page.y) < 0.01


def test_tutorial():
    page = types.SimpleNamespace(**run_page("docs/tutorial.md"))
    np.testing.assert_allclose(page.by_hand, page.of_library, atol=1e-5)
    # The last layer's block is exact, as the page says.
    exact = jax.hessian(lambda w: page.loss([page.params[0], w], page.x, page.y))(page.params[1])
    np.testing.assert_allclose(page.blocks[1], exact.reshape(8, 8), atol=1e-5)


@pytest.mark.slow
def test_frameworks():
    names = run_page("docs/frameworks.md")
    assert all(names[f"{name}_loss"] < 0.1 for name in ("linen", "nnx", "equinox", "haiku"))


def test_models():
    assert run_page("docs/models.md")["curvature"].trace() == pytest.approx(9)


def test_losses():
    assert [e.kind for e in run_page("docs/losses.md")["report"].losses] == [
        "softmax cross-entropy"
    ]


@pytest.mark.slow
def test_optax():
    names = run_page("docs/optax.md")
    loss, batch = names["loss"], names["batch"]
    assert loss(names["trained"].params, batch) < 0.01 * loss(names["params"], batch)
    assert names["optimizer"].opt_state.steps[...] == 1


@pytest.mark.slow
def test_recipes():
    page = types.SimpleNamespace(**run_page("docs/recipes.md"))
    # Guessing each of the 32 pixels costs 22 nats, and each of the 64 pairs 4.2.
    assert page.negative_elbo(page.vae, *page.images(None)) < 9
    assert page.info_nce(page.encoder, *page.views(None)) < 0.5
    found = page.mlp(page.pinn, page.points[:, None])[:, 0]
    np.testing.assert_allclose(found, np.sin(np.pi * page.points), atol=0.01)
    states, actions, _ = page.play(page.policy)
    assert (actions == states.argmax(1)).mean() > 0.8
    arguments, zeros = page.task(None), jax.tree.map(np.zeros_like, page.adapters)
    before, after = (page.adapted_error(a, *arguments) for a in (zeros, page.adapters))
    assert after < 0.01 * before


def test_tuning():
    assert run_page("docs/tuning.md")["state"].steps == 1


@pytest.mark.slow
def test_wavefunctions():
    names = run_page("docs/wavefunctions.md")
    assert names["params"]["w"][0, 0] > 0
    assert not names["stats"].skipped


def test_from_kfac_jax():
    np.testing.assert_allclose(run_page("docs/from-kfac-jax.md")["w"], 1, atol=0.01)


@pytest.mark.slow
def test_getting_started():
    assert run_page("docs/getting-started.md")["errors"][-1] < 0.08


@pytest.mark.slow
def test_error_bars():
    page = types.SimpleNamespace(**run_page("docs/error-bars.md"))
    scatter = np.std(page.y - np.polyval(np.polyfit(page.x, page.y, 3), page.x))
    assert page.posterior.noise == pytest.approx(scatter, rel=0.05)
    assert page.variance[-1] > 10 * page.variance[30]


@pytest.mark.slow
def test_science():
    page = types.SimpleNamespace(**run_page("docs/science.md"))

    def misfits(logs):
        a, b, c, d = np.exp(logs[:4])
        slope = lambda z, _: [a - b * np.exp(z[1]), d * np.exp(z[0]) - c]
        return (scipy.integrate.odeint(slope, logs[4:], range(21)) - np.log(page.counts)).ravel()

    best = scipy.optimize.least_squares(
        misfits, np.log([0.6, 0.03, 0.7, 0.03, 30, 4]), diff_step=1e-4
    )
    np.testing.assert_allclose(page.params["rates"], best.x[:4], atol=0.01)


@pytest.mark.slow
def test_pdes():
    try:
        assert run_page("docs/pdes.md")["errors"][-1] < 1e-6
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.slow
def test_force_fields():
    with pytest.warns(kt.FallbackWarning, match="204 passes a step.*fewer graphs"):
        page = types.SimpleNamespace(**run_page("docs/force-fields.md"))
    before = page.posterior.predict(page.model.forces, page.chosen).variance
    assert page.less.sum() < before.sum() / 2
    assert (page.scores.reshape(4, 9)[:, :8] > 0).all() and not page.scores[8::9].any()


def test_contributing(monkeypatch):
    monkeypatch.setitem(RULES, "sign", None)
    page = types.SimpleNamespace(**run_page("CONTRIBUTING.md"))
    np.testing.assert_allclose(page.moved, [0.9, 0.9], rtol=1e-6)
    np.testing.assert_allclose(page.curvature, page.expected, rtol=1e-5)
    assert page.report.entries[0].kind == "dense"


@pytest.mark.slow
def test_long_runs():
    names = run_page("docs/long-runs.md")
    assert (names["fault"].what, names["fault"].path) == ("input", "['w']")
    assert names["state"].preconditioner.steps == 1
    assert names["of_parts"].gradient_norm == pytest.approx(8**0.5)


@pytest.mark.slow
def test_curvature():
    names = run_page("docs/curvature.md")
    assert names["posterior"].noise == pytest.approx(0.1, rel=0.2)
    assert names["suspects"][0] == 7
    block = np.kron(names["inputs"][0], names["outputs"][0])
    np.testing.assert_allclose(block, names["x"].T @ names["x"] / 100, atol=1e-5)
    np.testing.assert_allclose(*names["widths"], rtol=1e-3)
    np.testing.assert_allclose(names["scores"], names["exact"], atol=0.3 * names["exact"].max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "line"),
    [
        (["pinn", "poisson", "--steps", "100"], r"relative error \d\.\de-0[5-9]"),
        (["spin_chain", "--steps", "50"], r"relative error \d\.\de-0[4-9]"),
        (["spectrum", "--steps", "20"], r"sharpness ends at \d+\.\d"),
    ],
)
def test_science_example_runs(command, line, tmp_path):
    arguments = [sys.executable, "-m", f"examples.{command[0]}", *command[1:], "--plot"]
    printed = subprocess.check_output([*arguments, tmp_path / "plot.png"], text=True, cwd=ROOT)
    assert re.search(line, printed)


def test_the_version_is_that_of_the_installed_package():
    assert kt.__version__ == importlib.metadata.version("kfac_tags")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="jinns is installed only for Python 3.11.")
def test_a_loss_of_jinns_is_solved():
    command = [sys.executable, "-m", "examples.jinns_poisson", "--steps", "60"]
    assert re.search(
        r"error \d\.\de-(0[6-9]|1)", subprocess.check_output(command, text=True, cwd=ROOT)
    )


@pytest.mark.slow
def test_force_field_example_runs(tmp_path):
    command = [sys.executable, "-m", "examples.force_field", "--structures", "64", "--steps", "100"]
    printed = subprocess.check_output([*command, "--plot", tmp_path / "a.png"], text=True, cwd=ROOT)
    assert re.search(r"held out: forces are off by 0\.[01]", printed)
    assert re.search(r"hold [3-6] of the 6", printed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["autoencoder.py", "--seconds", "0.1"], ["transformer.py", "--blocks", "1", "--steps", "3"]],
)
def test_example_runs(command, tmp_path):
    script, plot = ROOT / "examples" / command[0], tmp_path / "plot.png"
    arguments = [sys.executable, script, *command[1:], "--plot", plot]
    printed = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert re.search(r"K-FAC: .* \d+\.\d+ after \d+ steps", printed)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("laplace", r"last layer: held-out log-likelihood -0\.\d+"),
        ("influence", r"hold 1\d\d of the 200"),
    ],
)
def test_curvature_example_runs(name, line, tmp_path):
    arguments = [sys.executable, ROOT / "examples" / f"{name}.py", "--steps", "100", "--plot"]
    assert re.search(line, subprocess.check_output([*arguments, tmp_path / "plot.png"], text=True))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
