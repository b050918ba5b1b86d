"""The data's position across a resume, with real loaders."""

import threading
import time
import traceback
from functools import partial

import numpy as np
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData
from tests.toys import LINEAR, arrays, assert_same, batches, last, linear_loop

grain = pytest.importorskip("grain")

X, Y = arrays(12)


class Rows:
    def __init__(self):
        self.n_read = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.n_read += 1
        return X[index], Y[index]

    def __repr__(self):  # Grain stores it, to recognise the source.
        return "Rows()"


def grain_dataset():
    return grain.MapDataset.source(Rows()).shuffle(seed=1).repeat().batch(4)


def grain_loader(rows=None):
    return grain.DataLoader(
        data_source=rows or Rows(),
        sampler=grain.samplers.IndexSampler(12, shuffle=True, num_epochs=4, seed=1),
        operations=[grain.transforms.Batch(4)],
        read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
    )


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    order = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, generator=order)


class OwnState:
    """A loader that hands out the very dict that it goes on changing."""

    def __init__(self):
        self.state = {"seed": 0}

    def __iter__(self):
        while True:
            self.state["seed"] += 1
            yield arrays(4, self.state["seed"])

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


RESTORED = [
    partial(ArrayData, X, Y, 4, shuffle=True),
    grain_dataset,
    lambda: iter(grain_dataset()),
    lambda: grain.MapDataset.source(Rows()).shuffle(seed=1).batch(4).to_iter_dataset(),
    grain_loader,
    OwnState,
]
ADVANCED = [partial(batches, 4, 4, 4), lambda: iter(batches(*[4] * 12)), torch_loader]


def resumed(folder, checkpoint, data, **options):
    CheckpointFileWriter(folder)(checkpoint)
    return linear_loop(data, CheckpointFileReader(folder, target=LINEAR.init), **options)


@pytest.mark.slow
@pytest.mark.parametrize("make_data", RESTORED + ADVANCED)
def test_a_resume_is_exact_in_mid_epoch_and_at_its_end(make_data, tmp_path, capsys):
    seen = []
    whole = list(linear_loop(make_data(), n_steps=11, on_step=seen.append))
    for step in (5, 6):
        later = []
        loop = resumed(tmp_path, whole[step - 1], make_data(), n_steps=11, on_step=later.append)
        assert loop.step == step
        checkpoint = last(loop)
        assert_same(checkpoint.variables, whole[-1].variables)
        assert (later, checkpoint.run_id) == (seen[step:], whole[0].run_id)
        message = capsys.readouterr().err
        assert (f"past the {step} batches" in message) == (make_data in ADVANCED)
        assert ("reshuffles from global" in message) == (make_data in ADVANCED)


def test_grain_is_restored_without_replaying(tmp_path):
    rows = Rows()
    last(
        resumed(
            tmp_path, last(linear_loop(grain_loader(), n_steps=8)), grain_loader(rows), n_steps=9
        )
    )
    assert rows.n_read == 4


def test_skipping_can_be_turned_off(tmp_path):
    data = batches(*[4] * 6)
    halfway, expected = last(linear_loop(data[:3])), last(linear_loop(data))
    with pytest.raises(ValueError, match=r"used 3 batches.*ended after 2.*skip_on_resume=False"):
        resumed(tmp_path / "a", halfway, iter(data[4:]))
    loop = resumed(tmp_path / "b", halfway, iter(data[3:]), skip_on_resume=False)
    assert_same(last(loop).variables, expected.variables)


@pytest.mark.parametrize("make_data", [RESTORED[0], ADVANCED[0], ADVANCED[1]])
def test_a_finished_pass_trains_nothing_more(make_data, tmp_path):
    finished = last(linear_loop(make_data()))
    assert list(resumed(tmp_path, finished, make_data())) == []


def test_a_reader_needs_no_target_to_resume_and_stage_state_comes_back(tmp_path):
    data = batches(4, 4, 4)
    with pytest.raises(ValueError, match=r"target=model\.init"):
        linear_loop(data, CheckpointFileReader(tmp_path))
    CheckpointFileWriter(tmp_path)(next(linear_loop(data)).replace(stage_state={"best": [1]}))
    checkpoint = last(linear_loop(data, CheckpointFileReader(tmp_path)))
    assert_same(checkpoint.variables, last(linear_loop(data)).variables)
    assert checkpoint.stage_state == {"best": [1]}


def test_fine_tuning_starts_from_the_target_and_resumes(tmp_path, capsys):
    weights = {"params": {"kernel": np.ones((3, 2)), "bias": np.ones(2)}}
    data, reader = batches(4, 4, 4), CheckpointFileReader(tmp_path, target=weights)
    CheckpointFileWriter(tmp_path)(next(linear_loop(data, reader)))
    assert "No checkpoint in" in capsys.readouterr().err
    assert_same(
        last(linear_loop(data, reader)).variables, last(linear_loop(data, weights)).variables
    )


def test_an_error_in_the_loader_keeps_its_traceback():
    def broken_loader():
        yield from batches(4, 4)
        raise OSError("cannot read shard 7")

    loop = linear_loop(broken_loader())
    with pytest.raises(OSError, match="shard 7") as raised:
        list(loop)
    assert traceback.extract_tb(raised.tb)[-1].name == "broken_loader"
    assert loop.step == 2


@pytest.mark.slow
def test_no_thread_of_a_loader_outlives_the_loop_and_it_goes_on_exactly():
    def assert_threads_end():
        for _ in range(200):
            if set(threading.enumerate()) <= before:
                return
            time.sleep(0.05)
        raise AssertionError(f"threads left: {set(threading.enumerate()) - before}")

    before = set(threading.enumerate())
    loop = linear_loop(grain_dataset(), n_steps=5)
    for checkpoint in loop:
        assert set(threading.enumerate()) - before
        if checkpoint.step == 2:
            break
    assert_threads_end()
    last(loop)
    assert_threads_end()
    loop.n_steps = 9
    assert_same(last(loop).variables, last(linear_loop(grain_dataset(), n_steps=9)).variables)
