"""The regular writer: what it keeps, what it moves aside, and how it fails."""

import asyncio
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from tests.checkpoint.samples import (
    assert_identical,
    contents,
    damage_arrays,
    files_limited_to,
    hold_background_saves,
    sample,
    too_large,
    write_all,
)


def steps(folder):
    return CheckpointFileReader(folder).steps()


@pytest.fixture
def gate(monkeypatch):
    """Holds back saves off the main thread until it is set."""
    return hold_background_saves(monkeypatch)


@pytest.mark.parametrize(("keep", "kept"), [(1, [100]), (3, [9, 10, 100]), (None, [0, 9, 10, 100])])
def test_keep(tmp_path, keep, kept):
    write_all(CheckpointFileWriter(tmp_path, keep), [0, 9, 10, 100])
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "record", *map(str, kept)}


def test_keep_every(tmp_path):
    write_all(CheckpointFileWriter(tmp_path, 1, keep_every=10), [1, 5, 10, 11, 20])
    write_all(CheckpointFileWriter(tmp_path, 1, keep_every=10), [33], is_preempted=True)
    write_all(CheckpointFileWriter(tmp_path, 1, keep_every=10), [35, 37, 39])
    assert steps(tmp_path) == [1, 11, 33, 35, 39]
    assert repr(CheckpointFileWriter("/run", keep_every=10)) == (
        "CheckpointFileWriter('/run', keep=3, keep_every=10)"
    )
    with pytest.raises(ValueError, match="keep_every must be"):
        CheckpointFileWriter(tmp_path, keep_every=0)


@pytest.mark.parametrize("background", [False, True])
def test_a_preempted_step_is_replaced_without_a_word(tmp_path, background):
    write_all(CheckpointFileWriter(tmp_path), [1])
    for score, is_preempted in [(1, True), (2, True), (3, False)]:
        writer = CheckpointFileWriter(tmp_path, 2, overwrite=False, background=background)
        write_all(writer, [2], score=score, is_preempted=is_preempted)
        stored = CheckpointFileReader(tmp_path).read()
        assert (stored.metric("score"), stored.is_preempted) == (score, is_preempted)
        assert sorted(os.listdir(tmp_path)) == [".lock", "1", "2", "record"]


def test_a_step_that_the_loop_repeats_is_saved_only_if_it_is_missing(tmp_path):
    repeated = sample(2, is_preempted=True, repeat_reason="ended")
    write_all(CheckpointFileWriter(tmp_path / "has"), [2])
    write_all(CheckpointFileWriter(tmp_path / "lacks"), [1])
    before = contents(tmp_path / "has")
    for name in ("has", "lacks"):
        CheckpointFileWriter(tmp_path / name, overwrite=False)(repeated)
    assert contents(tmp_path / "has") == before
    assert steps(tmp_path / "lacks") == [1, 2]


def test_a_folder_of_the_users_is_never_deleted(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "notes").write_text("mine")
    write_all(CheckpointFileWriter(tmp_path, keep=1), [2, 3])
    assert (tmp_path / "1" / "notes").read_text() == "mine"
    assert steps(tmp_path) == [3]


def test_a_rollback_moves_later_steps_aside(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [1, 2, 3])
    for aside, moved in (("001", [2, 3]), ("002", [2])):
        with pytest.warns(UserWarning, match=f"moved steps? 2.* to .*set-aside/{aside}$"):
            write_all(CheckpointFileWriter(tmp_path), [2], score=0.5)
        assert steps(tmp_path) == [1, 2]
        assert steps(tmp_path / "set-aside" / aside) == moved
    assert CheckpointFileReader(tmp_path).read().metric("score") == 0.5
    assert CheckpointFileReader(tmp_path / "set-aside" / "001").read(2).metric("score") == 1


def test_a_new_run_moves_even_earlier_steps_aside(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [1, 9])
    with pytest.warns(UserWarning, match="moved steps 1, 9"):
        write_all(CheckpointFileWriter(tmp_path), [5], run="b")
    assert steps(tmp_path) == [5]


@pytest.mark.parametrize("checkpoint", [sample(1), sample(2), sample(3, run="b")])
def test_overwrite_false_raises_and_changes_nothing(tmp_path, checkpoint):
    write_all(CheckpointFileWriter(tmp_path, overwrite=False), [1, 2])
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=False"):
        CheckpointFileWriter(tmp_path, overwrite=False)(checkpoint)
    assert contents(tmp_path) == before


