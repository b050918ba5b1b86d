"""Files that the library replaces whole, on mounted buckets and NFS, with kills."""

import os

import pytest

from flax_extra._internal.files import whole_copy, write_whole
from tests.mounts import KINDS, killed_at_every_change, mounted


def content(path):
    copy = whole_copy(path)
    return copy and copy.read_bytes()


@pytest.mark.parametrize("old", [None, b"old"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_leaves_the_old_content_or_the_new(tmp_path, kind, old):
    folder = tmp_path / "mount"
    path = folder / "run" / "file"
    if old:
        write_whole(path, old)
    seen = []
    for _ in killed_at_every_change(folder, kind, lambda: write_whole(path, b"new")):
        seen.append(content(path))
        write_whole(path, b"next")
        assert path.read_bytes() == content(path) == b"next"
    assert seen == [old] * seen.count(old) + [b"new"] * seen.count(b"new")
    assert (seen[0], seen[-1]) == (old, b"new")
    assert os.listdir(path.parent) == ["file"]


def test_a_second_kill_does_not_lose_what_the_first_left(tmp_path):
    path = tmp_path / "mount" / "file"
    for moment in range(20):
        write_whole(path, b"first")
        with mounted(path.parent, "mountpoint") as mount:
            mount.kill_at = moment
            write_whole(path, b"second")
        if not path.exists():
            break
    assert (path.exists(), content(path)) == (False, b"second")
    kills = killed_at_every_change(path.parent, "mountpoint", lambda: write_whole(path, b"third"))
    assert {content(path) for _ in kills} == {b"second", b"third"}
