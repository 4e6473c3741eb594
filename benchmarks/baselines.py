"""The optimizers that K-FAC races against, and the settings that their sweeps chose."""

import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.soap import soap

SWEEPS = pathlib.Path(__file__).with_name("sweeps")


class Settings(NamedTuple):
    rate: Any  # the peak of the schedule
    momentum: Any
    decay: Any  # decoupled, and for matrices only


def adamw(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda a: a.ndim > 1, params)

    return optax.adamw(rate, momentum, 0.99, weight_decay=decay, mask=matrices)


def muon(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    """As its authors advise, embeddings and the head are left to Adam."""

    def axes(path: Any, leaf: Any) -> Any:
        if leaf.ndim < 2 or getattr(path[0], "key", None) in ("embedding", "position", "head"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return optax.contrib.muon(
        rate,
        beta=momentum,
        weight_decay=decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )


BASELINES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "AdamW": adamw,
    "Muon": muon,
    "SOAP": soap,
}


def sweep_file(task: str, baseline: str) -> pathlib.Path:
    return SWEEPS / f"{task}-{baseline.lower()}.json"


def tuned(task: str, baseline: str) -> Settings:
    """The best settings in the stored sweep of `baseline` on `task`."""
    runs = json.loads(sweep_file(task, baseline).read_text())
    return Settings(*min(runs, key=lambda run: run[-1])[:-1])
