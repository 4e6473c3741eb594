"""A jaxpr as a graph that is easy to analyse and to edit.

Calls to `jit` and `checkpoint` are inlined, so that no analysis has to know of them; a node
remembers the checkpoints around it. Only loops, branches and custom derivatives keep bodies.
Every variable is distinct, also across bodies.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from kfac_tags._base.errors import user_line

CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
TRANSPARENT = {"scan", "cond"}  # the bodies that the interpreter can tap


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """A value in a graph; a constant if it has a `value`."""

    aval: Any
    graph: "Graph"
    value: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", bool)

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of all its values: one more leading axis for each scan around it."""
        return self.graph.stack + self.shape


@dataclasses.dataclass(eq=False, slots=True)
class Checkpoint:
    """One call to `jax.checkpoint`."""

    prevent_cse: bool
    policy: Any


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One primitive. `apply` computes the list of its outputs from its inputs."""

    name: str
    params: dict[str, Any]
    inputs: list[Var]
    outputs: list[Var]
    apply: Callable[..., Sequence[Any]]
    checkpoints: tuple[Checkpoint, ...] = ()
    sources: tuple[Any, ...] = ()  # of the equation, then of the calls around it
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    found: Any = None  # of a loss tag that the matcher has added: a pytree of further variables

    @property
    def line(self) -> str:
        """The user's line that made this node."""
        return next(filter(None, map(source_line, self.sources)), "unknown line")


def source_line(source: Any) -> str | None:
    """The user's line in the source information of an equation."""
    frames = source.traceback.frames if source.traceback else ()
    return user_line((frame.file_name, frame.line_num) for frame in frames)


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    """A function: the whole program, or the body of its `owner`."""

    owner: Node | None = None
    parent: "Graph | None" = None
    inputs: list[Var] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    def owners(self) -> list[Node]:
        """The nodes that this graph lies in, outermost first."""
        return [*self.parent.owners(), self.owner] if self.parent and self.owner else []

    @functools.cached_property
    def stack(self) -> tuple[int, ...]:
        """The lengths of the scans around this graph, outermost first."""
        return tuple(node.params["length"] for node in self.owners() if node.name == "scan")

    @property
    def barrier(self) -> Node | None:
        """The outermost node around this graph that the interpreter cannot see into."""
        return next((node for node in self.owners() if node.name not in TRANSPARENT), None)

    @functools.cached_property
    def active(self) -> Var | None:
        """In a branch: a constant that reads true if it was taken. Elsewhere None."""
        if not any(node.name == "cond" for node in self.owners()):
            return None
        return Var(jax.core.ShapedArray((), bool), self, True)

    def walk(self) -> Iterator[Node]:
        """All nodes in program order, those in bodies too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def is_loss_tag(node: Node) -> bool:
    return node.name == "loss_tag"


def is_layer_tag(node: Node) -> bool:
    return node.name == "layer_tag"


def holds(node: Node, wanted: Callable[[Node], bool]) -> bool:
    """Whether a `wanted` node lies in the bodies of `node`."""
    return any(wanted(inner) for body in node.bodies for inner in body.walk())


def check_visible(tag: Node) -> None:
    """Raises if `tag` lies where no value can be read or tapped."""
    barrier = tag.inputs[0].graph.barrier
    if barrier is not None:
        raise ValueError(
            f"The tag at {tag.line} is inside `{barrier.name}` ({barrier.line}), which cannot be "
            "traced into. Move the tag outside it, or write a loop with `lax.scan`."
        )
