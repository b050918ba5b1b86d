"""Stopping at a bad step, skipping bad steps, and what a `DivergenceError` can replay from."""

import copy
import gc
import itertools
import pickle
import weakref

import jax
import numpy as np
import optax
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData
from flax_extra.optimizer import dynamic_loss_scale
from flax_extra.training import DivergenceError
from tests.parallel.pair import join, run_two
from tests.toys import (
    LINEAR,
    Net,
    arrays,
    assert_close,
    assert_same,
    batches,
    by_hand,
    last,
    linear_loop,
    make_loop,
    variables_of,
)

MOMENTUM = optax.sgd(0.1, momentum=0.9)


def with_nan(*steps, n_steps=8):
    """Batches of which those of `steps` have a NaN in row 3."""
    data = batches(*[8] * n_steps)
    for step in steps:
        data[step - 1][0][3, 0] = np.nan
    return data


def clean(data):
    return [batch for batch in data if np.isfinite(batch[0]).all()]


def error_of(loop, stage=lambda checkpoint: None):
    def run():
        for checkpoint in loop:
            stage(checkpoint)

    with pytest.raises(DivergenceError) as caught:
        run()
    return caught.value


def assert_found(diagnosis, step):
    assert (diagnosis.step, diagnosis.phase, diagnosis.rows) == (step, "data", [3])
    assert "differs" not in diagnosis.explanation


def assert_not_found(diagnosis, reason):
    assert (diagnosis.phase, diagnosis.rows, diagnosis.where) == (None, [], None)
    assert reason in str(diagnosis)


