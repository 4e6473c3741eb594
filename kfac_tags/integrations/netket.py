"""A NetKet driver that finds ground states with SPRING or K-FAC, and needs no settings."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array
from netket._src.callbacks.auto_chunk_size import get_forward_operator
from netket.utils import struct

from kfac_tags._base.errors import check_choice, here
from kfac_tags.optimizer import Optimizer
from kfac_tags.tags.losses import log_density

# K-FAC's settings. The rate is in units of one over the energy scale of a site, and halves after
# so many steps.
_NATURAL = {
    "damping": 4e-4,
    "norm_constraint": 0.05,
    "curvature_period": 1,
    "inverse_period": 1,
    "decay": 0.95,
}
_RATE, _HALF_RATE = 0.1, 150
_HERMITIAN_PROBES = 32
_PROBES = 256  # configurations from which the energy scale is estimated


class VMC(nk.driver.AbstractDriver):
    """Minimises the energy of a Monte Carlo state, with NetKet's `run`, logs and callbacks.

    Each step is one of `kfac_tags.Optimizer` on `Re mean(conj(E - Ē) · 2 log ψ)`, where `E` are the
    local energies. Its curvature is four times the quantum geometric tensor. So NetKet's learning
    rate and `diag_shift` are a quarter of `learning_rate` and `damping` here.

    Args:
        hamiltonian: a Hermitian operator.
        variational_state: an `MCState`, with real or complex parameters. Its `chunk_size` bounds
            the size of the micro-batches.
        rule: "spring", which is exact on the samples and tunes itself, or "natural" for K-FAC,
            whose cost grows only linearly with their number.
        **settings: any of `Optimizer`'s, in place of the defaults.

    Attributes:
        energy: NetKet's statistics of the energy before the last step.
        chunk_size_bwd: if it is set, it takes the place of `chunk_size` in the optimizer's passes.

    References:
        Vicentini et al., NetKet 3: Machine Learning Toolbox for Many-Body Quantum Systems, 2022.
    """

    _hamiltonian: Any = struct.field(pytree_node=False, serialize=False)
    _optimizers: Callable[..., Optimizer] = struct.field(pytree_node=False, serialize=False)
    chunk_size_bwd: int | None = struct.field(pytree_node=False, serialize=False, default=None)
    _optimizer_state: Any = struct.field(pytree_node=True, serialize=True)
    # A callback may reject a step, so its state counts only once the parameters have moved.
    _proposed_state: Any = struct.field(pytree_node=True, serialize=False, default=None)

    def __init__(
        self, hamiltonian: Any, *, variational_state: Any, rule: str = "spring", **settings: Any
    ) -> None:
        _check_problem(hamiltonian, variational_state)
        check_choice("rule", rule, ("spring", "natural"))
        super().__init__(variational_state, minimized_quantity_name="Energy")
        self._hamiltonian, self.chunk_size_bwd = hamiltonian.collect(), None
        log_psi = functools.partial(_log_psi, variational_state)

        def loss(params: Any, samples: Array, deviations: Array, rest: Any) -> Array:
            log_p = log_density(2 * log_psi({"params": params, **rest}, samples), centre=True)
            return (deviations.conj() * log_p).real.mean()

        defaults: dict[str, Any] = {}
        if rule == "natural":
            peak = _RATE / _energy_scale(self._hamiltonian)
            defaults = _NATURAL | {"learning_rate": lambda step: peak / (1 + step / _HALF_RATE)}

        @functools.cache
        def optimizers(size: int | None) -> Optimizer:
            chosen: dict[str, Any] = defaults | {"micro_batch_size": size} | settings
            return Optimizer(loss, rule=rule, **chosen)

        self._optimizers, shapes = optimizers, jax.eval_shape(_batch, *self._example())
        self._optimizer_state = self._optimizer().init(
            self.state.parameters, *shapes, self.state.model_state, key=jax.random.key(0)
        )

    def _optimizer(self) -> Optimizer:
        """The one for the present chunk size. SPRING needs micro-batches that are equally large."""
        most, count = self.chunk_size_bwd or self.state.chunk_size, self.state.n_samples_per_rank
        if most is None or most >= count:
            return self._optimizers(None)
        return self._optimizers(next(size for size in range(most, 0, -1) if count % size == 0))

    def _example(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The shapes of the samples and of their local energies, without sampling."""
        state = self.state
        samples = jax.ShapeDtypeStruct((state.n_samples, state.hilbert.size), state.sampler.dtype)
        log_psi = jax.eval_shape(state.log_value, samples)
        dtype = jnp.result_type(log_psi.dtype, self._hamiltonian.dtype)
        return samples, jax.ShapeDtypeStruct(log_psi.shape, dtype)

    @property
    def hamiltonian(self) -> Any:
        return self._hamiltonian

    @property
    def energy(self) -> Any:
        return self._loss_stats

    def compute_loss_and_update(self) -> tuple[Any, Any]:
        """The energy's statistics, and what to subtract from the parameters."""
        state = self.state
        energies = state.local_estimators(self._hamiltonian)
        batch = *_batch(state.samples, energies.data), state.model_state
        moved, self._proposed_state, _ = self._optimizer().step(
            state.parameters, self._optimizer_state, *batch
        )
        return energies.to_stats(), _difference(state.parameters, moved)

    def update_parameters(self, dp: Any) -> None:
        """Subtracts `dp` from the parameters."""
        self.state.parameters = _difference(self.state.parameters, dp)
        if self._proposed_state is not None:
            self._optimizer_state = self._proposed_state

    def __repr__(self) -> str:
        return f"kfac_tags VMC(step_count={self.step_count}, state={self.state})"


