"""Two real processes, of which one fails, hangs or makes a call that the other does not."""

import pytest

from tests.parallel.pair import run_two

pytestmark = pytest.mark.slow

PREAMBLE = """
    import os, signal, time
    import jax, pytest
    from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
    from flax_extra.data import ArrayData
    from flax_extra.evaluation import EvalLoop, EvalTask
    from tests.parallel.pair import join
    from tests.toys import KEY, LINEAR, arrays, linear_loop, mse

    # Without the library's help, JAX would keep both alive for longer than a test may take.
    arguments = join(shutdown_timeout_seconds=3000, heartbeat_timeout_seconds=3000)
    data = ArrayData(*arrays(16), 8)
"""


@pytest.mark.parametrize(("failing", "moment"), [(1, "stage"), (0, "step"), (1, "start")])
def test_an_uncaught_exception_ends_both_and_is_named_by_the_other(failing, moment):
    code = """
    def fail_at(moment):
        if [str(jax.process_index()), moment] == arguments:
            raise KeyError("no such column")

    def on_step(progress):
        if progress.step == 40:
            fail_at("step")

    fail_at("start")
    options = dict(devices=None, n_steps=10**8, n_steps_per_checkpoint=10**8, on_step=on_step)
    for checkpoint in linear_loop(data, **options):
        fail_at("stage")
    """
    statuses, outputs = run_two(PREAMBLE + code, failing, moment)
    assert 0 not in statuses
    assert f"process {failing} has ended with KeyError: 'no such column'" in outputs[1 - failing][1]


def test_calls_that_only_one_process_makes_are_refused_and_large_states_are_exchanged(tmp_path):
    code = """
    evaluate = EvalLoop(EvalTask(LINEAR.apply, {"mse": mse}, data), KEY)
    for stage in CheckpointFileWriter(arguments[0]), evaluate:
        with pytest.raises(RuntimeError, match=type(stage).__name__ + ".*call it on every process"):
            for checkpoint in linear_loop(data, devices=None, n_steps=2):
                if jax.process_index() == 0:
                    stage(checkpoint)

    class Large:
        def __iter__(self):
            return iter([arrays(4, seed=jax.process_index())])

        def get_state(self):
            return bytes([jax.process_index()]) * 40 * 2**20

        def set_state(self, state):
            assert state == self.get_state()

    checkpoint = next(linear_loop(Large(), devices=None, n_steps=1))
    restored = []
    Large.set_state = lambda self, state: restored.append(state == self.get_state())
    linear_loop(Large(), checkpoint, devices=None, n_steps=2)
    print(restored, flush=True)

    if jax.process_index() == 0:
        with pytest.raises(RuntimeError, match="process 1 has ended without coming to EvalLoop"):
            evaluate(checkpoint)
    """
    statuses, outputs = run_two(PREAMBLE + code, tmp_path)
    assert statuses == [0, 0], "".join(stderr for _, stderr in outputs)
    assert [stdout for stdout, _ in outputs] == ["[True]\n"] * 2


@pytest.mark.parametrize(("moment", "place"), [("stage", "TrainLoop"), ("step", "")])
def test_a_process_that_waits_says_for_whom_and_ends_on_sigterm(moment, place):
    code = """
    from flax_extra._runtime import stopping, watchdog

    watchdog._REPORT_SECONDS, stopping._ABSENT_PEER_SECONDS = 1, 2  # To keep the test short.
    processes = jax.experimental.multihost_utils.process_allgather(os.getpid())

    def hang_at(moment):
        if jax.process_index() == 1 and [moment] == arguments:
            time.sleep(2)
            os.kill(int(processes[0]), signal.SIGTERM)
            while os.path.exists(f"/proc/{processes[0]}"):
                time.sleep(0.1)
            os._exit(0)

    def on_step(progress):
        if progress.step == 3:
            hang_at("step")

    options = dict(devices=None, n_steps=99, n_steps_per_checkpoint=99, on_step=on_step)
    for checkpoint in linear_loop(data, **options):
        hang_at("stage")
    """
    statuses, outputs = run_two(PREAMBLE + code, moment)
    assert statuses[0] == 143
    assert f"for process 1 in {place}" in outputs[0][1]
    assert "since SIGTERM, and exits" in outputs[0][1]


def test_a_run_resumes_with_the_persistent_compilation_cache_on(tmp_path):
    code = """
    folder, n_steps = arguments
    jax.config.update("jax_compilation_cache_dir", folder + "/cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reader = CheckpointFileReader(folder + "/run", LINEAR.init)
    with CheckpointFileWriter(folder + "/run") as write:
        for checkpoint in linear_loop(data, reader, devices=None, n_steps=int(n_steps)):
            print(write(checkpoint).step, jax.config.jax_enable_compilation_cache)
    """
    for n_steps in 1, 2:
        statuses, outputs = run_two(PREAMBLE + code, tmp_path, n_steps)
        assert statuses == [0, 0], "".join(stderr for _, stderr in outputs)
        assert [stdout for stdout, _ in outputs] == [f"{n_steps} True\n"] * 2
