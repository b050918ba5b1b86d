"""The lowest and highest writers."""

import math
import shutil

import pytest

from flax_extra import combinator as cb
from flax_extra.checkpoint import (
    CheckpointFileReader,
    CheckpointFileWriter,
    HighestCheckpointFileReader,
    HighestCheckpointFileWriter,
    LowestCheckpointFileReader,
    LowestCheckpointFileWriter,
)
from tests.checkpoint.samples import assert_identical, contents, damage_arrays, sample, write_all

NAN = math.nan


def lowest(folder):
    return LowestCheckpointFileReader(folder, metric="score")


def write_scores(writer, scores, first=1, **fields):
    with writer:
        for step, score in enumerate(scores, first):
            writer(sample(step, score, **fields))


@pytest.mark.parametrize(
    ("scores", "best"),
    [([NAN, 2, NAN, 3], 2), ([2, 1, 1], 2), ([1, 0, 0.5], 2), ([-1, -3, 0], 2), ([math.inf, 9], 2)],
)
@pytest.mark.parametrize(
    ("writer", "reader", "sign"),
    [
        (LowestCheckpointFileWriter, LowestCheckpointFileReader, 1),
        (HighestCheckpointFileWriter, HighestCheckpointFileReader, -1),
    ],
)
def test_the_best_holds_with_a_new_writer_at_every_step(
    tmp_path, writer, reader, sign, scores, best
):
    assert writer(tmp_path, "score").best_metric == sign * math.inf
    for step, score in enumerate(scores, 1):
        write_scores(writer(tmp_path, "score"), [sign * score], step)
    assert reader(tmp_path, metric="score").steps() == [best]
    assert_identical(reader(tmp_path, metric="score").variables(), sample(best).variables)
    assert writer(tmp_path, "score").best_metric == sign * scores[best - 1]


@pytest.mark.parametrize("background", [False, True])
def test_three_writers_share_a_folder(tmp_path, background):
    low = LowestCheckpointFileWriter(tmp_path, "score", background=background)
    high = HighestCheckpointFileWriter(tmp_path, "score", background=background)
    regular = CheckpointFileWriter(tmp_path, keep=1, background=background)
    write_scores(cb.serial(low, regular, high), [2, 1, 5, 3])
    assert (low.best_metric, high.best_metric) == (1, 5)
    assert lowest(tmp_path).read().step == 2
    assert HighestCheckpointFileReader(tmp_path, metric="score").read().step == 3
    assert CheckpointFileReader(tmp_path).read().step == 4


def test_a_restart_that_repeats_steps_keeps_the_best_until_it_is_beaten(tmp_path):
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [3, 2, 1])
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [2, 1], first=2)
    assert lowest(tmp_path).steps() == [3]
    with pytest.warns(UserWarning, match="moved step lowest-eval-score/3"):
        write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [0], first=2)
    assert lowest(tmp_path).steps() == [2]


def test_a_best_that_a_kill_kept_from_the_writer_is_recovered(tmp_path):
    write_scores(CheckpointFileWriter(tmp_path), [3, 1, 2])
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [3])
    write_scores(writer := LowestCheckpointFileWriter(tmp_path, "score"), [2], first=4)
    assert writer.best_metric == 1
    assert_identical(lowest(tmp_path).variables(), sample(2).variables)


@pytest.mark.parametrize(("score", "kept"), [(5, [1]), (NAN, [])])
def test_a_new_run_sets_the_old_best_aside(tmp_path, score, kept):
    writer = LowestCheckpointFileWriter(tmp_path, "score")
    write_scores(writer, [2, 1])
    with pytest.warns(UserWarning, match="lowest-eval-score/2 aside"):
        write_scores(writer, [score], run="b")
    assert lowest(tmp_path).steps() == kept
    assert lowest(tmp_path / "set-aside" / "001").read().run_id == "a"


def test_a_new_run_without_a_best_writer_does_too(tmp_path):
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [1])
    with pytest.warns(UserWarning, match="lowest-eval-score/1 aside"):
        write_all(CheckpointFileWriter(tmp_path), [1], run="b")
    assert lowest(tmp_path).steps() == []


def test_overwrite_false_protects_the_old_best(tmp_path):
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [1])
    with pytest.raises(FileExistsError, match="overwrite=False"):
        LowestCheckpointFileWriter(tmp_path, "score", overwrite=False)(sample(1, run="b"))
    assert lowest(tmp_path).read().run_id == "a"


