"""The optimizers that K-FAC races against, and the settings that their sweeps chose."""

import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.races.soap import soap

SWEEPS = pathlib.Path(__file__).with_name("sweeps")


class Settings(NamedTuple):
    rate: Any  # the peak of the schedule
    momentum: Any = 0.9
    decay: Any = 0.0  # decoupled, and for matrices only
    adam_ratio: Any = 1.0  # Muon's `adam_learning_rate` over its own rate
    preconditioning: Any = "frobenius"  # how Muon scales a matrix before its Newton-Schulz steps


def adamw(settings: Settings) -> optax.GradientTransformation:
    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda a: a.ndim > 1, params)

    rate, momentum, decay = settings[:3]
    return optax.adamw(rate, momentum, 0.99, weight_decay=decay, mask=matrices)


def muon(settings: Settings) -> optax.GradientTransformation:
    """As its authors advise, embeddings and the head are left to Adam."""

    def axes(path: Any, leaf: Any) -> Any:
        if leaf.ndim < 2 or getattr(path[0], "key", None) in ("embedding", "position", "head"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return optax.contrib.muon(
        settings.rate,
        beta=settings.momentum,
        weight_decay=settings.decay,
        preconditioning=settings.preconditioning,
        adam_learning_rate=settings.adam_ratio * settings.rate,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )


BASELINES: dict[str, Callable[[Settings], optax.GradientTransformation]] = {
    "AdamW": adamw,
    "Muon": muon,
    "SOAP": lambda settings: soap(*settings[:3]),
}


def sweep_file(task: str, baseline: str) -> pathlib.Path:
    return SWEEPS / f"{task}-{baseline.lower()}.json"


def stored_runs(task: str, baseline: str) -> dict[Settings, float]:
    """The results of the sweep of `baseline` on `task`, so far."""
    path = sweep_file(task, baseline)
    rows = json.loads(path.read_text()) if path.exists() else []
    return {Settings(*row[:-1]): row[-1] for row in rows}


def tuned(task: str, baseline: str) -> optax.GradientTransformation:
    """`baseline` with the best settings in its sweep on `task`."""
    runs = stored_runs(task, baseline)
    return BASELINES[baseline](min(runs, key=runs.__getitem__))
