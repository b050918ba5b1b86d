"""A reader gives an intact checkpoint, or says why it cannot."""

import shutil

import pytest

from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    DamagedCheckpointError,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
    _orbax,
)
from tests.checkpoint.samples import (
    assert_identical,
    contents,
    damage_arrays,
    files,
    flip_bit,
    sample,
    write_all,
)

DAMAGE = {
    "flipped": flip_bit,
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
}


@pytest.fixture
def reader(tmp_path):
    write_all(CheckpointFileWriter(tmp_path), [2, 10])
    return CheckpointFileReader(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_falls_back_to_the_previous_step(reader, damage):
    assert len(files(reader.dir / "10")) > 4
    for file in files(reader.dir / "10"):
        original = file.read_bytes()
        DAMAGE[damage](file)
        with pytest.warns(UserWarning, match="10 is damaged .* using step 2"):
            assert_identical(reader.variables(), sample(2).variables)
        file.write_bytes(original)
    assert reader.read().step == 10


@pytest.mark.parametrize("name", ["checkpoint.json", "checksums.json"])
def test_a_flipped_bit_anywhere_in_the_json_is_noticed(reader, name):
    file = reader.dir / "10" / name
    original = file.read_bytes()
    for i, byte in enumerate(original):
        file.write_bytes(original[:i] + bytes([byte ^ (1 << i % 8)]) + original[i + 1 :])
        with pytest.raises(DamagedCheckpointError):
            reader.read(10)


@pytest.mark.parametrize("make", [lambda _, stray: stray.mkdir(), shutil.copytree])
def test_a_stray_folder_is_not_a_step(reader, make):
    make(reader.dir / "2", reader.dir / "99")
    with pytest.warns(UserWarning, match="99 is damaged"):
        assert reader.read().step == 10


def test_other_files_are_ignored_and_nothing_is_changed(reader):
    for name in ("notes", "007", ".partial-live"):
        (reader.dir / name).mkdir()
    for name in ("11", "10/.DS_Store", ".partial-live/file"):
        (reader.dir / name).write_text("mine")
    before = contents(reader.dir)
    assert reader.read().step == 10
    assert contents(reader.dir) == before


def test_when_none_is_intact_it_raises(reader):
    damage_arrays(reader.dir / "2")
    damage_arrays(reader.dir / "10")
    for read in (reader.read, reader._find, lambda: reader.read(2)):
        with pytest.raises(DamagedCheckpointError, match="2 is damaged"):
            read()


def test_a_step_that_a_live_writer_deletes_during_the_read(reader, monkeypatch):
    restore = _orbax.restore

    def overtaken(*args):
        monkeypatch.setattr(_orbax, "restore", restore)
        write_all(CheckpointFileWriter(reader.dir, keep=1), [11])
        return restore(*args)

    monkeypatch.setattr(_orbax, "restore", overtaken)
    assert reader.read().step == 11


def test_with_no_checkpoint(tmp_path):
    folder = tmp_path / "absent"
    assert CheckpointFileReader(folder)._find() is None
    with pytest.raises(FileNotFoundError, match=r"no checkpoint in .*absent"):
        CheckpointFileReader(folder, required=True)._find()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        CheckpointFileReader(folder).variables()
    assert not folder.exists()


def test_reading_one_step(reader):
    assert_identical(reader.variables(2), sample(2).variables)
    with pytest.raises(FileNotFoundError, match=r"step 3 .* its steps are \[2, 10\]"):
        reader.read(3)


def test_a_steps_own_folder_is_not_taken_for_an_empty_run(reader):
    with pytest.raises(FileNotFoundError, match="pass its parent"):
        CheckpointFileReader(reader.dir / "10")._find()


def test_a_missing_best_does_not_start_the_run_again(reader):
    best = LowestCheckpointFileReader(reader.dir, metric="score")
    with pytest.warns(UserWarning, match="lowest eval/score .* resuming from step 10"):
        assert best._find().outline.step == 10
    with pytest.raises(FileNotFoundError, match="only regular checkpoints"):
        best.read()
    with pytest.raises(FileNotFoundError, match="lowest eval/score"):
        LowestCheckpointFileReader(reader.dir, metric="score", required=True)._find()
    with pytest.raises(ValueError, match=r"no metric eval/scroe \(it has eval/score"):
        LowestCheckpointFileReader(reader.dir, metric="scroe")._find()


def test_a_lone_best_does_not_start_the_run_again(tmp_path):
    write_all(LowestCheckpointFileWriter(tmp_path, "score"), [1])
    with pytest.warns(UserWarning, match="only lowest-eval-score.* resuming from step 1"):
        assert CheckpointFileReader(tmp_path)._find().outline.step == 1


def test_a_kill_while_steps_were_being_set_aside_is_not_silent(tmp_path):
    write_all(CheckpointFileWriter(tmp_path / "set-aside" / "001"), [1])
    with pytest.warns(UserWarning, match="set-aside holds earlier ones"):
        assert CheckpointFileReader(tmp_path)._find() is None


def test_a_bad_target(tmp_path):
    with pytest.raises(ValueError, match="target must be a model's init"):
        CheckpointFileReader(tmp_path, "lnpp")
