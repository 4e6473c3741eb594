"""Variational Monte Carlo: minimises the energy, and then measures it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import kfac_tags as kt
from examples.ferminet import hamiltonian, network, sampler
from examples.ferminet.molecules import Molecule
from examples.ferminet.network import Params
from examples.ferminet.sampler import Walkers

MOVES = 6  # between two samples
BURN_IN = 50  # samples
AT_ONCE = 4  # local energies on a CPU core, so that their Jacobians stay in its cache


class Settings(NamedTuple):
    """An optimizer, and the numbers that it was tuned to. SPRING sets its own."""

    optimizer: str
    walkers: int
    rate: float | None = None
    half_rate_after: int = 500  # steps
    damping: float | None = None
    norm_constraint: float | None = None
    momentum: float | None = None
    determinants: int = 4
    smooth: bool = False


TUNED = {
    "spring": Settings("spring", 256),
    "kfac": Settings("kfac", 512, 0.1, 500, 1e-4, 2e-3),
    "adam": Settings("adam", 512, 0.01, 500),
}


class Training(NamedTuple):
    """All that a checkpoint must hold."""

    params: Params
    state: Any
    walkers: Walkers
    energies: Array


def clip(energies: Array) -> Array:
    """Local energies within 5 mean absolute deviations of their median, less their mean."""
    centre = jnp.nanmedian(energies)
    energies = jnp.where(jnp.isfinite(energies), energies, centre)
    width = 5 * jnp.abs(energies - centre).mean()
    clipped = jnp.clip(energies, centre - width, centre + width)
    return clipped - clipped.mean()


def spread(params: Params, walkers: Walkers) -> tuple[Params, Walkers]:
    """Divides the walkers among as many devices as share them evenly, and copies the rest."""
    count = math.gcd(jax.local_device_count(), len(walkers.electrons))
    mesh = Mesh(jax.local_devices()[:count], "walkers")
    params, walkers = jax.device_put((params, walkers), NamedSharding(mesh, PartitionSpec()))
    electrons = jax.device_put(walkers.electrons, NamedSharding(mesh, PartitionSpec("walkers")))
    return params, walkers._replace(electrons=electrons)


class Vmc:
    def __init__(self, molecule: Molecule) -> None:
        self.molecule = molecule
        self.sample = jax.jit(self._sample)

    def log_psi(self, params: Params, electrons: Array) -> Array:
        return network.signed_log_psi(self.molecule, params, electrons)[1]

    def loss(self, params: Params, batch: tuple[Array, Array], centre: bool = False) -> Array:
        """Its gradient is the energy's, and its curvature is the Fisher matrix of |ψ|²."""
        electrons, energies = batch
        log_psi = jax.vmap(self.log_psi, (None, 0))(params, electrons)
        return (clip(energies) * kt.log_density(2 * log_psi, centre=centre)).mean()

    def _sample(self, params: Params, walkers: Walkers) -> tuple[Walkers, Array]:
        """New walkers, and their local energies."""
        log_psi = functools.partial(self.log_psi, params)
        walkers = sampler.move(self.molecule, log_psi, walkers, MOVES)
        energy = functools.partial(hamiltonian.local_energy, self.molecule, log_psi)
        lanes = len(walkers.electrons)
        if jax.default_backend() == "cpu":
            lanes = math.gcd(lanes, AT_ONCE * jax.local_device_count())
        queues = walkers.electrons.reshape(lanes, -1, *walkers.electrons.shape[1:])
        return walkers, jax.vmap(functools.partial(jax.lax.map, energy))(queues).ravel()

    def _burn_in(self, params: Params, walkers: Walkers) -> tuple[Walkers, Array]:
        for _ in range(BURN_IN):
            walkers, energies = self.sample(params, sampler.adapt(walkers))
        return walkers, energies

    def _optimizer(
        self, settings: Settings, params: Params, batch: Any
    ) -> tuple[Callable[..., Any], Any]:
        def schedule(step: Any) -> Any:
            return settings.rate / (1 + step / settings.half_rate_after)

        if settings.optimizer != "adam":
            is_spring = settings.optimizer == "spring"
            opt = kt.Optimizer(
                functools.partial(self.loss, centre=is_spring),
                rule="spring" if is_spring else "natural",
                learning_rate=None if settings.rate is None else schedule,
                momentum=settings.momentum,
                damping=settings.damping,
                norm_constraint=settings.norm_constraint,
                curvature_period=1,
                inverse_period=1,
                decay=0.95,
            )
            return opt.step, opt.init(params, batch, key=jax.random.key(0))
        tx = optax.adam(schedule)

        @jax.jit
        def step(params: Params, state: Any, batch: Any) -> Any:
            updates, state = tx.update(jax.grad(self.loss)(params, batch), state)
            return optax.apply_updates(params, updates), state

        return step, tx.init(params)

    def start(
        self, params: Params, walkers: Walkers, settings: Settings
    ) -> tuple[Callable[[Training], Training], Training]:
        """A function that takes one step, and where it starts."""
        params, walkers = spread(params, walkers)
        walkers, energies = self._burn_in(params, walkers)
        update, state = self._optimizer(settings, params, (walkers.electrons, energies))

        def step(old: Training) -> Training:
            params, state, *_ = update(old.params, old.state, (old.walkers.electrons, old.energies))
            return Training(params, state, *self.sample(params, sampler.adapt(old.walkers)))

        return step, Training(params, state, walkers, energies)

    def measure(self, params: Params, walkers: Walkers) -> Iterator[np.ndarray]:
        """Yields local energies that are not clipped, with frozen parameters and step width."""
        walkers, _ = self._burn_in(params, walkers)
        while True:
            walkers, energies = self.sample(params, walkers)
            yield np.asarray(energies, np.float64)


def averaged(
    advance: Callable[[Training], Training], training: Training, steps: Iterable[Any]
) -> Training:
    """Takes further `steps`, and returns the mean of their parameters.

    Sampling noise keeps the parameters wandering around the optimum, and the mean is nearer to it.
    """
    mean, blend = training.params, jax.jit(optax.incremental_update)
    for count, _ in enumerate(steps, 1):
        training = advance(training)
        mean = jax.block_until_ready(blend(training.params, mean, 1 / count))
    return training._replace(params=mean)


def mean_and_error(energies: np.ndarray) -> tuple[float, float]:
    """The mean of [sample, walker] energies, and its standard error.

    A walker's samples are correlated, but the walkers are independent. So the scatter of their
    means holds all of the autocorrelation.
    """
    means = energies.mean(0)
    return float(means.mean()), float(means.std(ddof=1) / math.sqrt(len(means)))
