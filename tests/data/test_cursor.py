"""The position in real loaders: across epochs, on a resume, back and forth, and on a stop."""

import sys
import warnings

import numpy as np
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData, Cursor
from flax_extra.state import Checkpoint
from tests.data.cursors import IDS, ROWS, AllDevices, Run, cut

grain = pytest.importorskip("grain")

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital|worker processes)")

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def torch_data():
    return pytest.importorskip("torch").utils.data


def stateful_loader(*arguments, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(*arguments, **options)


def array_data(size=4, seed=1):
    return ArrayData(IDS, IDS, size, shuffle=True, seed=seed)


def plain_list(size=4, seed=1):
    return cut(size, np.random.default_rng(seed).permutation(IDS))


def generator(size=4, seed=1):
    yield from plain_list(size, seed) * 9


def grain_endless(size=4, seed=1):
    batches = grain.MapDataset.source(ROWS).shuffle(seed=seed).repeat().batch(size)
    return batches.to_iter_dataset(NO_THREADS)


def grain_one_pass(size=4, seed=1):
    return grain.MapDataset.source(ROWS).shuffle(seed=seed).to_iter_dataset(NO_THREADS).batch(size)


def distributed_sampler(size=4, seed=1):
    data = torch_data()
    return data.DataLoader(ROWS, size, sampler=data.DistributedSampler(ROWS, 1, 0, seed=seed))


def batch_sampler(size=4, seed=1):
    data = torch_data()
    sampler = data.BatchSampler(data.DistributedSampler(ROWS, 1, 0, seed=seed), size, False)
    return data.DataLoader(ROWS, batch_sampler=sampler)


def own_generator(size=4, seed=1):
    order = pytest.importorskip("torch").Generator().manual_seed(seed)
    return torch_data().DataLoader(ROWS, size, shuffle=True, generator=order)


def torchdata_shuffled(size=4, seed=1, **options):
    pytest.importorskip("torch").manual_seed(seed)
    return stateful_loader(ROWS, size, shuffle=True, **options)


def torchdata_workers():
    return torchdata_shuffled(num_workers=1)


def torchdata_distributed(size=4, seed=1):
    sampler = torch_data().DistributedSampler(ROWS, 1, 0, seed=seed)
    return stateful_loader(ROWS, size, sampler=sampler)


def hugging_face_stream():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": IDS})
    return dataset.to_iterable_dataset(num_shards=6).shuffle(seed=1, buffer_size=1)


def pair_of(records):
    return (np.float32([record["id"] for record in records]),) * 2


def hugging_face_in_torchdata(size=4):
    return stateful_loader(hugging_face_stream(), size, collate_fn=pair_of)


class HuggingFacePairs:
    """Wraps a stream as the manual does."""

    def __init__(self):
        self.dataset = hugging_face_stream().batch(4)
        self.state_dict = self.dataset.state_dict
        self.load_state_dict = self.dataset.load_state_dict

    def __iter__(self):
        return ((batch["id"], ()) for batch in self.dataset)


class Counter:
    """Its state counts rows, and it does not tell its batch size."""

    def __init__(self, size=4):
        self._size, self.at, self.n_touches = size, 0, 0

    def __iter__(self):
        while True:
            self.at, self.n_touches = self.at + self._size, self.n_touches + 1
            yield np.arange(self.at - self._size, self.at), ()

    def state_dict(self):
        self.n_touches += 1
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


RESHUFFLED = [
    array_data,
    distributed_sampler,
    batch_sampler,
    own_generator,
    torchdata_shuffled,
    torchdata_distributed,
    hugging_face_in_torchdata,
    HuggingFacePairs,
]
ADVANCED = [plain_list, generator, distributed_sampler, batch_sampler, own_generator]
REPEATABLE = [*RESHUFFLED, plain_list, grain_endless, grain_one_pass, Counter]
WITH_WORKERS = pytest.param(torchdata_workers, marks=pytest.mark.slow)


@pytest.mark.parametrize("make", RESHUFFLED)
def test_each_epoch_has_every_row_in_a_new_order(make):
    run = Run(make())
    epochs = [run.rows(3) for _ in range(3)]
    assert [sorted(rows) for rows in epochs] == [list(range(12))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("make", [*REPEATABLE, generator, WITH_WORKERS])
def test_a_resume_is_exact_however_the_checkpoint_came_about(make):
    expected = Run(make()).take(11)
    for step, how in (2, "ahead"), (3, "ahead"), (4, "last"), (6, "last"), (7, "preempted"):
        run = Run(make())
        run.take(step)
        run.stop.requested = how == "preempted"
        resumed = Run(make(), run.checkpoint(look_ahead=how != "last"))
        assert resumed.take(11 - step) == expected[step:], (step, how)
        assert len(resumed.notices) == (make in ADVANCED), resumed.notices


@pytest.mark.parametrize("make", [*REPEATABLE, WITH_WORKERS])
def test_seeking_back_and_forth_in_mid_run(make):
    run, checkpoints, expected = Run(make()), {}, []
    checkpoints[0] = Checkpoint(0)
    for step in range(1, 11):
        expected += run.take(1)
        checkpoints[step] = run.checkpoint()
    for step in 4, 3, 8, 0, 6, 6, 1:
        run.seek(checkpoints[step])
        assert run.take(2) == expected[step : step + 2], step
        if step == 3:
            run.cursor.release(workers_too=True)
        assert run.checkpoint().data_state["n_used"] == step + 2


@pytest.mark.parametrize("make", [array_data, plain_list, grain_one_pass, Counter])
def test_going_back_to_a_checkpoint_that_knows_only_its_step(make):
    run = Run(make())
    expected = run.take(8)
    run.seek(Checkpoint(4))
    assert run.take(4) == expected[4:]


def test_one_shot_data_stays_goes_forward_and_refuses_to_go_back():
    ahead, run = Run(generator()), Run(generator())
    expected = ahead.take(6)
    run.take(1)
    first = run.checkpoint()
    run.take(1)
    run.seek(run.checkpoint())
    with pytest.raises(ValueError, match=r"cannot go back from batch 2 to batch 1.*one-shot"):
        run.seek(first)
    assert (run.take(1), run.notices) == (expected[2:3], [])
    run.seek(ahead.checkpoint())
    assert run.take(2) == ahead.take(2)


def test_seeking_the_current_position_and_a_stop_leave_the_loader_alone():
    data = Counter()
    run = Run(data)
    run.take(3)
    checkpoint = run.checkpoint()
    before = data.n_touches
    run.seek(checkpoint)
    run.stop.requested = True
    assert run.rows(1) == [12, 13, 14, 15]  # It was fetched ahead.
    assert run.fetch() is None
    assert run.cursor.has_more(5, may_restart=False)
    stored = run.checkpoint()
    run.cursor.release(workers_too=True)
    assert data.n_touches == before
    assert Run(Counter(), stored).rows(1) == [16, 17, 18, 19]


def test_nothing_is_read_ahead_unasked_and_a_state_is_restored_without_replay():
    data, fresh = Counter(), Counter()
    run = Run(data)
    run.take(50)
    stored = run.checkpoint(look_ahead=False)
    assert data.at == 200
    assert Run(fresh, stored).rows(1)[0] == 200
    assert fresh.n_touches <= 3


def test_a_state_that_fails_on_a_stop_leaves_the_position_right():
    class Dying(Counter):
        def state_dict(self):
            if self.at == 16:
                run.stop.requested = True
                raise EOFError
            return super().state_dict()

    run = Run(Dying())
    run.take(4)
    assert Run(Counter(), run.checkpoint()).rows(1) == [16, 17, 18, 19]


def test_a_cursor_that_gave_no_sample_still_stores_the_state():
    cursor = Cursor(Counter(), AllDevices(), wait_for_devices=None)
    cursor.take(1, may_restart=True)
    assert cursor.data_state()["state"] == {"at": 4}


def test_a_fetch_that_fails_on_a_stop_leaves_the_position_right():
    class Dying(Counter):
        def __iter__(self):
            for batch in super().__iter__():
                if self.at == 20:
                    run.stop.requested = True
                    raise EOFError
                yield batch

    run = Run(Dying())
    run.take(4)
    assert run.fetch() is None
    assert Run(Counter(), run.checkpoint()).rows(1) == [16, 17, 18, 19]


@pytest.mark.parametrize(
    "make",
    [
        array_data,
        plain_list,
        generator,
        grain_endless,
        grain_one_pass,
        distributed_sampler,
        batch_sampler,
        torchdata_shuffled,
        hugging_face_in_torchdata,
        Counter,
    ],
)
@pytest.mark.parametrize(("old", "new"), [(2, 4), (4, 3), (2, 6)])
def test_another_batch_size_is_named_and_loses_no_row(make, old, new):
    expected = Run(make(2)).rows(24)
    for step in 2, 7:
        run = Run(make(old))
        rows = run.rows(step)
        resumed = Run(make(new), run.checkpoint())
        rows += resumed.rows(2)
        again = Run(make(new), resumed.checkpoint())
        rows += again.rows(1)
        assert rows == expected[: len(rows)]
        assert f"batch size has changed from {old} to {new}" in resumed.said
        assert "changed" not in again.said


@pytest.mark.parametrize("make", [generator, own_generator])
def test_another_seed_is_named(make):
    run = Run(make())
    run.take(2)
    assert "seed" in Run(make(seed=2), run.checkpoint()).said


@pytest.mark.parametrize(
    "make", [plain_list, grain_one_pass, distributed_sampler, torchdata_distributed]
)
def test_another_seed_is_refused_in_mid_epoch_only(make):
    run, reseeded = Run(make()), Run(make(seed=2)).rows(6)
    run.take(2)
    stored = run.checkpoint()
    with pytest.raises(ValueError, match=r"seed.*skip_on_resume=False"):
        Run(make(seed=2), stored)
    assert Run(make(seed=2), stored, skip=False).rows(3) == reseeded[:12]
    run.take(1)
    assert Run(make(seed=2), run.checkpoint()).rows(3) == reseeded[12:]


def test_array_data_ends_its_epoch_in_the_old_order_under_another_seed():
    run = Run(array_data())
    rows = run.rows(1)
    resumed = Run(array_data(seed=2), run.checkpoint())
    rows += resumed.rows(1)
    again = Run(array_data(seed=2), resumed.checkpoint())
    rows += again.rows(4)
    assert rows == Run(array_data()).rows(3) + Run(array_data(seed=2)).rows(6)[12:]
    assert ("seed has changed from 1 to 2" in resumed.said, again.said) == (True, "")


RELEASED = {"epoch": 1, "n_used": 4, "n_used_in_epoch": 1}
RELEASED_STATE = {"kind": "ArrayData", "state": {"epoch": 1, "row": 4, "n_rows": 12}}


@pytest.mark.parametrize(
    ("make", "data_state"),
    [
        (array_data, RELEASED | RELEASED_STATE),
        (array_data, None),
        (plain_list, RELEASED),
        (plain_list, None),
        (grain_one_pass, RELEASED),
        (torchdata_shuffled, RELEASED),
    ],
)
def test_positions_in_the_first_format_resume(make, data_state):
    expected = Run(make()).take(8)[4:]
    run = Run(make(), Checkpoint(4, data_state=data_state))
    assert run.take(2) == expected[:2]
    assert Run(make(), run.checkpoint()).take(2) == expected[2:]
    assert "changed" not in run.said


@pytest.mark.parametrize("make", [torchdata_shuffled, hugging_face_in_torchdata])
def test_a_state_dict_comes_back_from_disk_whatever_the_global_seed(make, tmp_path):
    run = Run(make())
    run.take(4)
    CheckpointFileWriter(tmp_path)(run.checkpoint().replace(model_params={"w": IDS}))
    expected = run.take(6)
    other = make(seed=2) if make is torchdata_shuffled else make()
    assert Run(other, CheckpointFileReader(tmp_path).read()).take(6) == expected


def test_a_state_dict_that_cannot_be_stored_warns_once_and_is_advanced():
    class Pickled(Counter):
        def state_dict(self):
            return {"seen": {self.at}}

    with warnings.catch_warnings(record=True, action="always") as caught:
        run = Run(Pickled())
        run.take(2)
        stored = run.checkpoint()
    assert ["a set" in str(warning.message) for warning in caught] == [True]
    with pytest.warns(UserWarning, match="cannot be stored"):
        assert Run(Pickled(), stored).rows(1) == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("data", "most"), [(cut(1), 3), (ArrayData(IDS, IDS, 1), 4), (generator(), 5)]
)
def test_a_plain_batch_takes_few_python_calls(data, most):
    run, events = Run(data), []
    run.take(2)
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        run.cursor.take(3, may_restart=True)
    finally:
        sys.setprofile(None)
    assert 0 < events.count("call") <= most
