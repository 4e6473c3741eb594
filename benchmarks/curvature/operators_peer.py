"""The side of `benchmarks.curvature.operators` that runs in curvlinops' environment."""

import pathlib
import sys
import time

import curvlinops
import numpy as np
import torch


def main() -> None:
    file, method, size = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    arrays = {name: torch.from_numpy(a) for name, a in np.load(file).items()}
    x, y, vector = (arrays.pop(name) for name in ("x", "y", "vector"))
    params, layers = list(arrays.values()), []
    for w, b in zip(params[::2], params[1::2]):
        if w.ndim == 4:
            layers += [torch.nn.Conv2d(w.shape[1], len(w), 3, stride=2)]
        else:
            layers += [torch.nn.Flatten(), torch.nn.Linear(w.shape[1], len(w))]
        layers[-1].load_state_dict({"weight": w, "bias": b})
        layers.append(torch.nn.ReLU())
    model, batches = (
        torch.nn.Sequential(*layers[:-1]),
        list(zip(x.split(size), y.long().split(size))),
    )

    start = time.perf_counter()
    operator = getattr(curvlinops, f"{method.upper()}LinearOperator")(
        model,
        torch.nn.CrossEntropyLoss(),
        list(model.parameters()),
        batches,
        fisher_type="type-2",
        separate_weight_and_bias=False,
        check_deterministic=False,
    )
    np.save(file.with_suffix(".npy"), (operator @ vector).detach().numpy())
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
