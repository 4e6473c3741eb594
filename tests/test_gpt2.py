"""The GPT-2 examples, on a tiny random model that is loaded from a folder."""

import json
import re
import sys

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import gpt2, gpt2_influence, gpt2_laplace

WORDS = ["<script>", "&amp;", *"abcdef"]


@pytest.fixture
def arguments(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"wte": (8, 8), "wpe": (8, 8), "ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,)}
    shapes |= {"h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
    shapes |= {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
    weights = {
        f"transformer.{name}.{part}": rng.standard_normal(size, np.float32) / 3
        for name, shape in shapes.items()
        for part, size in [("weight", shape), ("bias", shape[-1])][: 1 if name[0] == "w" else 2]
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_head": 2}))
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 110))
    return ["example", "--model", tmp_path, "--text", tmp_path / "text.txt", "--length", 7]


@pytest.mark.usefixtures("arguments")
def test_a_folder_is_read_as_its_files_say_or_is_refused(tmp_path):
    path = tmp_path / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": cut}))
    assert gpt2.load(str(tmp_path)).encode("a b c d e f") == [2, 3, 4, 5, 6, 7]
    (tmp_path / "config.json").write_text(json.dumps({"n_head": 2, "activation_function": "relu"}))
    with pytest.raises(ValueError, match="activation_function='relu'"):
        gpt2.load(str(tmp_path))


def run(example, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    example.main()


@pytest.mark.slow
def test_the_influence_page_escapes_its_text(arguments, tmp_path, monkeypatch):
    page = tmp_path / "page.html"
    words = "--passages", 16, "--page", page, "<script> &amp; a"
    run(gpt2_influence, monkeypatch, *arguments, *words)
    text = page.read_text("utf-8")
    assert "<script>" not in text
    assert "<h2>&lt;script&gt; &amp;amp; a</h2>" in text
    assert text.count("&lt;script&gt;</span>") == 5
    totals = [float(a) for a in re.findall("<b>(.*?)</b>", text)]
    assert totals == sorted(totals, reverse=True)


@pytest.mark.slow
def test_adapters_learn_the_text_and_get_a_posterior(arguments, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plot.png"
    run(gpt2_laplace, monkeypatch, *arguments, "--samples", 2, "--plot", plot)
    printed = re.findall(r"log-likelihood (\S+),", capsys.readouterr().out)
    pretrained, adapted, averaged = map(float, printed)
    assert min(adapted, averaged) > pretrained + 0.3
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_bytes_of_one_character_are_shown_together():
    decode = lambda tokens: bytes(tokens).decode(errors="replace")
    found = gpt2_influence.pieces(list("aéb".encode()), [1, 2, 3, 4], decode)
    assert found == [("a", 1), ("é", 5), ("b", 4)]


def test_a_text_that_is_too_short_is_refused(arguments, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("a b")
    with pytest.raises(SystemExit):
        run(gpt2_influence, monkeypatch, *arguments)
    assert "gives 0 of the 1 passages" in capsys.readouterr().err