def test_a_damaged_step_does_not_block_the_run_that_repeats_it(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [1, 2])
    damage_arrays(tmp_path / "2")
    with pytest.warns(UserWarning, match="moved step 2"):
        write_all(CheckpointFileWriter(tmp_path, overwrite=False), [2])
    assert CheckpointFileReader(tmp_path).read().step == 2


@pytest.mark.parametrize("bad", [np.float32([1, np.nan]), jnp.array(np.inf, jnp.bfloat16), -np.inf])
def test_non_finite_parameters_replace_nothing(tmp_path, bad):
    with CheckpointFileWriter(tmp_path, keep=1, background=True) as write:
        write(sample(1))
        with pytest.raises(ValueError, match=r"step 2 .* model_params/a/w is not finite"):
            write(sample(2, model_params={"a": {"w": bad}}))
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("step", [1, 3], ids=["rollback", "onward"])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, step):
    with CheckpointFileWriter(tmp_path, keep=1) as write:
        write(sample(2))
        before = contents(tmp_path)
        refused = pytest.raises(OSError, match=f"save step {step} .*too large")
        with refused as failure, files_limited_to(2**21):
            write(too_large(step))
        assert len(str(failure.value)) < 1000
        assert contents(tmp_path) == before
        write(too_large(3))
    assert steps(tmp_path) == [3]


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="could not save step 1"):
        CheckpointFileWriter(tmp_path / "file")(sample(1))


def test_background_overlaps_and_saves_what_it_was_handed(tmp_path, gate):
    checkpoint = sample(1)
    with CheckpointFileWriter(tmp_path, background=True) as write:
        write(checkpoint)
        assert steps(tmp_path) == []
        checkpoint.model_params["dense"]["kernel"][:] = 7
        gate.set()
    assert_identical(CheckpointFileReader(tmp_path).variables(), sample(1).variables)
    assert not [t for t in threading.enumerate() if t.name.startswith("flax-extra-checkpoint")]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_background_waits_after_an_exception(tmp_path, gate, error):
    def run():
        with CheckpointFileWriter(tmp_path, background=True) as write:
            write(sample(1))
            gate.set()
            raise error

    with pytest.raises(error):
        run()
    assert steps(tmp_path) == [1]


@pytest.mark.usefixtures("gate")
def test_background_is_not_used_outside_a_block_or_for_the_last_step(tmp_path):
    write = CheckpointFileWriter(tmp_path, background=True)
    write(sample(1))
    with write:
        write(sample(2, is_last=True))
        assert steps(tmp_path) == [1, 2]
    write(sample(3))
    assert steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("later", [[], [sample(3)]], ids=["on leaving", "at the next save"])
def test_background_raises_its_failure(tmp_path, later):
    def run():
        with files_limited_to(2**21), CheckpointFileWriter(tmp_path, 1, background=True) as write:
            for checkpoint in (sample(1), too_large(2), *later):
                write(checkpoint)

    with pytest.raises(OSError, match="could not save step 2"):
        run()
    assert steps(tmp_path) == [1]


def test_off_the_main_thread_and_inside_an_event_loop(tmp_path):
    def save_and_read(step):
        write_all(CheckpointFileWriter(tmp_path), [step])
        return CheckpointFileReader(tmp_path).read().step

    async def as_in_jupyter():
        return save_and_read(2)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(save_and_read, 1).result() == 1
    assert asyncio.run(as_in_jupyter()) == 2


def test_a_writer_outlives_the_deletion_of_its_folder(tmp_path):
    with CheckpointFileWriter(tmp_path / "run") as write:
        write(sample(1))
        shutil.rmtree(tmp_path / "run")
        write(sample(2))
    assert sorted(os.listdir(tmp_path / "run")) == [".lock", "2", "record"]


@pytest.mark.parametrize(
    "path", ["runs/a", "~/runs", Path("a b/données"), "lr=[0.1]*?", "a%20b#c|d:e", "a\\b", "{x}"]
)
def test_paths_as_people_give_them(tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    writer, reader = CheckpointFileWriter(path), CheckpointFileReader(path)
    monkeypatch.chdir(tmp_path.parent)
    write_all(writer, [1])
    assert (tmp_path / str(path).removeprefix("~/") / "1").is_dir()
    assert_identical(reader.variables(), sample(1).variables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("a", 0), "keep must be"), ((None,), "output_dir must be"), (("gs://a/b",), "local")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        CheckpointFileWriter(*arguments)
