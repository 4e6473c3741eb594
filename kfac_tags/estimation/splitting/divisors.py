"""What each batch of a stream weighs, so that all stand for the one batch that holds them."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags.estimation.splitting.scaling import ONE, Multiplier
from kfac_tags.estimation.splitting.separability import Separation
from kfac_tags.tracer.editing import redefine
from kfac_tags.tracer.fragments import Fragment
from kfac_tags.tracer.primitives import DEVICE_SUMS


class Weight(NamedTuple):
    """The loss of several batches is `Σ of_batch · loss` over a function of `Σ of_total`."""

    of_batch: Any
    of_total: Any  # 0 for a loss that sums, which is not divided at all


SUM = Weight(1, 0)


@dataclasses.dataclass(frozen=True)
class Divisor:
    """What all trained sums of a loss are divided by. Weights are in units of loss values.

    Attributes:
        kind: "nothing", "examples", a function of one "total" such as a mask's, or "several". The
            last takes a pass over the stream, to find the totals, before any batch can be weighed.
        values: the loss values of an example.
        scales_penalty: whether a penalty would not count just once in a weighted mean of batches.
        totals: the numbers of the sums that are that total.
        summands: how many terms an example adds to that total.
        function: gives the divisor from it, to the power of `sign`.
        spans_devices: whether the loss itself adds up that total over the devices.
    """

    kind: Literal["nothing", "examples", "total", "several"]
    values: float
    scales_penalty: bool
    totals: tuple[int, ...] = ()
    summands: float = 1
    function: Fragment | None = None
    sign: int = 1
    spans_devices: bool = False

    def stand_in(self, total: Array, examples: int) -> Array:
        """The total to run a batch with: its own, unless that is 0, as for a batch of padding."""
        return jnp.where(total <= 0, self.summands * examples, total).astype(total.dtype)

    def in_values(self, total: Array) -> Array:
        return total.reshape(()) * (self.values / self.summands)

    def of_total(self, in_values: Array) -> Array:
        """The divisor for a total. Both are in units of loss values."""
        if self.function is None:
            return in_values
        like, unit = self.function.inputs[0], self.values / self.summands
        total = (in_values / unit).reshape(like.shape)
        if self.function.nodes:
            is_count = jnp.issubdtype(like.dtype, jnp.integer)
            total = self.function((jnp.round(total) if is_count else total).astype(like.dtype))
        return unit * total.reshape(()).astype(in_values.dtype) ** self.sign


def find_divisor(separation: Separation, values: float) -> Divisor:
    """The divisor of a loss with so many `values` for each example."""
    scaling = separation.scaling
    found, scales = scaling[separation.results[0]], scaling.scales_offset
    if found == ONE:
        return Divisor("nothing", values, True)
    if found == Multiplier(-1):
        return Divisor("examples", values, scales)
    if found is None or found.total is None or found.power:
        return Divisor("several", values, True)
    root = scaling.roots[found.total]
    roots = (own.var if scaling.roots.get(own.var) is own.var else None for own in separation.sums)
    same = tuple(i for i, var in enumerate(roots) if var and scaling.is_same(var, root))
    node = separation.sums[same[0]].node
    if separation.sums[same[0]].kind != "sum":
        return Divisor("several", values, True)
    summands = values if node.bodies else node.inputs[0].size / separation.growth.size
    function = Fragment.of(found.total, root, separation.growth.flow.producer.get, lambda _: True)
    scales |= separation.results[0] in scaling.offset
    # The function will be given the total of all devices, so it must not add them up again.
    adding = [node for node in function.nodes if node.name in DEVICE_SUMS]
    nodes = [redefine(n.outputs[0], n.inputs[0], n) if n in adding else n for n in function.nodes]
    function = function._replace(nodes=nodes)
    return Divisor("total", values, scales, same, summands, function, -found.sign, bool(adding))
