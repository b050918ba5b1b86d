"""A resume on data of another size, or of another kind."""

import numpy as np
import pytest

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.data import ArrayData
from tests.data import test_cursor as loaders
from tests.data.cursors import Run, cut
from tests.data.test_cursor import NO_THREADS, pair_of, stateful_loader, torch_data
from tests.toys import LINEAR, batches, last, linear_loop

grain = pytest.importorskip("grain")

pytestmark = loaders.pytestmark


def ids(n_rows):
    return np.arange(n_rows, dtype=np.float32)


def rows(n_rows):
    return [(row, row) for row in ids(n_rows)]


def array_data(n_rows, shuffle):
    return ArrayData(ids(n_rows), (), 4, shuffle=shuffle)


def plain_list(n_rows, shuffle):
    return cut(4, np.random.default_rng(0).permutation(ids(n_rows)) if shuffle else ids(n_rows))


def data_loader(n_rows, shuffle):
    pytest.importorskip("torch").manual_seed(0)
    return torch_data().DataLoader(rows(n_rows), 4, shuffle)


def torchdata(n_rows, shuffle):
    pytest.importorskip("torch").manual_seed(0)
    return stateful_loader(rows(n_rows), 4, shuffle)


def stream(n_rows, shuffle):
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": ids(n_rows)})
    examples = dataset.to_iterable_dataset(2)
    if shuffle:
        examples = examples.shuffle(seed=0, buffer_size=20)
    return stateful_loader(examples, 4, collate_fn=pair_of)


def grain_dataset(n_rows, shuffle):
    source = grain.MapDataset.source(rows(n_rows))
    return (source.shuffle(seed=0) if shuffle else source).to_iter_dataset(NO_THREADS).batch(4)


def grain_loader(n_rows, shuffle):
    return grain.DataLoader(
        data_source=rows(n_rows),
        sampler=grain.samplers.IndexSampler(n_rows, shuffle=shuffle, num_epochs=1, seed=0),
        operations=[grain.transforms.Batch(4)],
        read_options=NO_THREADS,
    )


MAKERS = [array_data, plain_list, data_loader, torchdata, stream, grain_dataset, grain_loader]


def stored_after(data, n_batches):
    run = Run(data)
    used = run.take(n_batches)
    last_epoch, _ = used[-1]
    return run.checkpoint(), [row for epoch, rows in used if epoch == last_epoch for row in rows]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("n_batches", [2, 3, 4])
def test_rows_added_at_the_end_are_visited_once_with_the_rest(make, n_batches):
    stored, used = stored_after(make(10, False), n_batches)
    resumed = Run(make(19, False), stored)
    used += resumed.rows(1)
    again = Run(make(19, False), resumed.checkpoint())
    assert used + again.rest_of_pass() == list(range(19))
    assert again.rows(5) == list(range(19))


@pytest.mark.parametrize(
    ("make", "n_rows"), [(array_data, 8), *((make, n) for make in MAKERS[1:] for n in (8, 19))]
)
def test_another_size_in_another_order_waits_for_the_end_of_an_epoch(make, n_rows):
    stored, _ = stored_after(make(12, True), 4)
    with pytest.raises(ValueError, match=r"the data has .*skip_on_resume=False"):
        Run(make(n_rows, True), stored)
    run = Run(make(n_rows, True), stored, skip=False)
    assert sorted(run.rest_of_pass()) == list(range(n_rows))
    assert ("from its beginning" in run.said) == (make not in (plain_list, data_loader))

    stored, _ = stored_after(make(12, True), 6)
    run = Run(make(n_rows, True), stored)
    used = run.rows(1)
    used += Run(make(n_rows, True), run.checkpoint()).rest_of_pass()
    assert sorted(used) == list(range(n_rows))


def test_endless_data_that_has_gone_round_cannot_grow():
    def make(n_rows):
        return grain.MapDataset.source(rows(n_rows)).repeat().batch(4).to_iter_dataset(NO_THREADS)

    assert Run(make(16), stored_after(make(12), 2)[0]).rows(2) == list(range(8, 16))
    with pytest.raises(ValueError, match="has grown"):
        Run(make(16), stored_after(make(12), 4)[0])


def test_data_that_tells_no_size_shows_it_by_where_its_passes_end():
    class Untold:
        def __init__(self, n_rows):
            self.n_rows = n_rows

        def __iter__(self):
            return iter(cut(4, ids(self.n_rows)))

    assert Run(Untold(16), stored_after(Untold(12), 2)[0]).rows(2) == list(range(8, 16))
    with pytest.raises(ValueError, match=r"not as long.*skip_on_resume=False"):
        Run(Untold(16), stored_after(Untold(12), 4)[0])


def test_fresh_samples_are_not_refused():
    def fresh():
        while True:
            yield np.random.default_rng().normal(size=4), ()

    assert Run(fresh(), stored_after(fresh(), 3)[0]).fetch() is not None


def test_another_kind_of_data_goes_on_only_in_the_same_order():
    stored, _ = stored_after(array_data(12, False), 2)
    assert Run(plain_list(12, False), stored).rows(1) == [8, 9, 10, 11]
    with pytest.raises(ValueError, match="first batch"):
        Run(plain_list(12, True), stored)
    stored, _ = stored_after(plain_list(12, False), 2)
    assert Run(array_data(12, False), stored).rows(1) == [8, 9, 10, 11]
    with pytest.raises(ValueError, match="first batch"):
        Run(array_data(12, True), stored)


@pytest.mark.slow
def test_a_state_that_the_loader_rejects_does_not_strand_the_run():
    stored, _ = stored_after(stateful_loader(rows(12), 4, num_workers=1), 1)
    with pytest.raises(ValueError, match=r"cannot take the state.*skip_on_resume=False"):
        Run(stateful_loader(rows(12), 4), stored)
    assert Run(stateful_loader(rows(12), 4), stored, skip=False).rows(3) == list(range(12))


def test_a_state_that_counts_batches_is_not_used_under_another_batch_size():
    def make(size):
        sampler = torch_data().BatchSampler(torch_data().SequentialSampler(range(12)), size, False)
        return stateful_loader(rows(12), batch_sampler=sampler)

    assert Run(make(3), stored_after(make(4), 1)[0]).rest_of_pass() == list(range(4, 12))


def test_the_loop_refuses_only_a_run_that_has_steps_left(tmp_path):
    data = batches(*[4] * 6)
    checkpoint = CheckpointFileWriter(tmp_path)(last(linear_loop(data, n_steps=2)))
    reader = CheckpointFileReader(tmp_path, LINEAR.init)
    finished = linear_loop(data[1:], reader, n_steps=2)
    assert list(finished) == []
    finished.n_steps = 3
    with pytest.raises(ValueError, match="has shrunk"):
        next(finished)
    with pytest.raises(ValueError, match="has shrunk"):
        linear_loop(data[1:], reader, n_steps=3)
    loop = linear_loop(data[1:], reader, n_steps=4, skip_on_resume=False)
    assert next(loop).data_state["n_used"] == 1
    loop.continue_from(checkpoint)
    assert next(loop).data_state["n_used"] == 1


def test_a_refused_rollback_leaves_the_loop_where_it_was():
    data = batches(*[4] * 6)
    checkpoint = last(linear_loop(data, n_steps=2))
    loop = linear_loop(data[1:], n_steps=4)
    next(loop)
    with pytest.raises(ValueError, match="has shrunk"):
        loop.continue_from(checkpoint)
    assert next(loop).data_state["n_used"] == 2
