"""Finds the ground-state energy of a molecule with a FermiNet."""

import argparse
import csv
import itertools
import math
import os
import pathlib
import time
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from examples.checkpoints import Checkpoints
from examples.ferminet import molecules, network, pretraining, sampler, vmc

COLUMNS = ("step", "seconds", "energy", "variance", "acceptance")
SAVE_PERIOD = 100
AVERAGED = 0.1  # the further steps whose parameters are averaged, as a part of the training
MEASUREMENTS = 512_000  # of the local energy, for the result
UNRECORDED = {"optimizer": "kfac", "walkers": 512}  # the settings of a checkpoint that names none
LARGER = {"determinants": 8, "smooth": True}  # the network for more than four electrons


def count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("must be at least 2")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be positive")
    return float(text)


def arguments() -> tuple[argparse.Namespace, molecules.Molecule]:
    parser = argparse.ArgumentParser(prog="python -m examples.ferminet", description=__doc__)
    parser.add_argument(
        "system", help=f"{', '.join(molecules.SYSTEMS)}, or an XYZ file in ångström"
    )
    parser.add_argument("--charge", type=int, default=0)
    parser.add_argument("--spin", type=int, help="up minus down electrons (default: 0 or 1)")
    parser.add_argument("--optimizer", choices=vmc.TUNED, help="default: spring")
    tuned = parser.add_argument_group("settings", "By default those in `vmc.TUNED`.")
    tuned.add_argument("--learning-rate", type=positive, dest="rate")
    tuned.add_argument("--damping", type=positive)
    tuned.add_argument("--norm-constraint", type=positive)
    tuned.add_argument("--momentum", type=float)
    tuned.add_argument("--walkers", type=count)
    tuned.add_argument("--determinants", type=count)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=count, help="default: 1,000 to 12,000, by the electrons")
    length.add_argument("--seconds", type=float, help="train for this long instead")
    parser.add_argument("--samples", type=count, help="per walker, for the result")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--out", type=pathlib.Path, default="out", help="folder for the log and the plot"
    )
    parser.add_argument("--checkpoints", type=pathlib.Path, help="a folder to save to and resume")
    args = parser.parse_args()
    if args.optimizer == "adam" and (args.damping or args.norm_constraint or args.momentum):
        parser.error("adam takes no --damping, --norm-constraint or --momentum")
    try:
        return args, molecules.load(args.system, args.charge, args.spin)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def choose_settings(
    args: argparse.Namespace, molecule: molecules.Molecule, saved: Checkpoints | None
) -> vmc.Settings:
    """Those on the command line, or else those of the run that is resumed, or else tuned ones."""
    given = {k: v for k, v in vars(args).items() if k in vmc.Settings._fields and v is not None}
    if saved and saved.step is not None:
        given = saved.notes.get("settings", UNRECORDED) | given
    elif molecule.electrons > 4:
        given = LARGER | given
    return vmc.TUNED[given.get("optimizer", "spring")]._replace(**given)


def default_steps(molecule: molecules.Molecule, settings: vmc.Settings) -> int:
    """Small systems get about the same time with each optimizer."""
    if molecule.electrons > 4:
        return 12_000
    return 1000 if molecule.electrons <= 2 else 3500 if settings.optimizer == "spring" else 2000


def smooth(values: np.ndarray) -> np.ndarray:
    """The mean of the last tenth of the values so far."""
    sums, ends = np.append(0, values.cumsum()), np.arange(1, len(values) + 1)
    starts = ends * 9 // 10
    return (sums[ends] - sums[starts]) / (ends - starts)


