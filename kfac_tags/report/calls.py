"""Takes apart the arguments of a function that gets both a loss's arguments and options."""

import dataclasses
from collections.abc import Callable
from typing import Any

from kfac_tags.estimation.options import LossFunction, Options
from kfac_tags.tracer.calls.arguments import Arguments, takes
from kfac_tags.tracer.calls.explicit import ShardedLoss


def bind(
    loss: Callable[..., Any], params: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[LossFunction, Any, Any, Options]:
    """The loss, the parameters, the batch and the options. A name that both take is an option."""
    known = {field.name for field in dataclasses.fields(Options)}
    own = {k: v for k, v in keywords.items() if k not in known and (k == "batch" or takes(loss, k))}
    options = Options.of({k: v for k, v in keywords.items() if k not in own})
    arguments = Arguments(loss, options.axis_name)
    sharded, packed = ShardedLoss(arguments.loss), arguments.pack(params, args, own)
    sharded.expect(*packed)
    return sharded, *packed, options
