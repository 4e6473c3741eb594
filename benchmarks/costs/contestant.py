"""One optimizer on one workload, in a process of its own, so that its memory is its own.

The process takes its first step, and then as many more as each line that it reads says.
"""

import contextlib
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from benchmarks.costs import workloads
from benchmarks.costs.workloads import Workload
from benchmarks.races import baselines

LAP = 5  # steps, which is also the period of the inverses
SETTINGS: dict[str, Any] = {"learning_rate": 1e-4, "momentum": 0.9, "damping": 1e-2}
OURS: dict[str, dict[str, Any]] = {
    "natural": SETTINGS | {"curvature_period": 1, "inverse_period": LAP},
    "orthogonal": {"total_steps": 10_000},
    "self-tuned": {},
}
MOST_BYTES, MOST_SECONDS = 16 * 2**30, 600  # for the peer
PLAIN = types.SimpleNamespace(
    softmax_cross_entropy=optax.softmax_cross_entropy_with_integer_labels,
    sigmoid_cross_entropy=optax.sigmoid_binary_cross_entropy,
)
Started = tuple[Callable[[Any, Any], Any], Any]  # a step, which is given its memory, and a state


def adam(work: Workload) -> Started:
    return _with_optax(work, optax.adam(1e-4))


def muon(work: Workload) -> Started:
    return _with_optax(work, baselines.muon(baselines.Settings(1e-4)))


def _with_optax(work: Workload, tx: optax.GradientTransformation) -> Started:
    loss = work.loss(PLAIN)

    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1))
    return lambda params, state: compiled(params, state, work.batch), jax.jit(tx.init)(work.params)


def ours(work: Workload, settings: dict[str, Any]) -> Started:
    import kfac_tags as kt

    opt = kt.Optimizer(work.loss(kt), **settings, donate=True)
    state = opt.init(work.params, work.batch, key=jax.random.key(0))
    return lambda params, state: opt.step(params, state, work.batch)[:2], state


def peer(work: Workload) -> Started:
    import kfac_jax

    def softmax(logits: Any, labels: Any) -> Any:
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.ravel()
        kfac_jax.register_softmax_cross_entropy_loss(logits, labels)
        return PLAIN.softmax_cross_entropy(logits, labels)

    def sigmoid(logits: Any, targets: Any) -> Any:
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, targets)
        return PLAIN.sigmoid_cross_entropy(logits, targets)

    tagged = types.SimpleNamespace(softmax_cross_entropy=softmax, sigmoid_cross_entropy=sigmoid)
    opt = kfac_jax.Optimizer(
        jax.value_and_grad(work.loss(tagged)),
        l2_reg=0.0,
        estimation_mode="fisher_gradients",
        curvature_update_period=1,
        inverse_update_period=LAP,
        num_burnin_steps=0,
        multi_device=False,
    )
    count = itertools.count()

    def step(params: Any, state: Any) -> Any:
        i = next(count)
        key = jax.random.PRNGKey(i)
        return opt.step(params, state, key, batch=work.batch, global_step_int=i, **SETTINGS)[:2]

    return step, opt.init(work.params, jax.random.PRNGKey(0), work.batch)


def peak_bytes() -> int:
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    unit = 1 if sys.platform == "darwin" else 1024
    return on_device or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(optimizer: str, options: dict[str, Any]) -> None:
    if optimizer == "peer":
        signal.alarm(MOST_SECONDS)
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    # Imports are not timed.
    __import__("kfac_jax" if optimizer == "peer" else "kfac_tags" if optimizer in OURS else "optax")
    work, start = workloads.make(**options), time.perf_counter()
    others = {"adam": adam, "muon": muon, "peer": peer}
    step, state = ours(work, OURS[optimizer]) if optimizer in OURS else others[optimizer](work)
    carry = jax.block_until_ready(step(work.params, state))
    while True:
        print(json.dumps([time.perf_counter() - start, peak_bytes()]), flush=True)
        if not (line := sys.stdin.readline()):
            return
        start = time.perf_counter()
        for _ in range(int(line)):
            carry = jax.block_until_ready(step(*carry))


class Contestant:
    """The other end of such a process."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.first = self._read()

    def _read(self) -> float:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args!r} ended early; its error is above.")
        seconds, self.peak_bytes = json.loads(line)
        return seconds

    def __call__(self, steps: int = LAP) -> float:
        """The seconds per step in one more lap."""
        print(steps, file=self._process.stdin, flush=True)
        return self._read() / steps


@contextlib.contextmanager
def started(optimizer: str, python: str = sys.executable, **workload: Any) -> Iterator[Contestant]:
    command = [python, "-m", "benchmarks.costs.contestant", optimizer, json.dumps(workload)]
    shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # they share a GPU
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=shared) as process:
        yield Contestant(process)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
