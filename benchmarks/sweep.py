"""Sweeps Adam's learning rate on the autoencoder, under the schedule of the demo."""

import argparse

import optax

from examples import autoencoder, data, models, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=float, nargs="+")
    parser.add_argument("--seconds", type=float, default=135)
    args = parser.parse_args()

    x, _ = data.digits()
    for rate in args.rates:
        trainer = race.scheduled(autoencoder.loss, optax.adam(rate))
        batches = (x[rows] for rows in data.shuffled(len(x), autoencoder.ADAM_BATCH))
        params = models.init_autoencoder(0)
        run = race.train(
            "Adam", trainer, params, batches, args.seconds, lambda p: autoencoder.error(p, x), 1
        )
        print(f"rate {rate:g}: {run.values[-1]:.3f} after {run.steps[-1]} steps", flush=True)


if __name__ == "__main__":
    main()
