"""Two processes' cursors, with no model. Both run every check, and a failed one fails the test."""

from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import distributed

from flax_extra._internal.json_values import decode, encode
from flax_extra._runtime import processes
from flax_extra.data import ArrayData, _shares, unsplit
from flax_extra.state import Checkpoint
from tests.data import test_cursor as loaders
from tests.data.cursors import IDS, ROWS, AllDevices, Run, cut, to_list
from tests.data.test_cursor import NO_THREADS, pair_of, stateful_loader, torch_data
from tests.parallel.pair import join, run_two

grain = pytest.importorskip("grain")

pytestmark = loaders.pytestmark

N_ROWS = 48
MANY_IDS = np.arange(N_ROWS, dtype=np.float32)
MANY_ROWS = [(row, row) for row in MANY_IDS]
HAS_TORCH = all(map(find_spec, ["torch", "torchdata", "datasets"]))


@pytest.mark.slow
def test_two_cursors(tmp_path):
    store_positions(tmp_path / "one")
    statuses, outputs = run_two("from tests.parallel.test_shares import main; main()", tmp_path)
    assert statuses == [0, 0], "".join(stderr for _, stderr in outputs)
    assert [stdout.count("passed") for stdout, _ in outputs] == [len(CHECKS)] * 2
    resume_positions(tmp_path / "two")


def own(items):
    return items[jax.process_index() :: jax.process_count()]


def share_of(batch_size):
    return batch_size // jax.process_count()


def sampler(rows, **options):
    options = {"rank": jax.process_index(), **options}
    return torch_data().DistributedSampler(rows, jax.process_count(), **options)


def array_data():
    return ArrayData(MANY_IDS, (), 8, shuffle=True)


def rows_in_turns():
    return cut(share_of(8), own(MANY_IDS))


def grain_in_turns():
    source = grain.MapDataset.source(MANY_ROWS).shuffle(seed=0)
    return own(source).to_iter_dataset(NO_THREADS).batch(share_of(8))


def grain_elastic():
    source = grain.MapDataset.source(MANY_ROWS).shuffle(seed=0).repeat()
    shards = grain.sharding.ShardByJaxProcess()
    return grain.experimental.ElasticIterator(source, 8, shards, read_options=NO_THREADS)


def torch_sampled():
    return torch_data().DataLoader(MANY_ROWS, 4, sampler=sampler(MANY_ROWS))


def torchdata_sampled():
    return stateful_loader(MANY_ROWS, 4, sampler=sampler(MANY_ROWS))


def halves():
    return cut(share_of(8), np.split(MANY_IDS, jax.process_count())[jax.process_index()])


def grain_halves():
    shards = grain.sharding.ShardByJaxProcess()
    return grain.DataLoader(
        data_source=MANY_ROWS,
        sampler=grain.samplers.IndexSampler(N_ROWS, shards, shuffle=True, num_epochs=1, seed=0),
        operations=[grain.transforms.Batch(share_of(8))],
        read_options=NO_THREADS,
    )


def stream_by_shards():
    import datasets.distributed

    stream = datasets.Dataset.from_dict({"id": MANY_IDS}).to_iterable_dataset(4)
    stream = datasets.distributed.split_dataset_by_node(
        stream, jax.process_index(), jax.process_count()
    )
    return stateful_loader(stream, share_of(8), collate_fn=pair_of)


ELASTIC = [array_data, rows_in_turns, grain_in_turns, grain_elastic]
NOT_ELASTIC = [halves, grain_halves]
if HAS_TORCH:
    ELASTIC += [torch_sampled, torchdata_sampled]
    NOT_ELASTIC += [stream_by_shards]


def store_positions(path):
    """Stores each loader's position and rows in mid-epoch, and then at the epoch's end."""
    stored = {}
    for make in ELASTIC + NOT_ELASTIC:
        run = Run(make())
        rows = run.rows(2)
        in_mid_epoch = run.checkpoint().data_state
        rows_until(run, rows, N_ROWS)
        stored[make.__name__] = [in_mid_epoch, rows, run.checkpoint().data_state]
    if jax.process_index() == 0:
        path.write_bytes(encode(stored))


