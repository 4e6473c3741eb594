"""What multiplies the sums of a loss: a power of the number of examples, or a function of a total.

A stream of batches can be added up in one pass if all trained sums have one such multiplier, as
those of a mean, a sum or a masked mean do.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from kfac_tags.estimation.splitting.growth import Growth, number
from kfac_tags.tracer.dataflow import is_float, links
from kfac_tags.tracer.graph import TRANSPARENT, Graph, Node, Var
from kfac_tags.tracer.primitives import LAYOUT, LINEAR


class Multiplier(NamedTuple):
    """`examples ** power · total ** sign`, where `total` is a function of one sum of data."""

    power: int = 0
    total: Var | None = None
    sign: int = 0

    def times(self, other: "Multiplier", sign: int) -> "Multiplier | None":
        """The product with `other`, or with its inverse for a `sign` of -1."""
        if self.total and other.total:
            return None
        total, own = self.total or other.total, self.sign + sign * other.sign
        return Multiplier(self.power + sign * other.power, total, own)


ONE = Multiplier()


class Scaling:
    """Follows the multipliers through some `nodes`. None stands for any other dependence.

    Args:
        sums: the values that add up the examples. What is made of them must stay linear.
        totals: the sums of data that the others may be divided by.
        trained: if given, terms without a derivative do not count.

    Attributes:
        roots: for each function of one of `totals` and of constants, that total.
        offset: the values to which something was added that is neither a sum nor zero.
        scales_offset: whether a trained term of that kind, a penalty, meets a multiplier.
    """

    def __init__(
        self,
        growth: Growth,
        nodes: Iterable[Node],
        sums: Collection[Var],
        totals: Collection[Var] = (),
        trained: Collection[Var] | None = None,
    ) -> None:
        self._growth, self._sums, self._totals, self._trained = growth, sums, totals, trained
        self._of: dict[Var, Multiplier | None] = {
            var: None if power is None else Multiplier(power)
            for var, power in growth.powers.items()
        }
        self._summed: set[Var] = set()
        self._zeros: set[Var] = set()  # the inputs of bodies that start at zero
        self._keys: dict[Var, Hashable] = {}
        self.roots: dict[Var, Var] = {}
        self.offset: set[Var] = set()
        self.scales_offset = False
        for node in nodes:
            self._node(node)

    def __getitem__(self, var: Var) -> Multiplier | None:
        return self._of.get(var, ONE)

    def is_same(self, a: Var, b: Var) -> bool:
        """Whether two functions of totals are computed alike."""
        return self._keys[a] == self._keys[b]

    def _node(self, node: Node) -> None:
        if node.name in TRANSPARENT:
            self._enter(node)
        elif any(var in self._growth.places or var in self._growth.given for var in node.outputs):
            return
        elif (root := self._root(node)) is not None:
            for var in node.outputs:
                operands = (
                    self._keys.get(v, v if v.value is None else number(v)) for v in node.inputs
                )
                self._note_total(var, root, (node.name, str(node.params), *operands))
        elif node.outputs:
            self._compute(node)
        for var in node.outputs:
            if var in self._totals and self[var] == ONE:
                self._note_total(var, var, (node.name, str(node.params), *node.inputs, var.shape))
            elif var in self._sums:
                self._summed.add(var)

    def _root(self, node: Node) -> Var | None:
        """The total of which `node` is a scalar function, as `max(mask.sum(), 1)` is, or None."""
        roots = {self.roots.get(var) for var in node.inputs if number(var) is None}
        is_plain = self._growth.powers.keys().isdisjoint(node.inputs) and len(roots) == 1
        return roots.pop() if is_plain and all(var.size == 1 for var in node.outputs) else None

    def _note_total(self, var: Var, root: Var, key: Hashable) -> None:
        is_number = var.size == 1 and (
            var is not root or not self._growth.flow.producer[var].bodies
        )
        self._of[var] = Multiplier(0, var, 1) if var.size == 1 else None
        self.roots[var], self._keys[var] = root, key if is_number else var

    def _compute(self, node: Node) -> None:
        summed = [var in self._summed for var in node.inputs]
        if node.name in ("mul", "dot_general", "div"):
            left, right = map(self.__getitem__, node.inputs)
            is_linear = not (summed[1] and (summed[0] or node.name == "div"))
            sign = -1 if node.name == "div" else 1
            found = (left and right and is_linear and left.times(right, sign)) or None
            for var, other in (node.inputs, node.inputs[::-1]):
                if var in self.offset:
                    self.offset.update(node.outputs)
                self.scales_offset |= self._is_penalty(var) and self[other] != ONE
        elif node.name in LINEAR:
            terms = node.inputs[node.name == "select_n" :]
            found = self._join(node.outputs, terms)
            # Only a choice between a sum and constants stays as it is when a total changes.
            chooses = node.name == "select_n" and self[node.inputs[0]] != ONE
            found = None if chooses and sum(map(self._has_examples, terms)) > 1 else found
        else:
            is_free = not any(summed) and all(self[var] == ONE for var in node.inputs)
            found = ONE if is_free else None
        self._of.update(dict.fromkeys(node.outputs, found))
        self._summed.update(node.outputs if any(summed) else ())

    def _is_penalty(self, var: Var) -> bool:
        is_trained = self._trained is not None and var in self._trained
        return is_trained and (var in self.offset or not self._has_examples(var))

    def _has_examples(self, var: Var) -> bool:
        """Whether `var` holds values of examples or their sums, and not only constants."""
        return var in self._summed or self._growth.is_per_example(var)

    def _is_zero(self, var: Var) -> bool:
        while (node := self._growth.flow.producer.get(var)) and node.name in LAYOUT:
            var = node.inputs[0]
        return var in self._zeros or number(var) == 0

    def _join(self, results: list[Var], terms: list[Var]) -> Multiplier | None:
        """The multiplier that all `terms` of a sum share."""
        if self._trained is not None and any(var in self._trained for var in terms):
            terms = [var for var in terms if var in self._trained]
        with_examples = [var for var in terms if self._has_examples(var) or self[var] != ONE]
        rest = (
            var
            for var in terms
            if var not in with_examples and (is_float(var) or not with_examples)
        )
        if not self._summed.isdisjoint(terms) and (
            not self.offset.isdisjoint(terms) or not all(map(self._is_zero, rest))
        ):
            self.offset.update(results)
        found = [self[var] for var in with_examples] or [ONE]
        return found[0] if all(self._agree(found[0], other) for other in found) else None

    def _agree(self, a: Multiplier | None, b: Multiplier | None) -> bool:
        if a is None or b is None or (a.power, a.sign) != (b.power, b.sign):
            return False
        return a.total is None or b.total is None or self.is_same(a.total, b.total)

    def _enter(self, node: Node) -> None:
        """Follows a scan or a branch. A scan is visited twice, since its carry feeds itself."""
        sources: dict[Var, list[Var]] = {}
        for source, target, _ in links(node):
            sources.setdefault(target, []).append(source)
        for _ in range(1 + (node.name == "scan")):
            for body in node.bodies:
                self._pass(sources, body.inputs)
                self._body(body)
        self._pass(sources, node.outputs)

    def _body(self, body: Graph) -> None:
        for node in body.nodes:
            self._node(node)

    def _pass(self, sources: Mapping[Var, list[Var]], targets: list[Var]) -> None:
        for var in targets:
            own = sources.get(var, [])
            outer = [source for source in own if source.graph is not var.graph]
            if var in var.graph.inputs and all(map(self._is_zero, outer)):
                self._zeros.add(var)
            self._of[var] = self._join([var], own)
            self._summed.update([var] * (not self._summed.isdisjoint(own)))
