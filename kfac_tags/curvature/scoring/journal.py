"""A folder that keeps the scores of each batch, so that a scan goes on after a kill."""

import hashlib
import os
import pathlib
import re
import zipfile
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
Record = dict[str, Any]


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


def _read(path: pathlib.Path) -> Record:
    """What a file holds. One that is missing or cut short holds nothing."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(stored)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return {}


class Journal:
    """Each file holds a batch's scores, and digests of that batch, the `job` and the `params`.

    No digest can speak for a function. So stored batches are scored again until one with scores
    other than zero agrees, as far as the coarser of the two runs' roundings allows. Until then,
    nothing is added to the folder.

    Args:
        rounding: gives the relative rounding error of the loss on a batch.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        job: Any,
        params: Any,
        damping: Array,
        rounding: Callable[[Any], float],
    ) -> None:
        if re.match(r"[\w+.-]{2,}:/", str(folder)):
            raise ValueError(
                f"checkpoints={str(folder)!r} ({here()}) is a URL, and a scan needs a folder. "
                "Mount the bucket, or copy a local folder to it."
            )
        self._folder, self._job, self._rounding = pathlib.Path(folder), _digest(job), rounding
        self._params, self._pending = params, dict[pathlib.Path, Record]()
        self._own: Record = {
            "params": _digest(_checksum(params)),
            "damping": meshes.on_host(damping),
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        self._is_trusted = not any(self._folder.glob("scores-*.npz"))

    def scores(self, group: int, number: int, batch: Any, score: Callable[[], Array]) -> np.ndarray:
        """The scores of batch `number` for a `group` of queries: stored, or from `score`."""
        path, digest = self._folder / f"scores-{group}-{number}.npz", _digest((self._job, batch))
        stored, rounding = _read(path), self._rounding(batch)
        coarser = max(rounding, float(stored.get("rounding", 0)))
        tolerance = np.clip(_ROUNDINGS * coarser, _LEAST_TOLERANCE, _MOST_TOLERANCE)
        if self._anywhere(batch, str(stored.get("digest", digest)) != digest):
            raise self._other(f"its queries, its settings or batch {number}")
        fits = self._is_alike(stored, tolerance)
        if not self._anywhere(batch, not (stored and fits and self._is_trusted)):
            return stored["scores"]
        scores = meshes.on_host(score())
        fits = fits and _agree(scores, stored.get("scores", scores), tolerance)
        if self._anywhere(batch, not fits):
            raise self._other("its loss, parameters, curvature or damping")
        if stored:
            self._is_trusted |= bool(np.nan_to_num(scores).any())
        else:
            self._pending[path] = {"scores": scores, "digest": digest, "rounding": rounding}
        if self._is_trusted:
            self.flush()
        return stored.get("scores", scores)

    def flush(self) -> None:
        """Writes the scores that were held back."""
        for path, record in self._pending.items():
            partial = path.with_suffix(f".{jax.process_index()}.part")
            with partial.open("wb") as file:
                np.savez(file, **record, **self._own)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        self._pending.clear()

    def _anywhere(self, batch: Any, holds: bool) -> bool:
        """Whether `holds` on any host. All must take the same branch, or one waits for ever."""
        if not meshes.spans_hosts((self._params, batch)):
            return holds
        return bool(multihost_utils.process_allgather(np.bool_(holds)).any())

    def _is_alike(self, stored: Record, tolerance: float) -> bool:
        """Whether a file is of these parameters and this damping, as far as it says."""
        said, own = self._own | stored, self._own
        return str(said["params"]) == own["params"] and _agree(
            own["damping"], said["damping"], tolerance
        )

    def _other(self, what: str) -> ValueError:
        return ValueError(
            f"checkpoints={str(self._folder)!r} ({here()}) holds another scan, which differs in "
            f"{what}. Pass the same ones, with the batches in the same order, or a new folder. "
            "Nothing was overwritten."
        )


def _agree(new: Any, old: Any, tolerance: float) -> bool:
    allowed = tolerance * np.nan_to_num(np.abs(old), posinf=0).max(initial=0)
    return new.shape == old.shape and np.allclose(new, old, 0, allowed, equal_nan=True)
