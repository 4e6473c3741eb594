"""Counts the kernels of a program that XLA has compiled for a GPU, and estimates their time.

The counts are the compiler's. The seconds are estimates, which no GPU has checked: kernels run one
after the other, each at the slower of its arithmetic and its memory traffic.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping

# 60% of an H100's peak FLOP/s, and 80% of its memory's and its NVLink's bytes a second.
RATES = {"bf16": 5.9e14, "tf32": 3.0e14, "f32": 4.0e13}
MEMORY, LINK = 2.7e12, 3.6e11
LAUNCH, WAIT = 2e-6, 2e-5  # seconds to start a kernel, and for a collective or a read by the host

Counts = collections.Counter[str]  # of floats
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_KERNEL = re.compile(r"parameter|constant|bitcast|tuple|partition-id|after-all|-done")
_COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of HLO."""

    result: str  # its type
    opcode: str
    tail: str  # its operands and attributes

    @functools.cached_property
    def arrays(self) -> list[tuple[int, list[int]]]:
        """The bits of an element, and the shape, of each result."""
        found = _ARRAY.findall(self.result)
        return [(int(bits or 8), [int(n) for n in re.findall(r"\d+", s)]) for bits, s in found]

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.tail.partition(")")[0])

    @property
    def elements(self) -> int:
        return math.prod(self.arrays[0][1])

    def size(self, touched: Mapping[int, int] | None = None) -> float:
        """Its bytes. `touched` gives the elements that count, by those that an array has."""
        counts = [(bits, math.prod(shape)) for bits, shape in self.arrays]
        return sum(bits / 8 * (touched or {}).get(n, n) for bits, n in counts)


class Program:
    """The HLO `text` of one of some `devices`.

    Args:
        shares: the part of all steps that take a conditional's dearest branch, by its name scope.
            The others take its cheapest. A conditional in none of these scopes counts as 1.
    """

    def __init__(self, text: str, devices: int, shares: Mapping[str, float]) -> None:
        self._devices, self._shares = devices, shares
        self._computations: dict[str, list[Instruction]] = {}
        self._named: dict[str, Instruction] = {}
        for header, body in re.findall(r"^(\S[^\n]*) \{\n(.*?)^\}", text, re.M | re.S):
            name = header.split()[0].removeprefix("%")
            own = {m[1]: Instruction(*m.groups()[1:]) for m in _INSTRUCTION.finditer(body)}
            self._computations[name] = list(own.values())
            self._named |= own

    def count(self, computation: str = "ENTRY") -> Counts:
        """The totals of one run of a `computation`."""
        return sum(map(self._of, self._computations[computation]), Counts())

    def _callees(self, instruction: Instruction) -> list[str]:
        attributes = instruction.tail.partition(")")[2]
        return [
            name for name in re.findall(r"%([\w.-]+)", attributes) if name in self._computations
        ]

    def _of(self, instruction: Instruction) -> Counts:
        opcode, wait = instruction.opcode, _counts(seconds=WAIT, waits=1)
        if _NO_KERNEL.search(opcode):
            return Counts()
        if opcode == "while":
            known = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.tail)
            body = re.findall(r"body=%([\w.-]+)", instruction.tail)[0]
            if not known:
                return self.count(body) + wait
            return _scaled(self.count(body), int(known[1]))
        if opcode == "conditional":
            branches = sorted(
                map(self.count, self._callees(instruction)), key=lambda c: c["seconds"]
            )
            scopes = (p for name, p in self._shares.items() if f"/{name}/cond" in instruction.tail)
            share = next(scopes, 1.0)
            return _scaled(branches[0], 1 - share) + _scaled(branches[-1], share) + wait
        if opcode in ("call", "async-start"):
            return self.count(self._callees(instruction)[0])
        operands = [self._named[name] for name in instruction.operands]
        if _COLLECTIVE.match(opcode):
            copies = {"all-reduce": 2, "all-gather": self._devices}.get(opcode[:10], 1)
            sent = copies * sum(a.size() for a in operands) * (1 - 1 / self._devices)
            return _counts(seconds=sent / LINK + WAIT, sent=sent)
        if "solver" in instruction.tail.partition("metadata=")[0]:
            return _counts(solvers=math.prod(operands[0].arrays[0][1][:-2]))
        inside = self._fused(instruction)
        touched = dict(filter(None, map(self._slice, inside)))
        # The type of an asynchronous kernel also lists its operands.
        arrays = [instruction] if opcode == "fusion-start" else [instruction, *operands]
        moved = sum(a.size(touched) for a in arrays)
        # An array that is updated in place is not read.
        moved -= sum(i.size(touched) for i in inside if i.opcode == "dynamic-update-slice")
        if "AllocateBuffer" in instruction.tail:
            moved = 0
        products = [found for i in inside if (found := self._product(i))]
        busy = max(sum(flops / rate for flops, rate in products), moved / MEMORY)
        return _counts(seconds=busy + LAUNCH, kernels=1, flops=sum(f for f, _ in products))

    def _fused(self, instruction: Instruction) -> list[Instruction]:
        if not instruction.opcode.startswith("fusion"):
            return [instruction]
        parts = self._computations[self._callees(instruction)[0]]
        return [inner for part in parts for inner in self._fused(part)]

    def _slice(self, instruction: Instruction) -> tuple[int, int] | None:
        """The elements of an array, and of the part of it that `instruction` reads or writes."""
        if instruction.opcode not in ("dynamic-slice", "dynamic-update-slice"):
            return None
        whole, update = (self._named[name] for name in instruction.operands[:2])
        part = instruction if instruction.opcode == "dynamic-slice" else update
        return whole.elements, part.elements

    def _product(self, instruction: Instruction) -> tuple[float, float] | None:
        """The FLOPs of a matrix product, and their rate."""
        axes = re.search(r'lhs_contracting_dim\w+\W+([\d,"]*)', instruction.tail)
        if not axes:
            return None
        bits, shape = self._named[instruction.operands[0]].arrays[0]
        summed = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
        kind = "bf16" if bits < 32 else "f32" if "highest" in instruction.tail.lower() else "tf32"
        return 2 * summed * instruction.elements, RATES[kind]


def _counts(**numbers: float) -> Counts:
    return Counts(numbers)  # type: ignore[arg-type]


def _scaled(counts: Counts, factor: float) -> Counts:
    return _counts(**{name: factor * n for name, n in counts.items()})
