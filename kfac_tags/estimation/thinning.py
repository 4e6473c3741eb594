"""Reading only some of a layer's rows, where a batch has more than its factors need."""

import math
from typing import NamedTuple

from jax import Array, lax


class Thinning(NamedTuple):
    """How many rows of a layer suffice. Of more, only every k-th is read."""

    rows_per_width: float  # of the block's wider factor
    least_rows: float
    shards: int  # the devices of a mesh, each of which keeps to its own rows

    def __call__(self, rows: Array, width: int) -> Array:
        """The part of `rows` that is read for factors of up to `width`."""
        most = int(len(rows) / max(self.rows_per_width * width, self.least_rows))
        # A stride that is coprime to every axis visits all positions of a sequence or an image.
        stride = next((k for k in range(most, 1, -1) if math.gcd(k, len(rows)) == 1), 1)
        if stride == 1:
            return rows
        parts = rows.reshape(math.gcd(len(rows), self.shards), -1, *rows.shape[1:])
        return lax.slice_in_dim(parts, 0, None, stride, axis=1).reshape(-1, *rows.shape[1:])
