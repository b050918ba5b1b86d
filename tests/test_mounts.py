"""The double of a mount does what its table says."""

import errno
import os

import pytest

from tests.mounts import KINDS, killed_at_every_change, mounted


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mount").mkdir()
    (tmp_path / "mount" / "old").write_text("old")
    return tmp_path / "mount"


@pytest.mark.parametrize(("kind", "is_kept"), list(zip(KINDS, [False, False, True], strict=True)))
def test_a_kill_loses_an_open_file_in_a_bucket(folder, kind, is_kept):
    with mounted(folder, kind) as mount:
        (folder / "closed").write_text("whole")
        with open(folder / "open", "w") as file:
            print("line", file=file, flush=True)
            assert sorted(os.listdir(folder)) == ["closed", "old", "open"]
            mount.kill()
    assert (folder / "closed").read_text() == "whole"
    assert (folder / "open").exists() == is_kept


def test_mountpoint_changes_no_file(folder):
    old = folder / "old"
    with mounted(folder, "mountpoint"):
        for change in (
            lambda: old.write_text("new"),
            lambda: old.open("a"),
            lambda: old.rename(folder / "new"),
            lambda: os.link(old, folder / "new"),
            lambda: os.truncate(old, 0),
            lambda: old.chmod(0o600),
        ):
            with pytest.raises(OSError, match=r"not permitted|not implemented"):
                change()
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("old", "old")]


def test_mountpoint_has_no_folders_but_those_of_its_files(folder):
    with mounted(folder, "mountpoint"):
        (folder / "empty").mkdir()
        (folder / "full" / "a").mkdir(parents=True)
        for name in ("a/file", "b"):
            (folder / "full" / name).write_text("x")
        (folder / "full" / "a" / "file").unlink()
        with pytest.raises(PermissionError):
            (folder / "full" / "a").rmdir()
        assert os.listdir(folder / "full") == ["b"]
        assert os.listdir(folder) == ["empty", "full", "old"]
    with mounted(folder, "mountpoint", host="b"):
        assert os.listdir(folder) == ["full", "old"]
        assert not (folder / "empty").exists()


@pytest.mark.parametrize("kind", ["gcsfuse", "nfs"])
def test_a_deleted_file_is_stale(folder, kind):
    with mounted(folder, kind), open(folder / "old") as file:
        (folder / "old").unlink()
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            file.read()


def test_nfs_remembers_that_a_file_was_absent(folder):
    rename = os.rename
    with mounted(folder, "nfs"):
        assert not (folder / "new").exists()
        rename(folder / "old", folder / "new")
        assert not (folder / "new").exists()
        assert os.listdir(folder) == ["new"]
        assert (folder / "new").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_kills_reach_every_state(folder, kind):
    def action():
        (folder / "new").write_text("new")
        (folder / "old").unlink()

    seen = {tuple(sorted(os.listdir(folder))) for _ in killed_at_every_change(folder, kind, action)}
    assert seen == {("old",), ("new", "old"), ("new",)}
