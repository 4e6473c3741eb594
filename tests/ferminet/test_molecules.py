import numpy as np
import pytest

from examples.ferminet import molecules

LIH = "2\nlithium hydride\nLi 0.0 0.0 0.0\nH 0.0 0.0 1.595469\n"


def load(tmp_path, content, **arguments):
    path = tmp_path / "molecule.xyz"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return molecules.load(str(path), **arguments)


@pytest.mark.parametrize(
    "content",
    [
        LIH,
        LIH.replace("\n", "\r\n"),
        LIH.replace("\n", "\r"),
        LIH.encode("utf-8-sig"),
        LIH.replace("lithium", "Ångström").encode("latin-1"),
        LIH.replace(" ", "\t"),
        LIH.lower(),
        LIH.upper(),
        LIH.replace("Li ", "3 ").replace("H ", "1 "),
        LIH.replace("H ", "H1 "),
        LIH.replace("lithium hydride", ""),
        LIH.replace("0.0\n", "0.0 0.7 -0.1 x\n"),
        LIH.replace("1.595469", "15.95469D-1"),
        "\n  " + LIH + "\n\n",
        LIH.rstrip(),
    ],
)
def test_xyz_files_as_people_save_them(tmp_path, content):
    found = load(tmp_path, content)
    assert (found.charges.tolist(), found.up, found.down) == ([3, 1], 2, 2)
    np.testing.assert_allclose(found.nuclei, [[0, 0, 0], [0, 0, 3.015]], atol=1e-5)


def test_charge_and_spin(tmp_path):
    cation, triplet = load(tmp_path, LIH, charge=1), molecules.load("he", spin=2)
    assert (cation.up, cation.down, triplet.up, triplet.down) == (2, 1, 2, 0)
    assert triplet.reference is None
    carbon, singlet = molecules.load("C"), molecules.load("C", spin=0)
    assert (carbon.up, carbon.down, carbon.reference, singlet.reference) == (4, 2, -37.845, None)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (LIH, {"spin": 1}, "4 electrons cannot have spin 1.*0, 2, 4"),
        (LIH, {"spin": 6}, "cannot have spin 6"),
        (LIH, {"charge": 4}, "no electron"),
        ("3" + LIH[1:], {}, "announces 3 atoms, but has 2"),
        (LIH + LIH, {}, "one geometry only"),
        (LIH.replace("lithium hydride\n", ""), {}, "second line for a comment"),
        ("", {}, "number of atoms"),
        (LIH.replace("Li ", "Xx "), {}, "line 3: 'Xx'"),
        (LIH.replace("1.595", "1,595"), {}, "line 4.*decimal points"),
        (LIH.replace("1.595469", "nan"), {}, "line 4.*not three coordinates"),
        (LIH.replace("1.595469", "0"), {}, "lines 3 and 4 put two atoms in one place"),
    ],
)
def test_impossible_input_names_its_cause(tmp_path, content, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content, **arguments)


@pytest.mark.parametrize(
    ("columns", "row"),
    [("species:S:1:mass:R:1:pos:R:3", "H 1.008 {} 0 0"), ("pos:R:3:Z:I:1", "{} 0 0 1")],
)
def test_an_extended_file_names_its_columns(columns, row, tmp_path):
    path = tmp_path / "h2.xyz"
    path.write_text(f'2\nProperties={columns} pbc="F F F"\n{row.format(0)}\n{row.format(0.74)}\n')
    assert molecules.read_xyz(path)[1] == (1, (0.74 * molecules.BOHR_PER_ANGSTROM, 0, 0))
    path.write_text(path.read_text().replace("pos:", "forces:"))
    with pytest.raises(ValueError, match="pos:R:3"):
        molecules.read_xyz(path)


@pytest.mark.parametrize(
    ("flags", "is_periodic"),
    [("", True), ('pbc="False False True"', True), ("pbc=[F, T, F]", True), ('pbc="F F F"', False)],
)
def test_a_lattice_is_periodic_unless_its_flags_say_otherwise(flags, is_periodic, tmp_path):
    path = tmp_path / "h.xyz"
    path.write_text(f'1\nLattice="2 0 0 0 2 0 0 0 2" {flags}\nH 0 0 0\n')
    if is_periodic:
        with pytest.raises(ValueError, match="periodic"):
            molecules.read_xyz(path)
    else:
        assert molecules.read_xyz(path) == [(1, (0, 0, 0))]
