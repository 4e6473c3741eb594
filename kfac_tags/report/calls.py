"""Takes apart the arguments of a function that gets both a loss's arguments and options."""

import dataclasses
from collections.abc import Callable
from typing import Any

from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.tracer.calls.arguments import PackedLoss
from kfac_tags.tracer.calls.signatures import takes


def bind(
    loss: Callable[..., Any], params: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[LossFunction, Any, Any, Options]:
    """The loss, the parameters, the batch and the options. A name that both take is an option."""
    known = {field.name for field in dataclasses.fields(Options)}
    own = {k: v for k, v in keywords.items() if k not in known and (k == "batch" or takes(loss, k))}
    options = Options.of({k: v for k, v in keywords.items() if k not in own})
    packed = PackedLoss(loss, options.axis_name)
    return packed, *packed.pack(params, args, own), options
