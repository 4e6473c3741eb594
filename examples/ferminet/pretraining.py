"""Fits the orbitals of an atom to Slater's, so that training starts in the right configuration.

Without it, carbon settles in an excited state.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from examples.ferminet import network, sampler
from examples.ferminet.molecules import Molecule
from examples.ferminet.network import Params
from examples.ferminet.sampler import Walkers

STEPS = 2000
_EXCITED_SIZE = 0.65  # of the 2p that takes the place of 2s


def applies(molecule: Molecule) -> bool:
    """Whether `molecule` is one atom whose outermost electrons are 2p."""
    return len(molecule.charges) == 1 and 2 < molecule.up <= 5 and molecule.down > 0


def _shells(molecule: Molecule, electrons: Array) -> Array:
    """1s, 2s and 2p: [electron, orbital].

    The exponents follow Slater's screening rules (Atomic shielding constants, 1930).
    """
    x, charge = electrons - molecule.nuclei[0], float(molecule.charges[0])
    r = jnp.linalg.norm(x, axis=-1, keepdims=True)
    inner, outer = charge - 0.3, max(charge - 1.7 - 0.35 * (molecule.electrons - 3), 0.5) / 2
    core, valence = jnp.exp(-inner * r), jnp.exp(-outer * r)
    # This 2s has no node. Making it orthogonal to 1s would change no determinant.
    return jnp.concatenate([core, (1 + r) * valence / 2, x * valence], -1)


def slater_orbitals(molecule: Molecule, electrons: Array) -> list[Array]:
    """For each spin, the occupied ones: [electron, orbital]."""
    every, up, down = _shells(molecule, electrons), molecule.up, molecule.down
    return [every[:up, :up], every[up:, :down]]


def configurations(molecule: Molecule, electrons: Array, determinants: int) -> list[Array]:
    """What each determinant is fitted to. For each spin: [electron, determinant, orbital].

    In boron and carbon, 2s² mixes strongly with the square of an empty 2p. Training would hardly
    find those nodes by itself, so a quarter of the determinants start from them.
    """
    targets = [jnp.stack([a] * determinants, 1) for a in slater_orbitals(molecule, electrons)]
    if molecule.up == 5 or molecule.down != 2:
        return targets
    empty = _shells(molecule, electrons)[:, molecule.up, None] * _EXCITED_SIZE
    excited = empty[: molecule.up], -empty[molecule.up :]
    return [a.at[:, : determinants // 4, 1].set(b) for a, b in zip(targets, excited)]


def pretrain(molecule: Molecule, params: Params, walkers: Walkers) -> tuple[Params, Walkers]:
    """Every determinant's orbitals, fitted on samples of the density of Slater's."""
    targets = functools.partial(slater_orbitals, molecule)
    tx = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    def log_psi(electrons: Array) -> Array:
        return jnp.asarray(sum(jnp.log((a**2).sum(-1)).sum() / 2 for a in targets(electrons)))

    def misfit(params: Params, electrons: Array) -> Array:
        total, orbitals = jnp.zeros(()), network.orbitals(molecule, params, electrons)[0]
        determinants = orbitals[0].shape[1] // molecule.up
        for found, wanted in zip(orbitals, configurations(molecule, electrons, determinants)):
            sizes = jnp.linalg.norm(wanted[:, -1:], axis=-1, keepdims=True)
            total += ((found.reshape(wanted.shape) - wanted) ** 2 / sizes).mean()
        return total

    def step(carry: Any, _: None) -> tuple[Any, None]:
        params, state, walkers = carry
        walkers = sampler.move(molecule, log_psi, sampler.adapt(walkers), 2)
        loss = jax.vmap(misfit, (None, 0))
        updates, state = tx.update(
            jax.grad(lambda p: loss(p, walkers.electrons).mean())(params), state
        )
        return (optax.apply_updates(params, updates), state, walkers), None

    (params, _, walkers), _ = jax.lax.scan(step, (params, tx.init(params), walkers), length=STEPS)
    return params, walkers
