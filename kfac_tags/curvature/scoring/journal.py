"""A folder that keeps the scores of each batch, so that a scan goes on after a kill."""

import hashlib
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils

from kfac_tags._base import meshes
from kfac_tags._base.errors import here

# By how much of the largest score two runs may differ: at least, at most, and in their roundings.
_LEAST_TOLERANCE, _MOST_TOLERANCE, _ROUNDINGS = 1e-4, 0.1, 8


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = meshes.on_host(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


@meshes.compiled
def _checksum(params: Any) -> Array:
    """The sum of the bits of the floats. It is exact in any order, and leaves them in place."""
    floats = [a for a in jax.tree.leaves(params) if jnp.issubdtype(a.dtype, jnp.floating)]
    bits = (lax.bitcast_convert_type(a.astype(jnp.float32), jnp.uint32) for a in floats)
    return jnp.stack([a.sum(dtype=jnp.uint32) for a in bits])


class Journal:
    """Each file holds a batch's scores, and a digest of that batch and of the `job`.

    No digest can speak for a function. So the first batch is scored again, and must agree. With the
    very same `params`, it need agree only as far as the coarser of the two runs' roundings allows.

    Args:
        rounding: gives the relative rounding error of the loss on a batch.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        job: Any,
        params: Any,
        rounding: Callable[[Any], float],
    ) -> None:
        self._folder, self._job, self._rounding = pathlib.Path(folder), _digest(job), rounding
        self._params, self._checksum = params, _digest(_checksum(params))
        self._folder.mkdir(parents=True, exist_ok=True)

    def scores(self, group: int, number: int, batch: Any, score: Callable[[], Array]) -> np.ndarray:
        """Those of batch `number` for a `group` of queries: as stored, or else from `score`."""
        path, digest = self._folder / f"scores-{group}-{number}.npz", _digest((self._job, batch))
        stored = {}
        if path.exists():
            with np.load(path) as file:
                stored = dict(file)
        if self._anywhere(batch, bool(stored) and str(stored["digest"]) != digest):
            raise self._other(f"its queries, its settings or batch {number}")
        if number and not self._anywhere(batch, not stored):
            return stored["scores"]
        scores, rounding = meshes.on_host(score()), self._rounding(batch)
        if self._anywhere(batch, bool(stored) and not self._agrees(scores, rounding, stored)):
            raise self._other("its loss, parameters, curvature or damping")
        if stored:
            return stored["scores"]
        partial = path.with_suffix(f".{jax.process_index()}.part")
        with partial.open("wb") as file:
            np.savez(file, scores=scores, digest=digest, rounding=rounding, params=self._checksum)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        return scores

    def _anywhere(self, batch: Any, holds: bool) -> bool:
        """Hosts that score a batch together must all take the same turn, or one waits for ever."""
        if not meshes.spans_hosts((self._params, batch)):
            return holds
        return bool(multihost_utils.process_allgather(np.bool_(holds)).any())

    def _agrees(self, new: np.ndarray, rounding: float, stored: dict[str, np.ndarray]) -> bool:
        old, tolerance = stored["scores"], _LEAST_TOLERANCE
        if str(stored.get("params", self._checksum)) == self._checksum:
            coarser = max(rounding, float(stored.get("rounding", 0)))
            tolerance = np.clip(_ROUNDINGS * coarser, _LEAST_TOLERANCE, _MOST_TOLERANCE)
        allowed = tolerance * np.nan_to_num(np.abs(old), posinf=0).max(initial=0)
        return new.shape == old.shape and np.allclose(new, old, 0, allowed, equal_nan=True)

    def _other(self, what: str) -> ValueError:
        return ValueError(
            f"checkpoints={str(self._folder)!r} ({here()}) holds another scan, which differs in "
            f"{what}. Pass the same ones, with the batches in the same order, or a new folder. "
            "Nothing was overwritten."
        )
