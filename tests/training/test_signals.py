import itertools
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from tests.toys import (
    LINEAR,
    assert_same,
    batches,
    last,
    linear_loop,
    run_python,
    start_python,
)

DATA = batches(4, 4, 4)


def handlers():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)


def signalling(number, at):
    for step, batch in enumerate(itertools.cycle(DATA), 1):
        if step == at:
            signal.raise_signal(number)
        yield batch


@pytest.mark.slow
def test_sigterm_from_outside_saves_a_last_checkpoint_and_exits_with_143(tmp_path):
    code = """
        import sys
        from flax_extra.checkpoint import CheckpointFileWriter
        from tests.toys import batches, linear_loop

        def on_step(progress):
            if progress.step == 20:
                print("training", flush=True)

        options = dict(n_steps=10**8, n_steps_per_checkpoint=10**8, on_step=on_step)
        with CheckpointFileWriter(sys.argv[1], background=True) as write:
            for checkpoint in linear_loop(batches(4, 4, 4), **options):
                write(checkpoint)
        print("went on")
    """
    with start_python(code, tmp_path) as process:
        assert process.stdout.readline() == "training\n"
        process.terminate()
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (143, ""), stderr
    saved = CheckpointFileReader(tmp_path).read()
    expected = last(linear_loop(DATA, n_steps=saved.step, n_steps_per_checkpoint=10**8))
    assert saved.is_last
    assert saved.step >= 20
    assert_same(saved.variables, expected.variables)


@pytest.mark.parametrize(("in_stage", "expected"), [(False, [1, 4]), (True, [1, 11, 12])])
def test_sigterm_during_a_step_or_a_stage(in_stage, expected):
    before, seen = handlers(), []
    data = DATA if in_stage else signalling(signal.SIGTERM, at=4)

    def train():
        for checkpoint in linear_loop(data, n_steps=99, n_steps_per_checkpoint=10):
            if checkpoint.step == 11:
                signal.raise_signal(signal.SIGTERM)
            seen.append(checkpoint)

    with pytest.raises(SystemExit, match="143"):
        train()
    assert [(c.step, c.is_last) for c in seen] == [(n, n == expected[-1]) for n in expected]
    assert handlers() == before


@pytest.mark.slow
def test_a_break_does_not_swallow_sigterm():
    result = run_python("""
        import signal
        from tests.toys import batches, linear_loop

        for checkpoint in linear_loop(batches(4), n_steps=99):
            signal.raise_signal(signal.SIGTERM)
            if checkpoint.is_last:
                break
        print("finished at", checkpoint.step)
    """)
    assert (result.returncode, result.stdout) == (143, "finished at 2\n"), result.stderr


def test_the_users_own_handler_is_left_alone():
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        own = handlers()
        assert last(linear_loop(signalling(signal.SIGTERM, at=3), n_steps=6)).step == 6
        assert (calls, handlers()) == ([1], own)
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_no_handler_stays_after_a_break_an_error_or_next():
    before, loop = handlers(), linear_loop(DATA, n_steps=9)
    for _ in loop:
        assert handlers() != before
        break
    assert handlers() == before
    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in loop]
    assert handlers() == before
    next(loop)
    assert handlers() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_in_a_stage_still_ends_on_sigterm():
    for _ in linear_loop(DATA, n_steps=1):
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("at", [2, 5, 12])
def test_after_ctrl_c_the_run_goes_on_exactly(at):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    try:
        loop = linear_loop(signalling(signal.SIGINT, at), n_steps=12, n_steps_per_checkpoint=20)
        with pytest.raises(KeyboardInterrupt):
            list(loop)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert loop.step <= at
    assert_same(last(loop).variables, last(linear_loop(DATA, n_steps=12)).variables)


def test_training_saving_and_resuming_off_the_main_thread(tmp_path):
    def train(n_steps):
        for checkpoint in linear_loop(
            DATA, CheckpointFileReader(tmp_path, LINEAR.init), n_steps=n_steps
        ):
            assert handlers() == before
            CheckpointFileWriter(tmp_path)(checkpoint)
        return checkpoint

    before = handlers()
    with ThreadPoolExecutor(1) as pool:
        _, final = pool.map(train, [2, 4])
    assert_same(final.variables, last(linear_loop(DATA, n_steps=4)).variables)