@get_forward_operator.dispatch
def _forward_operator(driver: VMC) -> Any:
    """`AutoChunkSize` asks each driver to register this, by the import that it documents."""
    return driver.hamiltonian


def _log_psi(state: Any, variables: Any, samples: Array) -> Array:
    """What `state` would give with other `variables`, whichever framework its model is of."""
    other = copy.copy(state)
    other.variables = variables
    return other.log_value(samples)


@jax.jit
def _batch(samples: Array, energies: Array) -> tuple[Array, Array]:
    """The samples of all chains, and their local energies less the mean."""
    return samples.reshape(-1, samples.shape[-1]), (energies - energies.mean()).ravel()


@jax.jit
def _difference(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.subtract, left, right)


def _energy_scale(hamiltonian: Any) -> float:
    """The standard deviation of all eigenvalues, over the root of the number of sites.

    That is about the size of one term, whatever the state. A continuous system is taken to be in
    atomic units.
    """
    if not isinstance(hamiltonian, nk.operator.DiscreteOperator):
        return 1.0
    states = hamiltonian.hilbert.random_state(jax.random.key(0), _PROBES)
    scale = float(_deviation(states, *hamiltonian.get_conn_padded(states)))
    return scale / hamiltonian.hilbert.size**0.5 or 1.0


@jax.jit
def _deviation(states: Array, connected: Array, elements: Array) -> Array:
    """The standard deviation of a matrix's eigenvalues, from the `elements` of some rows."""
    is_diagonal = (connected == states[:, None]).all(-1)
    beside = jnp.where(is_diagonal, 0, abs(elements) ** 2).sum(1).mean()
    return jnp.sqrt(jnp.where(is_diagonal, elements, 0).sum(1).var() + beside)


def _is_hermitian(operator: Any) -> bool:
    """A sum or a product of NetKet's says that it is not, unless each of its parts is.

    So some rows of a discrete operator are compared with their columns.
    """
    if operator.is_hermitian or not isinstance(operator, nk.operator.DiscreteOperator):
        return operator.is_hermitian
    states = np.asarray(operator.hilbert.random_state(jax.random.key(0), _HERMITIAN_PROBES))
    for state, others, row in zip(states, *map(np.asarray, operator.get_conn_padded(states))):
        ends, elements = map(np.asarray, operator.get_conn_padded(others))
        there = (others[:, None] == others).all(-1) @ row
        back = ((ends == state).all(-1) * elements).sum(1)
        if not np.allclose(there, back.conj(), atol=1e-6 * abs(row).max(initial=0)):
            return False
    return True


def _check_problem(hamiltonian: Any, state: Any) -> None:
    if not isinstance(state, nk.vqs.MCState):
        raise TypeError(
            f"`VMC` ({here()}) got a {type(state).__name__} as its `variational_state`. Pass an "
            "`MCState`."
        )
    if not _is_hermitian(hamiltonian):
        raise ValueError(
            f"The operator at {here()} is not Hermitian, so the local energies do not give the "
            "gradient of its mean. Pass its Hermitian part, `(operator + operator.H) / 2`."
        )
    if state.hilbert != hamiltonian.hilbert:
        raise ValueError(
            f"The Hamiltonian at {here()} acts on {hamiltonian.hilbert}, and the state on "
            f"{state.hilbert}. Build both on one Hilbert space."
        )