@pytest.mark.parametrize("k", [1, 4])
def test_the_loop_stops_long_before_a_far_checkpoint(k):
    data = itertools.chain(with_nan(5), itertools.repeat(arrays(8)))
    options = {"n_steps_per_checkpoint": 10**6, "n_steps_per_dispatch": k}
    loop = linear_loop(data, n_steps=10**6, **options)
    error = error_of(loop)
    assert error.step == 5
    assert loop.step < 10**5
    assert "diagnose()" in str(error)
    assert "skip_non_finite" in str(error)
    assert_not_found(error.diagnose(), "one-shot")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "task", "options"),
    [
        (MOMENTUM, {"skip_non_finite": 2}, {"n_steps_per_dispatch": 3}),
        (MOMENTUM, {"skip_non_finite": 2}, {"devices": 4, "strategy": "fsdp"}),
        (optax.apply_if_finite(MOMENTUM, 2), {}, {}),
    ],
)
def test_skipped_steps_leave_all_state_as_if_their_batches_were_not_there(optimizer, task, options):
    model, data = Net(batch_norm=True), with_nan(3, 4, 7)
    init = variables_of(model)
    end = last(make_loop(model, data, init=init, optimizer=optimizer, task=task, **options))
    expected, history = by_hand(model, init, MOMENTUM, clean(data))
    assert_close(end.variables, expected)
    assert (end.step, end.metric("skipped_steps", "train")) == (8, 3)
    assert end.loss == pytest.approx(np.mean([loss for loss, _ in history[1:]]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options", "tolerance"),
    [
        ({"n_micro_batches": 2}, {"devices": 4, "strategy": "pmap"}, 1e-5),
        ({"precision": "float16"}, {}, 5e-3),
    ],
)
def test_one_bad_part_skips_the_whole_step(task, options, tolerance):
    data, init, task = with_nan(3, 4), variables_of(LINEAR), task | {"skip_non_finite": 2}
    optimizer = dynamic_loss_scale(MOMENTUM, init_scale=64) if "precision" in task else MOMENTUM
    end = last(make_loop(LINEAR, data, init=init, optimizer=optimizer, task=task, **options))
    assert_close(end.variables, by_hand(LINEAR, init, MOMENTUM, clean(data))[0], tolerance)
    assert end.metrics["train"].get("loss_scale", 64) == 64


@pytest.mark.slow
def test_overflows_of_a_loss_scale_do_not_count_toward_the_limit():
    optimizer = dynamic_loss_scale(MOMENTUM, init_scale=2.0**24)
    task = {"precision": "float16", "skip_non_finite": 1}
    end = last(make_loop(LINEAR, batches(8), optimizer=optimizer, task=task, n_steps=20))
    assert 2 < end.metric("skipped_steps", "train") < 19


def test_apply_if_finite_that_gives_up_raises_at_that_step():
    optimizer = optax.apply_if_finite(MOMENTUM, 2)
    error = error_of(make_loop(LINEAR, with_nan(3, 4, 5), optimizer=optimizer))
    assert error.step == 5
    assert_found(error.diagnose(), 5)


@pytest.mark.slow
def test_skipping_is_turned_on_when_resuming_and_a_streak_outlasts_a_resume(tmp_path):
    def resumed(n_skips, **options):
        init, task = CheckpointFileReader(tmp_path, LINEAR.init), {"skip_non_finite": n_skips}
        options |= {"optimizer": MOMENTUM, "n_steps_per_checkpoint": 1, "task": task}
        return make_loop(LINEAR, data, init=init, **options)

    data = with_nan(3, 4, 5)
    with CheckpointFileWriter(tmp_path) as writer:
        assert error_of(resumed(0), writer).step == 3
    assert_found(error_of(resumed(0)).diagnose(), 3)  # From the stored step that it resumed at.
    with CheckpointFileWriter(tmp_path) as writer:
        assert [writer(checkpoint).step for checkpoint in resumed(2, n_steps=4)] == [3, 4]
    error = error_of(resumed(2))
    assert error.step == 5
    assert "skip_non_finite=2" in str(error)
    assert_same(last(resumed(3)).variables, last(linear_loop(clean(data))).variables)


@pytest.mark.slow
def test_a_stuck_loss_scale_names_the_first_skip_of_a_streak_that_began_before_a_resume():
    data = [arrays(8)] * 2 + with_nan(1)[:1] * 200
    options = {"optimizer": dynamic_loss_scale(MOMENTUM, init_scale=4), "n_steps_per_dispatch": 64}
    early = last(make_loop(LINEAR, data, n_steps=20, **options))
    error = error_of(make_loop(LINEAR, data, init=early, **options))
    assert error.step == 3
    assert_found(error.diagnose(), 21)


def test_a_diagnosis_leaves_the_loop_as_it_was_and_the_run_can_go_on():
    data, kept = with_nan(5), []
    loop = linear_loop(data, n_steps_per_checkpoint=2)
    error = error_of(loop, kept.append)
    step = loop.step
    assert_found(error.diagnose(), 5)
    assert_found(error.diagnose(kept[0]), 5)
    assert (loop.step, error_of(loop).step) == (step, 5)
    with pytest.raises(ValueError, match="from before step 5"):
        error.diagnose(kept[0].replace(step=5))
    with pytest.raises(ValueError, match="takes a Checkpoint"):
        error.diagnose("runs/a")

    data[4][0][3, 0] = 0
    loop.continue_from(kept[-1])
    assert next(loop).step == 5
    assert_not_found(error.diagnose(), "did not recur")
    assert_same(last(loop).variables, last(linear_loop(data)).variables)


def test_a_replay_prints_no_notice_of_a_resume_but_going_on_does(capsys):
    class Stateless:
        def __iter__(self):
            return iter(with_nan(5))

    kept = []
    loop = linear_loop(Stateless(), n_steps_per_checkpoint=2)
    error = error_of(loop, kept.append)
    assert_found(error.diagnose(), 5)
    assert capsys.readouterr() == ("", "")
    loop.continue_from(kept[0])
    next(loop)
    assert capsys.readouterr().err.count("batches already used") == 1


def test_rows_are_positions_in_the_shuffled_batch():
    x, y = arrays(64)
    x[17] = np.nan
    found = (np.isnan(inputs[:, 0]).nonzero()[0] for inputs, _ in ArrayData(x, y, 8, shuffle=True))
    [expected] = [(step, rows.tolist()) for step, rows in enumerate(found, 1) if len(rows)]
    diagnosis = error_of(linear_loop(ArrayData(x, y, 8, shuffle=True), n_steps=20)).diagnose()
    assert (diagnosis.step, diagnosis.rows) == expected


def test_the_replay_starts_from_the_edited_checkpoint_that_the_loop_went_on_from():
    x, y = arrays(32)
    kept = []
    loop = linear_loop(ArrayData(x, y, batch_size=8, shuffle=True), n_steps=9)
    kept.extend(itertools.islice(loop, 5))
    bad = jax.tree.map(lambda leaf: leaf * 1e30, kept[-1].model_params)
    loop.continue_from(kept[-1].replace(model_params=bad))
    diagnosis = error_of(loop).diagnose()
    assert (diagnosis.step, diagnosis.phase, diagnosis.rows) == (6, "forward", list(range(8)))


def test_data_that_does_not_repeat_is_said_to():
    class Reshuffled:
        n_passes = 0

        def __iter__(self):
            self.n_passes += 1
            return (tuple(np.roll(a, self.n_passes, 0) for a in b) for b in with_nan(3))

    assert_not_found(error_of(linear_loop(Reshuffled())).diagnose(), "does not repeat")


def test_a_replay_that_differs_from_the_run_says_so():
    data = with_nan(5)
    error = error_of(linear_loop(data, n_steps_per_checkpoint=9))
    data[3][1][:] += 1
    assert "The replay differs from the run: at step 4" in error.diagnose().explanation


@pytest.mark.parametrize("donates", [False, True])
def test_a_fault_in_the_first_step_is_replayed_from_the_start(donates):
    for init in LINEAR.init, variables_of(LINEAR):
        error = error_of(linear_loop(with_nan(1), init, donate_checkpoints=donates))
        assert_found(error.diagnose(), 1)


def test_arrays_that_were_donated_need_a_stored_checkpoint(tmp_path):
    options = {"n_steps_per_checkpoint": 2}
    with CheckpointFileWriter(tmp_path) as writer:
        error = error_of(linear_loop(with_nan(5), donate_checkpoints=True, **options), writer)
    assert_not_found(error.diagnose(), "pass a stored checkpoint")
    assert_found(error.diagnose(CheckpointFileReader(tmp_path).read()), 5)

    def donate(checkpoint):
        checkpoint.model_params["kernel"].delete()

    error = error_of(linear_loop(with_nan(5), **options), donate)
    assert_not_found(error.diagnose(), "are gone")


def test_the_error_pickles_and_copies():
    error = error_of(linear_loop(with_nan(2)))
    error.add_note("a note")
    for other in pickle.loads(pickle.dumps(error)), copy.deepcopy(error):
        assert (type(other), other.args, other.step) == (DivergenceError, error.args, 2)
        assert other.__notes__ == ["a note"]
        assert_not_found(other.diagnose(), "pickling")
    assert_found(copy.copy(error).diagnose(), 2)


@pytest.mark.slow
def test_only_the_last_checkpoint_is_kept_and_only_while_it_is_needed(monkeypatch):
    def n_kernels():
        return sum(x.shape == (3, 2) and not x.is_deleted() for x in jax.live_arrays())

    gc.collect()
    others, counts, wait = n_kernels(), [], jax.block_until_ready

    def counting(tree):
        counts.append(n_kernels() - others)
        return wait(tree)

    loop = linear_loop(with_nan(5), n_steps_per_checkpoint=2)
    monkeypatch.setattr(jax, "block_until_ready", counting)
    next(loop)
    kernel = weakref.ref(next(loop).model_params["kernel"])
    assert max(counts) == 4  # A kernel and its momentum, in the loop and in one copy.
    error = error_of(loop)
    del loop
    error.diagnose()
    gc.collect()
    assert n_kernels() - others == 2
    del error
    gc.collect()
    assert kernel() is None
    assert n_kernels() == others


def diverge_in_one_share():
    join()
    data = with_nan(5) if jax.process_index() else with_nan()
    loop = linear_loop(data, devices=None, strategy="fsdp", n_steps=999, n_steps_per_checkpoint=999)
    diagnosis = error_of(loop).diagnose()
    print("result", loop.step < 20, repr(diagnosis), diagnosis.where, loop.step)


@pytest.mark.slow
def test_two_processes_raise_at_the_same_step_and_diagnose_together():
    code = "from tests.training.test_divergence import diverge_in_one_share as main; main()"
    statuses, outputs = run_two(code)
    assert statuses == [0, 0], outputs
    [result] = {stdout.partition("result ")[2].splitlines()[0] for stdout, _ in outputs}
    assert result.startswith("True Diagnosis(step=5, phase='data', rows=[11]) inputs")
