"""The wavefunction, in plain JAX. It holds no tag: the library finds its layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from examples.ferminet.molecules import Molecule

Params = Any
# The lengths in bohr over which a smooth network rounds its distances. The first is for hydrogen.
NUCLEUS, PAIR = 0.6, 0.3


def _spins(molecule: Molecule) -> list[slice]:
    """The electrons of each spin that occurs."""
    both = [slice(0, molecule.up), slice(molecule.up, molecule.electrons)]
    return both if molecule.down else both[:1]


def init(
    molecule: Molecule,
    seed: int,
    layers: int = 3,
    one: int = 32,
    two: int = 8,
    determinants: int = 4,
    smooth: bool = False,
) -> Params:
    """Parameters, for streams of widths `one` and `two`.

    A `smooth` network learns no cusp, so that Kato's hold exactly. It also has a learned Jastrow
    factor, and each electron's message to another depends on its state (Hermann et al., 2020).
    """
    rng, atoms, spins = np.random.default_rng(seed), len(molecule.charges), _spins(molecule)

    def dense(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        return {
            "w": gain * rng.normal(size=(inputs, outputs)) / inputs**0.5,
            "b": rng.normal(size=outputs),
        }

    def shells(count: int) -> Params:
        # The orbitals start as shells: each is broad on every nucleus
        # but the first, which is about as tight as a 1s orbital.
        shell = np.tile(np.arange(count), determinants)
        decay = np.maximum(molecule.charges[:, None] / (1 + 3 * shell), 0.8)
        weight = np.where(shell == 0, molecule.charges[:, None] / molecule.charges.max(), 1.0) ** 3
        linear = dense(one, count * determinants, 0.3) | {"b": np.ones(count * determinants)}
        return {"linear": linear, "decay": decay, "weight": weight}

    ones, twos = [4 * atoms] + [one] * (layers - 1), [4] + [two] * (layers - 1)
    params = {
        "one": [dense(a + len(spins) * (a + b), one) for a, b in zip(ones, twos)],
        "two": [dense(b, two) for b in twos[:-1]],
        "orbitals": [shells(spin.stop - spin.start) for spin in spins],
        "cusp": np.ones(1),
    }
    if smooth:
        params["messages"] = [dense(one, two, 0.5) | {"b": np.ones(two)} for _ in twos[1:]]
        params["jastrow"] = np.zeros((one + two, 1))
    return jax.tree.map(lambda a: jnp.asarray(a, float), params)


def _affine(layer: Params, inputs: Array) -> Array:
    return inputs @ layer["w"] + layer["b"]


def _layer(layer: Params, inputs: Array, before: Array) -> Array:
    after = jnp.tanh(_affine(layer, inputs))
    return (before + after) / 2**0.5 if before.shape == after.shape else after


def _determinants(matrices: Array) -> Array:
    """[determinant, n, n] -> [determinant]. Closed forms are much faster than a decomposition."""
    if matrices.shape[-1] > 4:
        sign, log = jnp.linalg.slogdet(matrices)
        return sign * jnp.exp(log)

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Array:
        """The determinant of these `columns` in as many leading rows, by Laplace's expansion."""
        row = len(columns) - 1
        if row == 0:
            return matrices[:, 0, columns[0]]
        terms = [
            matrices[:, row, column] * minor(columns[:i] + columns[i + 1 :])
            for i, column in enumerate(columns)
        ]
        return functools.reduce(lambda alternating, term: term - alternating, terms)

    return minor(tuple(range(matrices.shape[-1])))


def orbitals(molecule: Molecule, params: Params, electrons: Array) -> tuple[list[Array], Array]:
    """For each spin [electron, determinant * orbital], and the distances between the electrons."""
    n, spins = molecule.electrons, _spins(molecule)
    to_nuclei = electrons[:, None] - molecule.nuclei  # [electron, atom, 3]
    to_others = electrons[:, None] - electrons  # [electron, electron, 3]
    r_nuclei = jnp.sqrt((to_nuclei**2).sum(-1, keepdims=True))
    # A norm has no derivative at zero, so an electron's distance from itself is masked.
    itself = np.eye(n, dtype=np.float32)[..., None]
    r_others = jnp.sqrt((to_others**2).sum(-1, keepdims=True) + itself) * (1 - itself)
    radii, gaps, is_smooth = r_nuclei, r_others, "jastrow" in params
    if is_smooth:
        rounding = (NUCLEUS / molecule.charges)[:, None]
        radii = jnp.sqrt((to_nuclei**2).sum(-1, keepdims=True) + rounding**2)
        gaps = jnp.sqrt((to_others**2).sum(-1, keepdims=True) + PAIR**2) - PAIR

    one = jnp.concatenate([to_nuclei, radii], -1).reshape(n, -1)
    two = jnp.concatenate([to_others, gaps], -1)
    for i, layer in enumerate(params["one"]):
        shared = [jnp.broadcast_to(one[spin].mean(0), one.shape) for spin in spins]
        sent = two * _affine(params["messages"][i - 1], one) if is_smooth and i else two
        paired = [sent[:, spin].mean(1) for spin in spins]
        one = _layer(layer, jnp.concatenate([one, *shared, *paired], -1), one)
        if i < len(params["two"]):
            two = _layer(params["two"][i], two, two)

    found = []
    for spin, orbital in zip(spins, params["orbitals"]):
        envelope = (orbital["weight"] * jnp.exp(-jnp.abs(orbital["decay"] * radii[spin]))).sum(1)
        found.append(_affine(orbital["linear"], one[spin]) * envelope)
    if is_smooth:
        cusps = (molecule.charges[:, None] * (radii - r_nuclei)).sum(1)
        factors = jnp.exp(cusps + jnp.concatenate([one, two.mean(1)], -1) @ params["jastrow"])
        found = [values * factors[spin] for values, spin in zip(found, spins)]
    return found, r_others


def signed_log_psi(molecule: Molecule, params: Params, electrons: Array) -> tuple[Array, Array]:
    """The sign of ψ and log |ψ|, for one configuration [electron, 3]."""
    of_spins, r_others = orbitals(molecule, params, electrons)
    products, log_scale = jnp.ones(()), jnp.zeros(())
    for values in of_spins:
        # Each electron's row is brought to length 1, so that no determinant underflows.
        lengths = jnp.sqrt((values**2).sum(-1, keepdims=True))
        matrices = (values / lengths).reshape(len(values), -1, len(values)).swapaxes(0, 1)
        products, log_scale = products * _determinants(matrices), log_scale + jnp.log(lengths).sum()

    # Kato's cusp where two electrons meet: slope 1/4 for equal spins, and 1/2 for opposite ones.
    is_up = np.arange(molecule.electrons) < molecule.up
    slopes = np.triu(np.where(is_up[:, None] == is_up, 0.25, 0.5), 1)[..., None]
    jastrow = (slopes * r_others / (1 + jnp.abs(params["cusp"] * r_others))).sum()
    psi = products.sum()
    return jnp.sign(psi), jnp.log(jnp.abs(psi)) + log_scale + jastrow
