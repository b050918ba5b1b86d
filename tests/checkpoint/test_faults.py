"""Kills, file systems that lack features, errors in reading, and files past the limits."""

import errno
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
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
from tests.checkpoint.samples import contents, sample, with_frozen, write_all
from tests.mounts import KINDS, killed_at_every_change, mounted
from tests.toys import ROOT


def save(folder, step, score=1, *, best_first=True, value=1, **fields):
    writers = [LowestCheckpointFileWriter(folder, "score"), CheckpointFileWriter(folder, keep=1)]
    with cb.serial(*(writers if best_first else reversed(writers))) as stages:
        stages(with_frozen(step, {"w": np.int8([value])}, score, **fields))


def visible(folder):
    """Verifies the first choice of each series. Any damage would warn, and so fail the test."""
    readers = CheckpointFileReader(folder), LowestCheckpointFileReader(folder, metric="score")
    return [find_stored(reader).outline for reader in readers if reader.steps()]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3], ids=["the preempted step again", "the next step"])
def test_a_kill_always_leaves_an_intact_step(tmp_path, kind, step):
    folder = tmp_path / "run"
    save(folder, 1, 5)
    save(folder, 2, is_preempted=True)
    seen = []
    for _ in killed_at_every_change(folder, kind, lambda: save(folder, step, value=2), stride=3):
        seen.append([(c.step, c.is_preempted) for c in visible(folder)])
        if len(seen) % 4 == 0:
            save(folder, 4, 0, value=2)
            assert len([name for name in os.listdir(folder) if "frozen-" in name]) == 1
            assert not list(folder.rglob(".partial-*"))
            assert CheckpointFileReader(folder).steps() == [4]
    assert {regular for regular, _ in seen} == {(2, True), (step, False)}
    assert {best for _, best in seen} == {(1, False), (step, False)}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* aside")
@pytest.mark.parametrize("best_first", [True, False])
def test_a_kill_in_a_new_runs_first_save_mixes_and_loses_nothing(tmp_path, kind, best_first):
    folder = tmp_path / "run"
    save(folder, 1)
    save(folder, 2, 9)
    new_run = functools.partial(save, folder, 1, best_first=best_first, run="b", value=2)
    for _ in killed_at_every_change(folder, kind, new_run, stride=3):
        here, aside = visible(folder), visible(folder / "set-aside" / "001")
        assert len({checkpoint.run_id for checkpoint in here}) <= 1
        assert {c.step for c in here + aside if c.run_id == "a"} == {1, 2}
    assert [checkpoint.run_id for checkpoint in visible(folder)] == ["b", "b"]


def test_a_rollback_on_a_mount(tmp_path, kind):
    folder = tmp_path / "run"
    with mounted(folder, kind):
        write_all(CheckpointFileWriter(folder), [1, 2, 3])
    with mounted(folder, kind, host="b"), pytest.warns(UserWarning, match="moved steps 2, 3 aside"):
        write_all(CheckpointFileWriter(folder), [2], score=0.5)
    assert CheckpointFileReader(folder).steps() == [1, 2]
    assert CheckpointFileReader(folder).read(2).metric("score") == 0.5
    assert CheckpointFileReader(folder / "set-aside" / "001").read(2).metric("score") == 1


def test_restarts_on_a_mount_save_and_prune(tmp_path, kind):
    folder = tmp_path / "run"
    for step in (1, 2, 3):
        with mounted(folder, kind, host=step):
            save(folder, step, -step, value=step)
    names = [name for name in sorted(os.listdir(folder)) if not name.startswith("frozen-")]
    assert names == [".lock", "3", "lowest-eval-score", "record"]
    assert len(os.listdir(folder)) == 5
    assert os.listdir(folder / "lowest-eval-score") == ["3"]


@pytest.mark.parametrize("kind", ["gcsfuse", "nfs"])
def test_a_reader_follows_a_run_whose_files_go_stale(tmp_path, monkeypatch, kind):
    folder = tmp_path / "run"
    write_all(CheckpointFileWriter(folder), [1])
    real_open = Path.open

    def overtaken(path, *args, **kwargs):
        file = real_open(path, *args, **kwargs)
        if path.name == "_METADATA":
            monkeypatch.undo()
            write_all(CheckpointFileWriter(folder, keep=1), [2])
        return file

    with mounted(folder, kind):
        monkeypatch.setattr(Path, "open", overtaken)
        assert CheckpointFileReader(folder).read().step == 2


@pytest.mark.slow
def test_native_code_too_writes_each_file_once_and_renames_none(tmp_path):
    """The double of a mount does not see TensorStore, but the kernel does."""
    if (
        not shutil.which("strace")
        or subprocess.run(["strace", "-o", os.devnull, "true"]).returncode
    ):
        pytest.skip("needs strace")
    code = """if True:
        import sys
        import jax.numpy as jnp
        from flax_extra.checkpoint import CheckpointFileWriter, _orbax
        from tests.checkpoint.samples import with_frozen
        _orbax._BYTES_AT_ONCE = 100
        with CheckpointFileWriter(sys.argv[1], background=True) as write:
            for step in (1, 2):
                state = [jnp.ones(1000), jnp.ones(2000)]
                write(with_frozen(step, {"w": state[0]}, optimizer_state=state, is_last=step == 2))
    """
    calls = "trace=/^(openat|rename.*|link.*|symlink.*|f?truncate|flock|fcntl)$"
    strace = ["strace", "-ff", "-y", "--seccomp-bpf", "-o", tmp_path / "trace", "-e", calls]
    subprocess.run([*strace, sys.executable, "-c", code, tmp_path / "run"], check=True, cwd=ROOT)

    lines = [line for file in tmp_path.glob("trace.*") for line in file.read_text().splitlines()]
    inside = [line for line in lines if f"{tmp_path}/run/" in line and "/.lock" not in line]
    inside = [line for line in inside if "/record" not in line]  # The double sees its calls.
    opened = [line.partition(" = ")[2] for line in inside if re.search("O_WRONLY|O_RDWR", line)]
    written = [result.partition("<")[2] for result in opened]
    assert sum("ocdbt.process_0/d/" in file for file in written) >= 4
    assert len(written) == len(set(written))
    # The links lie in Orbax's scratch folder, and only point here.
    harmless = r"openat|symlink|fcntl.*F_[GS]ETF[DL]"
    assert [line for line in inside if not re.match(harmless, line)] == []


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
    assert sorted(os.listdir(tmp_path)) == [".lock", "3", "record"]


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
