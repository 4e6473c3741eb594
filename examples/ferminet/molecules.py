"""Molecules by name or from XYZ files. Lengths are in bohr, and energies in hartree."""

import dataclasses
import itertools
import math
import pathlib
import re

import numpy as np

BOHR_PER_ANGSTROM = 1.8897261246
ELEMENTS = """H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar
K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr"""
NUMBERS = {symbol.lower(): number for number, symbol in enumerate(ELEMENTS.split(), 1)}

Atom = tuple[int, tuple[float, ...]]  # nuclear charge and position
ORIGIN = (0.0, 0.0, 0.0)
# The atoms, and the exact or best known non-relativistic energy.
SYSTEMS: dict[str, tuple[list[Atom], float]] = {
    "H": ([(1, ORIGIN)], -0.5),
    "H2": ([(1, ORIGIN), (1, (0.0, 0.0, 1.4))], -1.174476),
    "He": ([(2, ORIGIN)], -2.903724),
    "Li": ([(3, ORIGIN)], -7.478060),
    "LiH": ([(3, ORIGIN), (1, (0.0, 0.0, 3.015))], -8.070548),
    "Be": ([(4, ORIGIN)], -14.66736),
    "B": ([(5, ORIGIN)], -24.65391),
    "C": ([(6, ORIGIN)], -37.8450),
}
SPINS = {"c": 2}  # of the ground states that are no singlet or doublet


@dataclasses.dataclass(frozen=True)
class Molecule:
    charges: np.ndarray  # [atom]
    nuclei: np.ndarray  # [atom, 3]
    up: int  # the first electrons have spin up
    down: int
    reference: float | None = None

    @property
    def electrons(self) -> int:
        return self.up + self.down


def load(system: str, charge: int = 0, spin: int | None = None) -> Molecule:
    """A named system or an XYZ file. `spin` is up minus down electrons.

    By default it is that of a named system's ground state, and else 0 or 1.
    """
    named = {name.lower(): entry for name, entry in SYSTEMS.items()}
    if system.lower() in named:
        atoms, reference = named[system.lower()]
    elif pathlib.Path(system).is_file():
        atoms, reference = read_xyz(pathlib.Path(system)), None
    else:
        raise ValueError(f"{system!r} is no file and none of {', '.join(SYSTEMS)}.")
    count = sum(number for number, _ in atoms) - charge
    if count < 1:
        raise ValueError(f"A charge of {charge} leaves {system} no electron. Lower the charge.")
    usual = count % 2 if charge else SPINS.get(system.lower(), count % 2)
    spin = usual if spin is None else spin
    if abs(spin) > count or (count + spin) % 2:
        possible = ", ".join(map(str, range(count % 2, count + 1, 2)))
        raise ValueError(
            f"{count} electrons cannot have spin {spin}. The spin is the number of up minus the "
            f"number of down electrons, not the multiplicity. Use one of {possible}."
        )
    charges, nuclei = (np.array(column, np.float32) for column in zip(*atoms))
    ground_state = charge == 0 and abs(spin) == usual
    up = (count + abs(spin)) // 2
    return Molecule(charges, nuclei, up, count - up, reference if ground_state else None)


def read_xyz(path: pathlib.Path) -> list[Atom]:
    """The atom count, a comment line, and then `symbol x y z` in ångström for each atom."""
    text = path.read_bytes().decode("utf-8-sig", errors="replace")
    numbered = enumerate(re.split(r"\r*\n|\r", text), 1)
    lines = list(itertools.dropwhile(lambda line: not line[1].strip(), numbered))
    if not lines or not re.fullmatch(r"0*[1-9][0-9]*", lines[0][1].split()[0]):
        raise ValueError(
            f"{path} does not start with the number of atoms, as an XYZ file in UTF-8 does."
        )
    count = int(lines[0][1].split()[0])
    rows = [(number, line.split()) for number, line in lines[2:] if line.strip(" \t\x1a")]
    if len(rows) != count:
        raise ValueError(
            f"{path} announces {count} atoms, but has {len(rows)} lines after the comment line. "
            "Correct the count, keep the second line for a comment, and hold one geometry only."
        )
    species, position = _columns(lines[1][1], path)
    atoms = [
        _atom([*(fields[species:] or [""])[:1], *fields[position:]], f"{path}, line {number}")
        for number, fields in rows
    ]
    for (first, a), (second, b) in itertools.combinations(zip(rows, atoms), 2):
        if math.dist(a[1], b[1]) < 1e-3:
            raise ValueError(
                f"{path}: lines {first[0]} and {second[0]} put two atoms in one place."
            )
    return atoms


def _columns(comment: str, path: pathlib.Path) -> tuple[int, int]:
    """The columns of the element and of x. An extended file names them in its comment line."""
    flags = re.search(r"""(?i)\bpbc\s*=\s*["'\[{]?((?:[\s,]*(?:true|false|t|f)\b)+)""", comment)
    # A lattice is periodic in all directions, unless `pbc` says otherwise.
    if "t" in flags[1].lower() if flags else re.search(r"(?i)\bLattice\s*=", comment):
        raise ValueError(f"{path} describes a periodic system. Only molecules are supported.")
    named = re.search(r"""(?i)\bProperties\s*=\s*["']?(\w+:[^\s"']*)""", comment)
    if not named:
        return 0, 1
    columns = re.findall(r"(\w+):[srilSRIL]:(\d+)", named[1])
    starts = itertools.accumulate((int(width) for _, width in columns), initial=0)
    at = {(name.lower(), int(width)): start for (name, width), start in zip(columns, starts)}
    species = at.get(("species", 1), at.get(("z", 1)))
    if species is None or ("pos", 3) not in at or named[1].count(":") != 3 * len(columns) - 1:
        raise ValueError(
            f"{path} has the columns {named[1]}. Give it `species:S:1` or `Z:I:1`, and `pos:R:3`."
        )
    return species, at["pos", 3]


def _atom(fields: list[str], place: str) -> Atom:
    label = fields[0].lower()
    number = int(label) if label.isdecimal() else NUMBERS.get(label.rstrip("0123456789"), 0)
    if not 1 <= number <= len(NUMBERS):
        raise ValueError(f"{place}: {fields[0]!r} is no symbol or atomic number from H to Kr.")
    try:
        # Fortran writes exponents with a D, and a word processor has its own minus sign.
        position = [float(f.lower().replace("d", "e").replace("−", "-")) for f in fields[1:4]]
    except ValueError:
        position = []
    if len(position) < 3 or not all(map(math.isfinite, position)):
        raise ValueError(
            f"{place}: {' '.join(fields[1:4])!r} is not three coordinates. Write x, y and z in "
            "ångström, with decimal points and spaces between them."
        )
    return number, tuple(BOHR_PER_ANGSTROM * x for x in position)