def rows_until(run, rows, n_rows):
    while len(rows) < n_rows:
        rows = rows + run.rows(1)
    return sorted(rows)


def resume_positions(path):
    """What another number of processes stored goes on with every row once, or is refused."""
    stored = decode(path.read_bytes())
    every_row = list(range(N_ROWS))
    for make in ELASTIC + NOT_ELASTIC:
        in_mid_epoch, rows, at_end = stored[make.__name__]
        checkpoint = Checkpoint(2, data_state=in_mid_epoch)
        if make in ELASTIC:
            run = Run(make(), checkpoint)
            rows += run.rows(1)
            assert rows_until(Run(make(), run.checkpoint()), rows, N_ROWS) == every_row, make
        else:
            with pytest.raises(ValueError, match=r"resume on \d process.*skip_on_resume=False"):
                Run(make(), checkpoint)
            assert rows_until(Run(make(), checkpoint, skip=False), [], N_ROWS) == every_row, make
        run = Run(make(), Checkpoint(6, data_state=at_end))
        assert rows_until(run, [], N_ROWS) == every_row, make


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


def the_same_rows_on_both_are_refused():
    rank = jax.process_index()
    faults = [
        (cut(4), "yield the same rows, which"),
        (iter(cut(4)), "yield the same rows, which"),
        (loaders.grain_endless(), "yield the same rows, which"),
        (loaders.plain_list(seed=rank), "in different orders"),
        (ArrayData(own(IDS), (), 4), "ArrayData different rows"),
        (ArrayData(IDS[rank:], (), 4), "ArrayData different numbers of rows"),
        (ArrayData(IDS, (), 4, shuffle=True, seed=rank), "ArrayData different seeds"),
        ((batch for batch in ArrayData(own(IDS), (), 4)), "ArrayData different rows"),
    ]
    if HAS_TORCH:
        loader = torch_data().DataLoader
        faults += [
            (loader(ROWS, 4), "yield the same rows, which"),
            (loaders.own_generator(seed=rank), "in different orders"),
            (loader(ROWS, 4, sampler=sampler(ROWS, rank=0)), "one rank"),
            (loader(ROWS, 4, sampler=sampler(ROWS, seed=rank)), "different seeds"),
        ]
    for data, message in faults:
        with pytest.raises(ValueError, match=message):
            Run(data).fetch()


def equal_rows_that_are_meant_or_come_by_chance_are_not_refused():
    zeros = np.zeros(2, np.float32)
    assert Run([(zeros, zeros), *shares(12)]).rows(2) == [0] * 4 + list(range(12))
    copies = jax.make_array_from_process_local_data(AllDevices().by_rows(), zeros)
    assert Run([(copies, ())]).rows(2) == [0] * 8
    if HAS_TORCH:
        loader = torch_data().DataLoader(own(ROWS), 3, shuffle=True)
        assert sorted(Run(loader).rows(2)) == list(range(12))


def each_row_is_scored_once():
    assert Run(cut(5, IDS[:11]), drops_padding=True).rest_of_pass() == list(range(11))
    for n_rows in (1, 7) if HAS_TORCH else ():
        loader = torch_data().DataLoader(ROWS[:n_rows], 3, sampler=sampler(ROWS[:n_rows]))
        assert sorted(Run(loader, drops_padding=True).rest_of_pass()) == list(range(n_rows))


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
    the_same_rows_on_both_are_refused,
    equal_rows_that_are_meant_or_come_by_chance_are_not_refused,
    each_row_is_scored_once,
    old_messages_are_deleted,
]


def main():
    (folder,) = join(shutdown_timeout_seconds=20)
    _shares._MEETING_SECONDS = 1e6  # The counts above must not depend on the machine's speed.
    for check in CHECKS:
        check()
        print("passed", check.__name__, flush=True)
    resume_positions(Path(folder, "one"))
    store_positions(Path(folder, "two"))