def plot(log: np.ndarray, energy: float, reference: float | None, path: pathlib.Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(log[:, 0], log[:, 2], color="lightgrey", linewidth=0.5, label="each step")
    axes.plot(log[:, 0], smooth(log[:, 2]), label="running mean")
    axes.axhline(energy, color="tab:orange", label="averaged parameters")
    if reference is not None:
        axes.axhline(reference, color="black", linestyle=":", label="reference")
    axes.set(xlabel="step", ylabel="energy (Ha)", ylim=(energy - 0.02, energy + 0.05))
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    # A GPU's default products have three digits, and an energy needs six.
    jax.config.update("jax_default_matmul_precision", "highest")
    # On a CPU, XLA runs kernels as small as these on one core for each device.
    jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 2)))
    args, molecule = arguments()
    problem, started = vmc.Vmc(molecule), time.perf_counter()
    saved = args.checkpoints and Checkpoints(
        args.checkpoints,
        charges=molecule.charges.tolist(),
        nuclei=molecule.nuclei.tolist(),
        electrons=[molecule.up, molecule.down],
        seed=args.seed,
    )
    settings, resumes = choose_settings(args, molecule, saved), saved and saved.step is not None
    if saved:
        shapes = {"walkers": settings.walkers, "determinants": settings.determinants}
        saved.claim(optimizer=settings.optimizer, **shapes)
    steps = None if args.seconds else args.steps or default_steps(molecule, settings)
    first = network.init(
        molecule, args.seed, determinants=settings.determinants, smooth=settings.smooth
    )
    start = first, sampler.init(molecule, settings.walkers, args.seed)
    if pretraining.applies(molecule) and not resumes:
        start = pretraining.pretrain(molecule, *start)
    advance, training = problem.start(*start, settings)
    args.out.mkdir(parents=True, exist_ok=True)
    name = args.out / f"{pathlib.Path(args.system).stem}-{settings.optimizer}"
    log: list[Any] = []
    if resumes:
        training, notes = saved.restore(training)
        log = notes["log"]
        started = time.perf_counter() - log[-1][1]

    def is_done() -> bool:
        return len(log) >= steps if steps else bool(log) and log[-1][1] >= args.seconds

    with (
        open(f"{name}.csv", "w", newline="", buffering=1) as file,
        tqdm(desc="train", total=steps, initial=len(log), mininterval=1) as bar,
    ):
        writer = csv.writer(file)
        writer.writerows([COLUMNS, *log])
        while not is_done():
            training = advance(training)
            energies, acceptance = (
                np.asarray(training.energies, float),
                float(training.walkers.acceptance),
            )
            seconds = round(time.perf_counter() - started, 3)
            log.append((len(log) + 1, seconds, energies.mean(), energies.var(), acceptance))
            writer.writerow(log[-1])
            bar.set_postfix_str(f"{np.mean([row[2] for row in log[-50:]]):.4f} Ha", refresh=False)
            bar.update()
            if saved and (len(log) % SAVE_PERIOD == 0 or is_done()):
                saved.save(len(log), training, {"log": log, "settings": settings._asdict()})

    further = range(int(AVERAGED * len(log)))
    training = vmc.averaged(advance, training, tqdm(further, "average", mininterval=1))
    seconds = time.perf_counter() - started
    wanted = args.samples or -(-MEASUREMENTS // settings.walkers)
    samples = itertools.islice(problem.measure(training.params, training.walkers), wanted)
    energy, error = vmc.mean_and_error(
        np.stack(list(tqdm(samples, "measure", wanted, mininterval=1)))
    )
    if not math.isfinite(energy):
        raise SystemExit(
            f"The energy is not finite. See {name}.csv, and try a lower --learning-rate."
        )
    plot(np.array(log), energy, molecule.reference, pathlib.Path(f"{name}.png"))
    print(f"trained for {len(log)} steps and averaged {len(further)} more, in {seconds:.0f} s")
    print(f"wrote {name}.csv and {name}.png")
    if molecule.reference is not None:
        gap = 1e3 * (energy - molecule.reference)
        print(f"{gap:+.2f} mHa from the reference, {molecule.reference} Ha")
    print(f"energy {energy:.6f} +- {error:.6f} Ha")


if __name__ == "__main__":
    main()
