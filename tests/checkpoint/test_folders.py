"""Folders that people copy, add to and share between writers, and folders that grow."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    every,
    find_stored,
)
from flax_extra.state import Interval
from tests.checkpoint.samples import contents, files, sample, with_frozen, write_all
from tests.mounts import mounted

BASE = {"w": np.int8([1])}


def steps(folder):
    return CheckpointFileReader(folder).steps()


def best(folder):
    return LowestCheckpointFileReader(folder, metric="score")


def put_note(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    return file


def test_what_is_complete_behind_a_stale_marker_is_read_and_pruned_as_usual(tmp_path):
    best_writer = LowestCheckpointFileWriter(tmp_path, "score")
    with cb.serial(best_writer, CheckpointFileWriter(tmp_path)) as stages:
        for step in (1, 2, 3):
            stages(with_frozen(step, BASE, step))
    (base,) = tmp_path.glob("frozen-*")
    for folder in (tmp_path / "2", tmp_path / "3", base, tmp_path / "lowest-eval-score" / "1"):
        folder.with_name(f".partial-{folder.name}").touch()
    (tmp_path / "3" / "arrays" / "_METADATA").unlink()  # The backup saw this one half deleted.

    assert (steps(tmp_path), CheckpointFileReader(tmp_path).read().step) == ([1, 2], 2)
    write_all(CheckpointFileWriter(tmp_path, keep=2), [3])
    assert CheckpointFileReader(tmp_path).read(2).step == 2
    assert (steps(tmp_path), best(tmp_path).read().step) == ([2, 3], 1)
    assert not list(tmp_path.rglob(".partial-*"))


@pytest.mark.parametrize("name", ["notes.txt", "samples/0.png", "arrays/notes.txt"])
@pytest.mark.parametrize("is_first", [True, False], ids=["ahead of the writer", "behind it"])
def test_a_users_file_in_a_step_is_not_checksummed_or_deleted(tmp_path, name, is_first):
    notes = []

    def note(checkpoint):
        notes.append(put_note(tmp_path / str(checkpoint.step) / name))

    order = [note, CheckpointFileWriter(tmp_path, keep=1, background=True)]
    with cb.serial(*(order if is_first else reversed(order))) as stages:
        for step in (1, 2):
            stages(sample(step))
    notes[1].write_text("edited")
    assert (steps(tmp_path), CheckpointFileReader(tmp_path).read().step) == ([2], 2)
    assert files(tmp_path / "1") == notes[:1]
    assert sorted(os.listdir(tmp_path)) == [".lock", "1", "2", "record"]


@pytest.mark.parametrize("run", ["a", "b"], ids=["a rollback", "a new run"])
def test_a_users_file_stays_where_a_step_is_set_aside(tmp_path, run):
    write_all(CheckpointFileWriter(tmp_path), [1, 2, 3])
    notes = [put_note(tmp_path / folder / "notes.txt") for folder in ("2", "3", "2024", "plots")]
    with pytest.warns(UserWarning, match="2, 3 aside"):
        write_all(CheckpointFileWriter(tmp_path), [2, 3], score=0.5, run=run)
    assert sorted(tmp_path.rglob("notes.txt")) == sorted(notes)
    for step in (2, 3):
        assert CheckpointFileReader(tmp_path).read(step).metric("score") == 0.5
        assert CheckpointFileReader(tmp_path / "set-aside/001").read(step).metric("score") == 1


def test_a_users_file_outlasts_a_killed_save_and_is_no_damaged_step(tmp_path):
    note = put_note(tmp_path / "1" / "notes.txt")
    assert find_stored(CheckpointFileReader(tmp_path)) is None
    (tmp_path / ".partial-1").touch()
    (tmp_path / "1" / "checkpoint.json").write_text("{")
    write_all(CheckpointFileWriter(tmp_path), [1])
    assert (note.read_text(), CheckpointFileReader(tmp_path).read().step) == ("mine", 1)


def test_a_users_file_that_format_2_checksummed_may_change(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_2"), tmp_path, dirs_exist_ok=True)
    listing = tmp_path / "6" / "checksums.json"
    checksums = json.loads(listing.read_text()) | {"notes.txt": f"{zlib.crc32(b'old'):08x}"}
    listing.write_text(json.dumps(checksums))
    put_note(tmp_path / "6" / "notes.txt")
    assert CheckpointFileReader(tmp_path).read().step == 6


@pytest.mark.parametrize("fixture", ["format_1", "format_2", "format_3"])
def test_a_clone_with_converted_line_ends_opens(tmp_path, fixture):
    shutil.copytree(Path(__file__).with_name(fixture), tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    for file, content in before.items():
        if b"\0" not in content:  # That is how Git tells text.
            file.write_bytes(content.replace(b"\n", b"\r\n"))
    assert contents(tmp_path) != before
    assert CheckpointFileReader(tmp_path).read().step == 6


def test_two_regular_writers_in_one_folder_are_refused(tmp_path):
    def both():
        milestones = every(CheckpointFileWriter(tmp_path, keep=None), steps=10)
        return cb.serial(milestones, CheckpointFileWriter(tmp_path, keep=2))

    with pytest.raises(ValueError, match="keep_every"), both():
        pass
    with pytest.raises(ValueError, match="keep_every"):
        both()(sample(1, interval=Interval()))
    milestones = CheckpointFileWriter(tmp_path, keep=None)
    milestones(sample(2))
    with pytest.raises(ValueError, match="keep_every"):
        CheckpointFileWriter(tmp_path, keep=1)(sample(2))
    assert sorted(os.listdir(tmp_path)) == [".lock", "1", "2", "record"]


def test_regular_writers_may_follow_each_other_or_have_a_folder_each(tmp_path):
    unclosed = CheckpointFileWriter(tmp_path / "a", keep=None)
    unclosed(sample(1, interval=Interval()))
    with cb.serial(*(CheckpointFileWriter(tmp_path / name) for name in "ab")) as stages:
        stages(sample(2, interval=Interval()))
    assert (steps(tmp_path / "a"), steps(tmp_path / "b")) == ([1, 2], [2])


def test_a_kill_behind_the_regular_writer_loses_no_best(tmp_path):
    write_all(LowestCheckpointFileWriter(tmp_path, "score"), [1], score=5)
    write_all(CheckpointFileWriter(tmp_path, keep=1), [2], score=1)
    regular = CheckpointFileWriter(tmp_path, keep=1)
    write_all(cb.serial(regular, LowestCheckpointFileWriter(tmp_path, "score")), [3], score=3)
    assert (steps(tmp_path), best(tmp_path).read().step) == ([3], 2)


@pytest.mark.parametrize(("killed_at", "kept"), [(1, [1, 3]), (2, [1, 3]), (3, [1, 3, 4])])
def test_a_kill_behind_a_best_writer_loses_no_milestone(tmp_path, killed_at, kept):
    def both():
        regular = CheckpointFileWriter(tmp_path, keep=1, keep_every=2)
        return cb.serial(LowestCheckpointFileWriter(tmp_path, "score"), regular)

    write_all(both(), range(1, killed_at), score=9)
    write_all(LowestCheckpointFileWriter(tmp_path, "score"), [killed_at], score=5)
    write_all(both(), range(killed_at + 1, kept[-1] + 1), score=1)
    assert [CheckpointFileReader(tmp_path).read(step).step for step in steps(tmp_path)] == kept


@pytest.mark.parametrize(
    "options", [{"keep": None}, {"keep": 1, "keep_every": 1}, {"keep": 1000}], ids=str
)
def test_a_save_does_no_more_on_disk_for_the_steps_that_are_kept(tmp_path, options):
    folder = tmp_path / "run"
    best_writer = LowestCheckpointFileWriter(folder, "score", keep=1000)
    counts = []
    with (
        mounted(folder, "nfs") as mount,
        cb.serial(best_writer, CheckpointFileWriter(folder, **options)) as stages,
    ):
        for step in range(1, 41):
            mount.operations.clear()
            stages(sample(step, model_params={}))
            counts.append(len(mount.operations))
    assert counts[-1] == counts[3]
    assert not {("list", str(folder)), ("list", str(folder / "lowest-eval-score"))}.intersection(
        mount.operations
    )
    assert len(steps(folder)) == len(best(folder).steps()) == 40
