"""Two processes' cursors, with no model. Both run every check, and a failed one fails the test."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import distributed

from flax_extra._runtime import processes
from flax_extra.data import ArrayData, _shares, unsplit
from tests.data.cursors import IDS, AllDevices, Run, cut, to_list
from tests.parallel.pair import join, run_two


@pytest.mark.slow
def test_two_cursors():
    statuses, outputs = run_two("from tests.parallel.test_shares import main; main()")
    assert statuses == [0, 0], "".join(stderr for _, stderr in outputs)
    assert [stdout.count("passed") for stdout, _ in outputs] == [len(CHECKS)] * 2


def shares(batch_size, ids=IDS):
    halves = [np.array_split(x, 2)[jax.process_index()] for x, _ in cut(batch_size, ids)]
    return [(x, x) for x in halves if len(x)]


def whole(batch_size, ids=IDS):
    return [to_list(x) for x, _ in cut(batch_size, ids)]


def even_shares_drain_no_device_and_meet_seldom():
    drawn = []

    def endless():
        while True:
            drawn.append(1)
            yield shares(12)[0]

    for data in endless(), shares(12), ArrayData(IDS, IDS, 12):
        run = Run(data)
        with mock.patch.object(processes, "gather_bytes", wraps=processes.gather_bytes) as gather:
            assert run.rows(96) == list(range(12)) * 96
        assert 0 < gather.call_count < 16
        assert run.n_waits == 0
    assert len(drawn) == 96


def nothing_is_read_ahead_unasked():
    data = iter(shares(4) * 9)
    run = Run(data)
    for _ in range(20):
        run.fetch()
    assert len(list(data)) == 7


def a_process_may_run_out_first_in_every_epoch_and_across_a_resume():
    data = shares(4, IDS[:9])  # The last batch has one row, which the first process holds.
    expected = [(epoch, rows) for epoch in range(4) for rows in whole(4, IDS[:9])]
    run, checkpoints = Run(data), {}
    for step in 2, 3, 8:
        assert expected[run.step : step] == run.take(step - run.step)
        checkpoints[step] = run.checkpoint()
    for step, checkpoint in checkpoints.items():
        run.seek(checkpoint)
        assert run.take(4) == Run(data, checkpoint).take(4) == expected[step : step + 4]
    one_pass = Run(data)
    one_pass.cursor.allow_reading_to(99)
    assert [bool(one_pass.fetch(may_restart=False)) for _ in range(5)] == [1, 1, 1, 0, 0]


def a_stop_on_one_reaches_both_at_one_step_and_loses_no_batch():
    def make():
        return ArrayData(IDS, IDS, 4, shuffle=True)

    run = Run(make())
    run.cursor.allow_reading_to(999)
    while not run.stop.agreed:
        run.stop.requested = jax.process_index() == 1 and run.step >= 40
        run.fetch()
    assert processes.gather_json(run.step) == [run.step] * 2
    assert 40 <= run.step <= 41 + 32  # The processes agree on up to 32 batches at once.
    assert Run(make(), run.checkpoint()).take(3) == Run(make()).take(run.step + 3)[-3:]


def global_arrays_pass_as_they_are():
    rows = jax.make_array_from_callback((12,), AllDevices().by_rows(), IDS.__getitem__)
    run = Run([(rows, rows), (rows, shares(12)[0][1]), (rows, IDS)])
    assert run.fetch().batch.inputs[0] is rows
    assert to_list(run.fetch().batch.targets[0]) == list(range(12))
    with pytest.raises(ValueError, match=r"batch 3: a global array has 12 rows.*24"):
        run.fetch()
    assert run.n_waits == 0


def shares_are_gathered_where_a_mesh_puts_rows_on_another_process():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "batch"))
    assert Run(shares(4), placement=AllDevices(mesh)).rows(3) == list(range(12))


def unsplit_arrays_are_not_joined_and_must_be_equal():
    x, _ = shares(4)[0]
    own = np.arange(3) + jax.process_index()
    run = Run([((x, unsplit(np.arange(3))), ()), (unsplit(IDS), ()), ((x, unsplit(own)), ())])
    assert list(map(to_list, run.fetch().batch.inputs)) == [[0, 1, 2, 3], [0, 1, 2]]
    assert to_list(run.fetch().batch.inputs[0]) == list(range(12))
    with pytest.raises(ValueError, match=r"batch 3: .*same values in scalars and unsplit"):
        run.fetch()


def one_loaders_error_is_raised_on_both_at_its_step():
    def failing(n_good):
        yield from (shares(4) * 20)[:n_good]
        if jax.process_index() == 1:
            raise KeyError("shard 7")
        yield from shares(4) * 20

    kind, message = [(RuntimeError, "process 1: KeyError: 'shard 7'"), (KeyError, "shard 7")][
        jax.process_index()
    ]
    with pytest.raises(kind, match=message):
        Run(failing(0))
    run = Run(failing(30))
    with pytest.raises(kind, match=message):
        run.take(50)
    assert run.step == 30
    stored = Run(shares(4))
    stored.take(5)
    with pytest.raises(kind, match=message):
        Run(failing(2), stored.checkpoint())


def old_messages_are_deleted():
    assert processes.gather_bytes(b"ab"[: jax.process_index()]) == [b"", b"a"]
    assert len(distributed.global_state.client.key_value_dir_get_bytes("flax_extra")) <= 5


CHECKS = [
    even_shares_drain_no_device_and_meet_seldom,
    nothing_is_read_ahead_unasked,
    a_process_may_run_out_first_in_every_epoch_and_across_a_resume,
    a_stop_on_one_reaches_both_at_one_step_and_loses_no_batch,
    global_arrays_pass_as_they_are,
    shares_are_gathered_where_a_mesh_puts_rows_on_another_process,
    unsplit_arrays_are_not_joined_and_must_be_equal,
    one_loaders_error_is_raised_on_both_at_its_step,
    old_messages_are_deleted,
]


def main():
    join(shutdown_timeout_seconds=20)
    _shares._MEETING_SECONDS = 1e6  # The counts above must not depend on the machine's speed.
    for check in CHECKS:
        check()
        print("passed", check.__name__, flush=True)
