"""The side of `benchmarks.curvature.influence` that runs in kronfluence's environment."""

import pathlib
import sys
import time
from typing import Any

import kronfluence
import numpy as np
import torch
from torch.nn import functional


class Gpt2(torch.nn.Module):
    """`examples.gpt2`, with a module for each layer of the MLPs."""

    def __init__(self, weights: dict[str, Any], heads: int) -> None:
        super().__init__()
        self.weights, self.heads, self.mlps = weights, heads, torch.nn.ModuleList()
        for i in range(sum(key.endswith("ln_1.weight") for key in weights)):
            for name in (f"h.{i}.mlp.c_fc", f"h.{i}.mlp.c_proj"):
                w, b = self.pair(name)
                self.mlps.append(torch.nn.Linear(*w.shape))
                self.mlps[-1].load_state_dict({"weight": w.T, "bias": b})

    def pair(self, name: str) -> tuple[Any, Any]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def forward(self, tokens: Any) -> Any:
        def norm(name: str, x: Any) -> Any:
            return functional.layer_norm(x, x.shape[-1:], *self.pair(name))

        def dense(name: str, x: Any) -> Any:
            w, b = self.pair(name)
            return functional.linear(x, w.T, b)

        h = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: tokens.shape[1]]
        for i in range(len(self.mlps) // 2):
            fused = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", h))
            qkv = (a.unflatten(-1, (self.heads, -1)).transpose(1, 2) for a in fused.chunk(3, -1))
            mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
            h = h + dense(f"h.{i}.attn.c_proj", mixed.transpose(1, 2).flatten(2))
            hidden = functional.gelu(self.mlps[2 * i](norm(f"h.{i}.ln_2", h)), approximate="tanh")
            h = h + self.mlps[2 * i + 1](hidden)
        return functional.linear(norm("ln_f", h), self.weights["wte.weight"])


class NextToken(kronfluence.Task):
    def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
        logits, targets = model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten()
        if sample:
            targets = torch.multinomial(logits.detach().softmax(-1), 1).flatten()
        return functional.cross_entropy(logits, targets, reduction="sum")

    def compute_measurement(self, batch: Any, model: Any) -> Any:
        return self.compute_train_loss(batch, model)


def main() -> None:
    file, (heads, size) = pathlib.Path(sys.argv[1]), map(int, sys.argv[2:4])
    damping, is_empirical = float(sys.argv[4]), sys.argv[5] == "empirical"
    arrays = {name: torch.from_numpy(a) for name, a in np.load(file).items()}
    queries, training = (
        torch.utils.data.TensorDataset(arrays.pop(name).long()) for name in ("queries", "training")
    )
    model = kronfluence.prepare_model(Gpt2(arrays, heads), NextToken())
    analyzer = kronfluence.Analyzer(
        "run", model, NextToken(), cpu=True, output_dir=str(file.parent)
    )

    start = time.perf_counter()
    fitting = kronfluence.FactorArguments(strategy="ekfac", use_empirical_fisher=is_empirical)
    analyzer.fit_all_factors("ekfac", training, per_device_batch_size=size, factor_args=fitting)
    fit = time.perf_counter() - start
    analyzer.compute_pairwise_scores(
        "scores",
        "ekfac",
        queries,
        training,
        per_device_query_batch_size=len(queries),
        per_device_train_batch_size=size,
        score_args=kronfluence.ScoreArguments(damping_factor=damping),
    )
    scores = analyzer.load_pairwise_scores("scores")["all_modules"].numpy()
    np.savez(
        file.with_name("result.npz"), scores=scores, fit=fit, seconds=time.perf_counter() - start
    )


if __name__ == "__main__":
    main()
