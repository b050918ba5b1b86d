"""What a run stores can be shared: no file tells where it was made."""

import os
import socket
import tempfile
import zipfile

import optax
import pytest
from flax import linen as nn

from flax_extra import checkpoint as ck
from flax_extra import combinator as cb
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.data import ArrayData
from flax_extra.optimizer import average_weights
from flax_extra.report import History
from flax_extra.weights import save_weights
from tests.cross_validation.models import blobs
from tests.toys import LINEAR, ROOT, arrays, make_loop

HOST = "secret-host"


def train(folder, init, background):
    history = History()
    options = {"optimizer": average_weights(optax.sgd(0.1)), "task": {"trainable": "bias"}}
    loop = make_loop(LINEAR, ArrayData(*arrays(8), 4), init=init, n_steps=3, **options)
    with cb.serial(
        history,
        ck.SummaryWriter(folder / "events"),
        ck.LowestCheckpointFileWriter(folder, "loss", "train", background=background),
        ck.CheckpointFileWriter(folder, background=background),
    ) as stages:
        for checkpoint in map(stages, loop):
            history.to_csv(folder / "history.csv")
            history.to_jsonl(folder / "history.jsonl")
            save_weights(folder / "weights.safetensors", checkpoint.eval_variables)


def stored_bytes(file):
    if not zipfile.is_zipfile(file):
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        # NumPy stores text in UTF-32.
        return b"".join(map(archive.read, archive.namelist())).replace(b"\0", b"")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* aside", "ignore:.* another run")
def test_no_file_names_the_host_or_an_absolute_path(tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    real_host = socket.gethostname()
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(socket, "gethostname", lambda: HOST)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    folder = tmp_path / "run"
    train(folder, ck.CheckpointFileReader(folder, LINEAR.init), background=False)
    train(folder, LINEAR.init, background=True)  # A new run, which sets the first aside.
    learner = Learner(nn.Dense(3), optax.sgd(0.1), n_epochs=1)
    cross_validate(learner, *blobs(), 2, output_dir=folder / "folds")
    learner.fit(*blobs()).save(folder / "fitted")

    secrets = [HOST, tmp_path.name, str(scratch), str(ROOT), os.path.dirname(optax.__file__)]
    if len(real_host) >= 8:  # A short name would be found by chance.
        secrets.append(real_host)
    files = [file for file in folder.rglob("*") if not file.is_dir()]
    kinds = {"", ".csv", ".json", ".jsonl", ".npz", ".ocdbt", ".safetensors"}
    assert {file.suffix for file in files} >= kinds
    assert (folder / "set-aside").is_dir()
    assert not list(scratch.iterdir())
    for file in files:
        assert not file.is_symlink()
        content = os.fsencode(file.relative_to(folder)) + stored_bytes(file)
        assert [secret for secret in secrets if secret.encode() in content] == [], file
