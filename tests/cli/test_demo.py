import gzip
import re

import jax
import numpy as np
import optax
import pytest

from flax_extra import __version__
from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter
from flax_extra.cli import main
from flax_extra.data import digits
from flax_extra.model import DigitsCNN
from flax_extra.optimizer import label_by_layer, singd
from tests.data.idx import idx_bytes
from tests.model.compare import random_variables
from tests.toys import run_python


def reported(name, output):
    return [float(value) for value in re.findall(rf"{name} \| (\S+)", output)]


@pytest.mark.slow
def test_the_digits_demo_reaches_97_percent_and_resumes(tmp_path, capsys):
    arguments = ["demo", "--out", str(tmp_path), "--devices", "1"]
    assert main(arguments) == 0
    assert reported(r"eval +accuracy", capsys.readouterr().out)[-1] >= 0.97
    assert list(tmp_path.glob("tensorboard/events*"))
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(arguments) == 0
    assert "Step 600 is trained already" in capsys.readouterr().out


def write_idx(folder, part, images, labels, pack=bytes, suffix=""):
    (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(images)))
    (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))


@pytest.mark.slow
@pytest.mark.devices(2)
def test_idx_files_with_singd_in_float16_on_two_emulated_devices(tmp_path):
    images, labels = digits()
    images, labels = (images[..., 0] * 255).astype(np.uint8), labels.astype(np.uint8)
    write_idx(tmp_path, "train", images[200:], labels[200:], gzip.compress, ".gz")
    write_idx(tmp_path, "t10k", images[:200], labels[:200])
    options = ["--optimizer", "singd", "--precision", "float16", "--devices", "2", "--steps", "101"]
    code = "import runpy; runpy.run_module('flax_extra', run_name='__main__')"
    result = run_python(code, "demo", "--data", tmp_path, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert reported(r"eval +accuracy", result.stdout)[-1] > 0.9
    assert reported("loss_scale", result.stdout)
    assert CheckpointFileReader(tmp_path / "runs/digits/checkpoints").read().step == 101


@pytest.mark.slow
def test_the_text_demo_learns_and_prints_a_sample(tmp_path, capsys):
    assert main(["demo", "text", "--steps", "20", "--devices", "1", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    first, final = reported(r"eval +loss", output)
    assert final < 3.5 < first
    assert len(output.split("A sample:")[1]) > 200


@pytest.mark.slow
def test_a_folder_begun_with_singd_in_groups_resumes_with_it(tmp_path, capsys):
    rate = optax.exponential_decay(1e-2, 300, 0.3)
    second_order = singd(rate, damping=1e-2, lr_cov=5e-2, update_every=5, normalize_lr_cov=True)
    adamw = optax.adamw(rate)
    groups = {"conv": second_order, "dense": second_order, "embed": adamw, "other": adamw}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, label_by_layer))
    variables = random_variables(DigitsCNN(), digits()[0][:1])
    params, state = variables.pop("params"), jax.tree.map(np.abs, variables)
    with CheckpointFileWriter(tmp_path / "checkpoints") as write:
        write(Checkpoint(0, params, state, jax.jit(optimizer.init)(params), run_id="earlier"))
    options = ["--optimizer", "singd", "--steps", "1", "--devices", "1", "--out", str(tmp_path)]
    assert main(["demo", *options]) == 0, capsys.readouterr().err
    resumed = CheckpointFileReader(tmp_path / "checkpoints").read()
    assert (resumed.step, resumed.run_id) == (1, "earlier")
    assert resumed.optimizer_state[1].inner_states.keys() == groups.keys()


def test_errors_take_one_line(tmp_path, capsys):
    def error_of(*arguments):
        assert main(["demo", *map(str, arguments), "--out", str(tmp_path / "out")]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "--steps must be" in error_of("--steps", 0)
    assert "--devices must be" in error_of("--devices", 0)
    assert "holds no IDX files" in error_of("--data", tmp_path)
    assert "No such file" in error_of("text", "--data", tmp_path / "missing.txt")
    (tmp_path / "empty.txt").touch()
    assert "has 0 bytes" in error_of("text", "--data", tmp_path / "empty.txt")
    images, labels = np.zeros((6, 8, 8), np.uint8), np.zeros(6, np.uint8)
    write_idx(tmp_path, "train", images, labels[:5])
    assert "has 6 images but" in error_of("--data", tmp_path)
    write_idx(tmp_path, "train", labels, images)
    assert "must hold images" in error_of("--data", tmp_path)
    write_idx(tmp_path, "train", images, labels, lambda content: content[:-1])
    assert "is truncated" in error_of("--data", tmp_path)


@pytest.mark.parametrize(
    ("argument", "status", "text"),
    [("--version", 0, __version__), ("--help", 0, "demo"), ("train", 2, "invalid choice")],
)
def test_help_version_and_usage(argument, status, text, capsys):
    with pytest.raises(SystemExit, match=str(status)):
        main([argument])
    assert text in "".join(capsys.readouterr())
