"""Plots the logs of `python -m examples.ferminet` against time, one panel for each system."""

import argparse
import pathlib

import numpy as np
from matplotlib.figure import Figure

from examples.ferminet import molecules
from examples.ferminet.__main__ import smooth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=pathlib.Path, nargs="+", help="such as out/He-kfac.csv")
    parser.add_argument("--plot", type=pathlib.Path, default="out/energies.png")
    args = parser.parse_args()

    systems = list(dict.fromkeys(path.stem.split("-")[0] for path in args.logs))
    figure = Figure(figsize=(4 * len(systems), 3.2), layout="constrained")
    panels = figure.subplot_mosaic([systems])
    for path in args.logs:
        system, optimizer = path.stem.split("-")
        log = np.genfromtxt(path, delimiter=",", names=True)
        gap = 1e3 * (smooth(log["energy"]) - molecules.SYSTEMS[system][1])
        panels[system].plot(log["seconds"], gap, label=optimizer)
    for system, axes in panels.items():
        axes.axhspan(0, 1.6, color="lightgrey", label="chemical accuracy")
        axes.set(title=system, xlabel="seconds", ylabel="mHa above the reference", ylim=(-2, 30))
        axes.legend()
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
