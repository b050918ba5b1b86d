import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra._internal.trees import by_name
from flax_extra.checkpoint import CheckpointFileReader
from flax_extra.cli import main
from flax_extra.weights import load_weights
from tests.cli.test_demo import reported
from tests.model.test_pretrained import downloads
from tests.model.tiny_models import TEXT, write_tiny_gpt2

pytest.importorskip("tokenizers")


@pytest.fixture
def finetune(tmp_path, capsys):
    write_tiny_gpt2(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def finetune(*options, out="out", status=0):
        paths = ["--model", tmp_path / "model", "--data", tmp_path / "text.txt"]
        arguments = ["demo", "finetune", *paths, "--out", tmp_path / out, "--devices", 1, *options]
        found, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert (found, len(printed.err.splitlines())) == (status, status), printed.err
        return printed.err or printed.out

    return finetune


def perplexities(output):
    return [float(value) for value in re.findall(r"perplexity \w+ fine-tuning: (\S+)", output)]


@pytest.mark.slow
def test_it_learns_reports_and_exports_the_same_bytes_after_a_resume(finetune, tmp_path):
    output = finetune("--steps", 12)
    before, after = perplexities(output)
    assert after < 0.99 * before
    assert after == pytest.approx(np.exp(reported(r"eval +loss", output)[-1]), abs=0.01)
    assert reported("learning_rate", output)[0] == pytest.approx(1e-3)
    assert reported("terms_per_second", output)
    assert output.count("A sample") == 2
    adapter = (tmp_path / "out/adapter.safetensors").read_bytes()

    # The same text as Notepad saves it.
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    finetune("--steps", 5, out="resumed")
    assert "Resuming at step 5" in finetune("--steps", 12, out="resumed")
    assert (tmp_path / "resumed/adapter.safetensors").read_bytes() == adapter

    (tmp_path / "out/adapter.safetensors").unlink()
    assert "Step 12 is trained already" in finetune("--steps", 12)
    assert (tmp_path / "out/adapter.safetensors").read_bytes() == adapter
    (tmp_path / "text.txt").write_text(TEXT.upper(), encoding="utf-8")
    assert "holds a run with another model, text or precision" in finetune(status=1)

    shutil.rmtree(tmp_path / "model")
    stored = CheckpointFileReader(tmp_path / "out/checkpoints").read()
    averaged = by_name(stored.eval_variables["params"])
    assert averaged["tokens/embedding"].dtype == jnp.bfloat16
    exported = by_name(load_weights(tmp_path / "out/adapter.safetensors"))
    assert exported.keys() == by_name(stored.trainable_params).keys()
    for name, leaf in exported.items():
        np.testing.assert_array_equal(leaf, averaged[name], strict=True)
        assert not np.array_equal(leaf, by_name(stored.model_params)[name])


def test_errors_take_one_line_and_leave_no_folder(finetune, tmp_path, capsys):
    for text in ("", "x" * 160):
        (tmp_path / "text.txt").write_text(text)
        assert f"has {len(text)} tokens, but one batch of 4 x 32" in finetune(status=1)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16")
    assert "is not UTF-8 text" in finetune(status=1)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "model/tokenizer.json").write_text("{}")
    assert "is not a tokenizer" in finetune(status=1)
    (tmp_path / "model/tokenizer.json").unlink()
    assert "has no tokenizer.json" in finetune(status=1)
    (tmp_path / "model/config.json").write_text('{"model_type": "t5"}')
    assert "unknown model_type 't5'" in finetune(status=1)
    assert not (tmp_path / "out").exists()
    assert main(["demo", "finetune"]) == main(["demo", "text", "--model", "gpt2"]) == 1
    assert re.search(r"pass --data FILE\n.*takes no --model", capsys.readouterr().err)


@pytest.mark.slow
@downloads
def test_distilgpt2_learns_and_each_checkpoint_adds_little(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT * 2, encoding="utf-8")
    options = ["--data", tmp_path / "text.txt", "--out", tmp_path, "--steps", 3, "--devices", 1]
    assert main(["demo", "finetune", *map(str, options)]) == 0
    before, after = perplexities(capsys.readouterr().out)
    assert after < before
    files = [path.stat() for path in (tmp_path / "checkpoints").rglob("*") if path.is_file()]
    n_bytes = sum({file.st_ino: file.st_size for file in files}.values())
    assert n_bytes < 2 * 81_912_576 + 2 * 5 * 2**20  # One bfloat16 base, and two checkpoints.