def test_a_damaged_best_gives_way_to_a_whole_one(tmp_path):
    write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [1])
    damage_arrays(tmp_path / "lowest-eval-score" / "1")
    with pytest.warns(UserWarning, match="lowest-eval-score/1 aside"):
        write_scores(LowestCheckpointFileWriter(tmp_path, "score"), [2], first=2)
    assert lowest(tmp_path).read().step == 2


def test_a_refused_save_does_not_count_as_the_best(tmp_path):
    with LowestCheckpointFileWriter(tmp_path, "score") as write:
        write(sample(1, 3))
        with pytest.raises(ValueError, match="not finite"):
            write(sample(2, 1, model_params=NAN))
        assert write.best_metric == 3


def test_any_name_stays_inside_the_folder_and_apart_from_the_others(tmp_path):
    names = ["a/b", "a_b", "a b", "A_b", "..", "../../out", "/out", "précision", "x" * 300]
    for step, name in enumerate(names, 1):
        LowestCheckpointFileWriter(tmp_path / "run", name, name)(
            sample(step).with_metrics(name, {name: 0})
        )
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    readers = [LowestCheckpointFileReader(tmp_path / "run", metric=n, group=n) for n in names]
    assert [reader.read().step for reader in readers] == list(range(1, len(names) + 1))


@pytest.mark.parametrize(
    ("writer", "reader", "sign"),
    [
        (LowestCheckpointFileWriter, LowestCheckpointFileReader, 1),
        (HighestCheckpointFileWriter, HighestCheckpointFileReader, -1),
    ],
)
def test_the_best_three(tmp_path, writer, reader, sign):
    scores = [sign * score for score in [5, 1, NAN, 3, 4, 2, 3, 9]]
    write_scores(writer(tmp_path, "score", keep=3), scores[:6])
    write_scores(resumed := writer(tmp_path, "score", keep=3), scores[3:], first=4)
    best = reader(tmp_path, metric="score")
    assert (best.steps(), best.read().step, resumed.best_metric) == ([2, 4, 6], 2, sign)
    damage_arrays(next(tmp_path.glob("*-eval-score/2")))
    with pytest.warns(UserWarning, match="2 is damaged .* using step 6"):
        assert best.read().step == 6
    with pytest.raises(ValueError, match="keep must be"):
        writer(tmp_path, "score", keep=0)


@pytest.mark.parametrize(("keep", "expected"), [(1, [4]), (2, [4, 3])])
def test_a_writer_added_to_a_long_run_copies_only_what_it_keeps(
    tmp_path, monkeypatch, keep, expected
):
    write_scores(CheckpointFileWriter(tmp_path, keep=None), [5, 4, 3, 2, 1, 6])
    damage_arrays(tmp_path / "5")
    copied, copy = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda a, b: copied.append(a) or copy(a, b))
    write_scores(LowestCheckpointFileWriter(tmp_path, "score", keep=keep), [7], first=7)
    assert [int(file.parent.name) for file in copied if file.name == "checkpoint.json"] == expected
    assert lowest(tmp_path).read().step == 4


def test_a_preempted_checkpoint_never_wins(tmp_path):
    with cb.serial(
        best := LowestCheckpointFileWriter(tmp_path, "score"), CheckpointFileWriter(tmp_path)
    ) as stages:
        stages(sample(1, 3))
        stages(sample(2, 0, is_preempted=True).replace(metrics={}))
        stages(sample(3, 0, is_preempted=True))
    write_scores(resumed := LowestCheckpointFileWriter(tmp_path, "score"), [4], first=4)
    assert (best.best_metric, resumed.best_metric, lowest(tmp_path).steps()) == (3, 3, [1])


def test_a_best_writer_first_respects_a_regular_writer_that_refuses(tmp_path):
    def stages(**options):
        best = LowestCheckpointFileWriter(tmp_path, "score")
        return cb.serial(best, CheckpointFileWriter(tmp_path, **options))

    write_scores(stages(), [1, 2])
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=False"):
        write_scores(stages(overwrite=False), [0], run="b")
    assert contents(tmp_path) == before


def test_an_unknown_metric(tmp_path):
    with pytest.raises(ValueError, match=r"no metric train/score \(it has eval/score\)"):
        LowestCheckpointFileWriter(tmp_path, "score", "train")(sample(1))
