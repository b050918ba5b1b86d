"""Kills, file systems that lack features, errors in reading, and files past the limits."""

import errno
import functools
import json
import os
import shutil
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    DamagedCheckpointError,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    find_stored,
)
from tests.checkpoint.samples import as_in_a_bucket, contents, sample, with_frozen, write_all

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot be locked")


@pytest.fixture(params=["disk", "bucket"])
def file_system(request, monkeypatch):
    if request.param == "bucket":
        as_in_a_bucket(monkeypatch)


def save(folder, step, score=1, *, best_first=True, value=1, **fields):
    writers = [LowestCheckpointFileWriter(folder, "score"), CheckpointFileWriter(folder, keep=1)]
    with cb.serial(*(writers if best_first else reversed(writers))) as stages:
        stages(with_frozen(step, {"w": np.int8([value])}, score, **fields))


def after_every_kill(folder, action):
    """Runs `action`, and returns copies of the folder as kills along the way would leave it."""
    copies, is_copying = [], []

    def copying(operation):
        def copy_first(*args, **kwargs):
            if not is_copying:
                is_copying.append(True)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed {len(copies)}")))
                is_copying.clear()
            return operation(*args, **kwargs)

        return copy_first

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* aside")
        for name in ("mkdir", "rename", "rmdir", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        action()
    assert len(copies) > 5
    return [*copies, folder]


def visible(folder):
    """Verifies the first choice of each series. Any damage would warn, and so fail the test."""
    readers = CheckpointFileReader(folder), LowestCheckpointFileReader(folder, metric="score")
    return [find_stored(reader).outline for reader in readers if reader.steps()]


@pytest.mark.slow
@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("step", [2, 3], ids=["the preempted step again", "the next step"])
def test_a_kill_always_leaves_an_intact_step(tmp_path, step):
    folder = tmp_path / "run"
    save(folder, 1, 5)
    save(folder, 2, is_preempted=True)
    copies = after_every_kill(folder, lambda: save(folder, step, value=2))
    seen = [[(c.step, c.is_preempted) for c in visible(copy)] for copy in copies]
    assert {regular for regular, _ in seen} == {(2, True), (step, False)}
    assert {best for _, best in seen} == {(1, False), (step, False)}
    for copy in copies[:: len(copies) // 4]:
        save(copy, 4, 0, value=2)
        assert len(list(copy.glob("frozen-*"))) == 1
        assert not list(copy.rglob(".partial-*"))
        assert CheckpointFileReader(copy).steps() == [4]


@pytest.mark.slow
@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("best_first", [True, False])
def test_a_kill_in_a_new_runs_first_save_mixes_and_loses_nothing(tmp_path, best_first):
    folder = tmp_path / "run"
    save(folder, 1)
    save(folder, 2, 9)
    new_run = functools.partial(save, folder, 1, best_first=best_first, run="b", value=2)
    for copy in after_every_kill(folder, new_run):
        here, aside = visible(copy), visible(copy / "set-aside" / "001")
        assert len({checkpoint.run_id for checkpoint in here}) <= 1
        assert {c.step for c in here + aside if c.run_id == "a"} == {1, 2}
    assert [checkpoint.run_id for checkpoint in visible(folder)] == ["b", "b"]


def test_a_rollback_in_a_bucket(tmp_path, monkeypatch):
    as_in_a_bucket(monkeypatch)
    write_all(CheckpointFileWriter(tmp_path), [1, 2, 3])
    with pytest.warns(UserWarning, match="moved steps 2, 3 aside|cannot be locked"):
        write_all(CheckpointFileWriter(tmp_path), [2], score=0.5)
    assert CheckpointFileReader(tmp_path).steps() == [1, 2]
    assert CheckpointFileReader(tmp_path).read(2).metric("score") == 0.5
    assert CheckpointFileReader(tmp_path / "set-aside" / "001").read(2).metric("score") == 1


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
@pytest.mark.parametrize("name", ["checkpoint.json", "checksums.json", "_METADATA"])
def test_an_error_in_reading_is_not_damage(tmp_path, monkeypatch, code, name):
    save(tmp_path, 1)
    write_all(CheckpointFileWriter(tmp_path), [2])
    before, real_open = contents(tmp_path), Path.open

    def failing_open(path, *args, **kwargs):
        if path.name == name and path.exists():
            raise OSError(code, os.strerror(code), str(path))
        return real_open(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        for action in (
            CheckpointFileReader(tmp_path).read,
            lambda: find_stored(CheckpointFileReader(tmp_path)),
            lambda: LowestCheckpointFileWriter(tmp_path, "score", overwrite=False)(sample(3, 9)),
            lambda: CheckpointFileWriter(tmp_path, overwrite=False)(sample(2)),
        ):
            with pytest.raises(OSError, match=os.strerror(code)) as raised:
                action()
            assert type(raised.value) is type(OSError(code, ""))
    assert contents(tmp_path) == before


def test_a_step_that_cannot_be_deleted_is_reported_and_removed_later(tmp_path, monkeypatch):
    def busy(path, **_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", busy)
        with pytest.warns(UserWarning, match="could not delete"):
            write_all(CheckpointFileWriter(tmp_path, keep=1), [1, 2])
    assert CheckpointFileReader(tmp_path).steps() == [2]
    write_all(CheckpointFileWriter(tmp_path, keep=1), [3])
    assert sorted(os.listdir(tmp_path)) == [".lock", "3"]


def rewrite(step_folder, text):
    """Replaces checkpoint.json, with a checksum to match."""
    (step_folder / "checkpoint.json").write_bytes(text)
    checksums = json.loads((step_folder / "checksums.json").read_text())
    checksums["checkpoint.json"] = f"{zlib.crc32(text):08x}"
    (step_folder / "checksums.json").write_text(json.dumps(checksums))


def test_a_file_past_the_limits_is_refused_unread(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [1])
    document = tmp_path / "1" / "checkpoint.json"
    original = document.read_bytes()

    def assert_refused(reason):
        tracemalloc.start()
        try:
            with pytest.raises(DamagedCheckpointError, match=reason):
                CheckpointFileReader(tmp_path).read()
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()

    for value, reason in [
        (b"[" * 100_000, "limit of 200 levels"),
        (b"[" * 300 + b"]" * 300, "limit of 200 levels"),
        (b"[" + b"[]," * 3_000_000 + b"0]", "limit of 5,000,000"),
        (b'{"$type": "array"}', "does not describe a checkpoint"),
    ]:
        rewrite(document.parent, original.replace(b'"data_state": null', b'"data_state": ' + value))
        assert_refused(reason)
    os.truncate(document, 2**31)
    assert_refused("limit of 128 MiB")
    rewrite(document.parent, original)
    os.truncate(document.with_name("checksums.json"), 2**31)
    assert_refused("checksums.json has .* limit of 128 MiB")


@pytest.mark.parametrize("depth", [250, 5000])
def test_what_could_not_be_read_is_not_written(tmp_path, depth):
    nested = []
    for _ in range(depth):
        nested = [nested]
    with pytest.raises(ValueError, match=r"step 1 was not saved: .* limit of 200 levels"):
        CheckpointFileWriter(tmp_path)(sample(1, data_state=nested))
    assert os.listdir(tmp_path) == [".lock"]
