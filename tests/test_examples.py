"""Each example runs to its end, on a tiny model from a folder."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import zeroskip as zs

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def tiny_cnn(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "cnn", safe_serialization=True)
    return f"local-dir:{tmp_path / 'cnn'}"


@pytest.mark.usefixtures("untraced")
def test_finetune_cnn(run, tiny_cnn):
    pytest.importorskip("sklearn")
    output = run("finetune_cnn.py", "--model", tiny_cnn, "--epochs", 3)
    assert re.search(r"shuffled:\d+ +75%", output)
    assert float(re.search(r"([\d.]+)% from digits.safetensors", output)[1]) > 50


@pytest.mark.usefixtures("untraced")
def test_pruned_elsewhere(run, tiny_cnn, tmp_path):
    assert "is good: 100.0%" in run("pruned_elsewhere.py", "--model", tiny_cnn)
    assert (tmp_path / "pruned.safetensors").stat().st_size < (tmp_path / "pruned.pth").stat().st_size / 2


def test_language_model(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    sentence = "the quick brown fox jumps over a lazy dog "
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sentence.split()]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=32, n_layer=1, n_head=2, n_positions=128)
    model = transformers.GPT2LMHeadModel(config)
    passages = tokenizer(sentence * 16, return_tensors="pt").input_ids[0, 1:137].unfold(0, 128, 1)
    zs.finetune(model, [{"input_ids": passages, "labels": passages}] * 60, lr=1e-2)
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(sentence * 200)
    output = run("language_model.py", "--model", tmp_path, "--text", "text.txt", "--passages", 8)
    assert re.search(r"mlp.c_fc +2:4 +50% .* fastest", output)
    assert sentence * 2 in output
    # Each word follows from the one before it. Guessing among the nine would give 9.
    assert max(map(float, re.search(r"Perplexity: ([\d.]+) dense, ([\d.]+)", output).groups())) < 1.3
