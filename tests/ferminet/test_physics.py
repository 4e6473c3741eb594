import functools
import itertools
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from examples.ferminet import hamiltonian, molecules, network, pretraining, sampler, vmc
from tests.reference import assert_close, indices, normal


def small(molecule, smooth=False):
    params = network.init(molecule, 0, layers=2, one=3, two=2, determinants=2, smooth=smooth)
    return params | {"jastrow": normal(5, 1)} if smooth else params


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "charge", "smooth"), [("LiH", 0, False), ("Be", -1, True)])
def test_exchanging_electrons_of_one_spin_flips_the_sign(name, charge, smooth):
    molecule = molecules.load(name, charge)
    psi = jax.jit(functools.partial(network.signed_log_psi, molecule, small(molecule, smooth)))
    electrons = np.asarray(normal(molecule.electrons, 3))
    sign, log = psi(electrons)
    for i, j in itertools.combinations(range(molecule.electrons), 2):
        swapped = electrons.copy()
        swapped[[i, j]] = electrons[[j, i]]
        if (i < molecule.up) == (j < molecule.up):
            assert_close(psi(swapped), (-sign, log))


@pytest.mark.usefixtures("x64")
def test_smooth_network_has_katos_cusps():
    molecule, r = molecules.load("LiH"), np.asarray(normal(4, 3))
    params, step = small(molecule, smooth=True), np.array([1e-7, 0, 0])
    log_psi = jax.jit(lambda first: vmc.Vmc(molecule).log_psi(params, jnp.vstack([first, r[1:]])))
    for place, slope in [*zip(molecule.nuclei, -molecule.charges), (r[3], 0.5)]:
        near, far = (log_psi(place + k * step) + log_psi(place - k * step) for k in (1, 2))
        assert (far - near) / 2e-7 == pytest.approx(slope, abs=1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_determinants_equal_numpy(n):
    assert_close(network._determinants(normal(3, n, n)), np.linalg.det(normal(3, n, n)))


@pytest.mark.slow
@pytest.mark.parametrize("smooth", [False, True])
def test_pretrained_boron_has_the_nodes_of_its_ground_state(monkeypatch, smooth):
    monkeypatch.setattr(pretraining, "STEPS", 400)
    boron = molecules.load("B")
    start = network.init(boron, 0, layers=2, one=16, smooth=smooth), sampler.init(boron, 64, 0)
    params, walkers = pretraining.pretrain(boron, *start)
    signs = jax.vmap(lambda r: network.signed_log_psi(boron, params, r)[0])(walkers.electrons)
    orbitals = jax.vmap(functools.partial(pretraining.slater_orbitals, boron))(walkers.electrons)
    assert (signs == np.sign(np.prod([np.linalg.det(a) for a in orbitals], 0))).mean() > 0.8


@pytest.mark.usefixtures("x64")
def test_local_energy_of_hydrogen_is_minus_one_half_everywhere():
    energy = functools.partial(
        hamiltonian.local_energy, molecules.load("H"), lambda r: -jnp.linalg.norm(r)
    )
    assert_close(jax.vmap(energy)(normal(10, 1, 3)), np.full(10, -0.5))


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_local_energy_equals_that_from_the_hessian():
    molecule, r = molecules.load("LiH", charge=2), np.asarray(normal(2, 3))
    log_psi = functools.partial(vmc.Vmc(molecule).log_psi, small(molecule))
    hessian = jax.jit(jax.hessian(lambda r: jnp.exp(log_psi(r))))(r).reshape(6, 6)
    particles = [*zip([-1] * 2, r), *zip(molecule.charges, molecule.nuclei)]
    coulomb = sum(
        p * q / np.linalg.norm(a - b) for (p, a), (q, b) in itertools.combinations(particles, 2)
    )
    found = jax.jit(functools.partial(hamiltonian.local_energy, molecule, log_psi))(r)
    assert_close(found, coulomb - np.trace(hessian) / 2 / np.exp(log_psi(r)), 1e-6)


@pytest.mark.usefixtures("x64")
def test_curvature_equals_the_scores_where_no_layer_is_shared():
    """In helium each spin has one electron, so for one walker its orbitals are exact."""
    problem = vmc.Vmc(molecules.load("He"))
    params, walker = small(problem.molecule), normal(1, 2, 3)
    found = np.asarray(
        kt.kfac(problem.loss, params, [(walker, jnp.ones(1))], strict=True).to_dense()
    )
    score = 2 * np.asarray(ravel_pytree(jax.jit(jax.grad(problem.log_psi))(params, walker[0]))[0])
    for orbital in indices(params)["orbitals"]:
        at = np.append(orbital["linear"]["w"], orbital["linear"]["b"])
        assert_close(found[np.ix_(at, at)], np.outer(score[at], score[at]))
        at = np.append(orbital["decay"], orbital["weight"])
        assert_close(found[at, at], score[at] ** 2)


def test_sampler_draws_from_the_square_of_the_wavefunction():
    hydrogen = molecules.load("H")
    move = jax.jit(
        lambda w: sampler.move(hydrogen, lambda r: -jnp.linalg.norm(r), sampler.adapt(w), 10)
    )
    walkers = sampler.init(hydrogen, 4000, 0)
    for _ in range(60):
        walkers = move(walkers)
    radii = np.linalg.norm(walkers.electrons, axis=-1)
    assert radii.mean() == pytest.approx(1.5, abs=0.05)
    assert (1 / radii).mean() == pytest.approx(1, abs=0.06)
    assert walkers.acceptance == pytest.approx(0.4, abs=0.03)


def test_error_bar_allows_for_autocorrelation():
    """Each value is repeated ten times, so only a tenth of them count."""
    energies = np.repeat(np.random.default_rng(0).normal(size=(20, 500)), 10, axis=0)
    assert vmc.mean_and_error(energies)[1] == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize(("steps", "mean"), [(0, 1), (1, 2), (4, (2 + 4 + 8 + 16) / 4)])
def test_the_result_is_measured_at_the_mean_of_the_further_steps(steps, mean):
    def advance(old):
        return old._replace(params=2 * old.params, walkers=old.walkers + 1)

    found = vmc.averaged(advance, vmc.Training(jnp.ones(()), None, 0, None), range(steps))
    assert (found.params, found.walkers) == (pytest.approx(mean), steps)


@pytest.mark.slow
def test_program_finds_the_energy_of_hydrogen(tmp_path):
    command = [sys.executable, "-m", "examples.ferminet", "H", "--out", tmp_path]
    command += ["--steps", "200", "--walkers", "128", "--samples", "20"]
    root = pathlib.Path(__file__).parents[2]
    printed = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, cwd=root
    ).stdout
    energy, error = map(
        float, re.fullmatch(r"energy (\S+) \+- (\S+) Ha", printed.splitlines()[-1]).groups()
    )
    assert energy == pytest.approx(-0.5, abs=1e-4)
    assert error < 1e-4
    assert len((tmp_path / "H-spring.csv").read_text().splitlines()) == 201
    assert (tmp_path / "H-spring.png").read_bytes().startswith(b"\x89PNG")
