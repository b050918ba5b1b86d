"""One process writes to a folder at a time."""

import errno
import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from flax_extra.checkpoint import Checkpoint, CheckpointFileReader, CheckpointFileWriter
from tests.checkpoint.samples import contents, hold_background_saves, sample, write_all
from tests.mounts import mounted
from tests.toys import start_python


@pytest.mark.slow
def test_with_a_second_process(tmp_path):
    """The scenarios share the process, because starting one takes seconds."""
    code = "from tests.checkpoint.holder import main; main()"
    with start_python(code, stdin=subprocess.PIPE, stderr=None) as other:

        def ask(*words):
            print(*words, sep="\t", file=other.stdin, flush=True)
            return other.stdout.readline().strip()

        try:
            check_refusal_until_closed(ask, tmp_path / "closed")
            check_dropped_writers_block_nobody(ask, tmp_path / "dropped")
            check_read_only_folder(ask)
            for kind in ("mountpoint", "gcsfuse"):
                check_a_second_host_is_noticed(ask, tmp_path / kind, kind)
            check_a_second_host_is_refused(ask, tmp_path / "nfs")
            assert ask("write", tmp_path, 1) == "ok"
            (tmp_path / ".partial-live").mkdir()
            with pytest.raises(RuntimeError, match=rf"another process \(pid {other.pid} "):
                CheckpointFileWriter(tmp_path)(sample(2))
            assert (tmp_path / ".partial-live").exists()
            assert CheckpointFileReader(tmp_path).read().step == 1
        finally:
            other.kill()
    write_all(CheckpointFileWriter(tmp_path), [2])
    assert CheckpointFileReader(tmp_path).steps() == [1, 2]
    assert not (tmp_path / ".partial-live").exists()


def check_refusal_until_closed(ask, folder):
    with CheckpointFileWriter(folder) as write:
        write(sample(1))
        write_all(CheckpointFileWriter(folder), [2])  # Closing one writer leaves the other's lock.
        assert f"another process (pid {os.getpid()} " in ask("write", folder, 3)
    assert ask("write", folder, 3) == "ok"


def check_a_second_host_is_noticed(ask, folder, kind):
    assert ask("mount", folder, kind) == "ok"
    taken_over = pytest.raises(RuntimeError, match="another process has begun to write")
    with mounted(folder, kind), CheckpointFileWriter(folder / "idle", keep=1) as write:
        write(sample(1))
        assert ask("write", folder / "idle", 2) == "ok"
        with taken_over:
            write(sample(3))
    assert CheckpointFileReader(folder / "idle").steps() == [1, 2]

    with mounted(folder, kind), pytest.MonkeyPatch.context() as patch:
        gate = hold_background_saves(patch)
        write = CheckpointFileWriter(folder / "busy", background=True).__enter__()
        write(Checkpoint(1))
        assert ask("write", folder / "busy", 1) == "ok"
        gate.set()
        with taken_over:
            write.close()
    assert CheckpointFileReader(folder / "busy").read().run_id == "a"


def check_a_second_host_is_refused(ask, folder):
    assert ask("mount", folder, "nfs") == "ok"
    with mounted(folder, "nfs"), CheckpointFileWriter(folder) as write:
        write(sample(1))
        assert "is locked" in ask("write", folder, 2)
        write(sample(2))


def check_dropped_writers_block_nobody(ask, folder):
    for step in (1, 2):  # As a notebook's cell that is run again.
        write = CheckpointFileWriter(folder)
        write(sample(step))
    del write
    assert ask("write", folder, 3) == "ok"


def check_read_only_folder(ask):
    with tempfile.TemporaryDirectory() as name:  # Other users cannot enter pytest's own.
        folder = Path(name)
        write_all(CheckpointFileWriter(folder), [1])
        before = contents(folder)
        folder.chmod(0o555)
        answer = ask("write_unprivileged", folder, 2)
        folder.chmod(0o755)
        assert answer.startswith("OSError: could not save step 2")
        assert "Permission denied" in answer
        assert contents(folder) == before


def test_a_file_system_without_locks_still_saves(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    with pytest.warns(UserWarning, match="cannot be locked"):
        write_all(CheckpointFileWriter(tmp_path), [1])
    assert CheckpointFileReader(tmp_path).steps() == [1]
