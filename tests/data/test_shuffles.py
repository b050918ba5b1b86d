"""Loaders whose order comes from random generators, resumed where those hold other states."""

import random

import numpy as np
import pytest

from flax_extra.state import Checkpoint
from tests.data import test_cursor as loaders
from tests.data.cursors import IDS, ROWS, Run, cut
from tests.data.test_cursor import pair_of, stateful_loader, torch_data

pytestmark = loaders.pytestmark

torch = pytest.importorskip("torch")


def reseed(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def unseeded():
    order = torch.Generator()
    order.seed()
    return order


def plain(**options):
    return torch_data().DataLoader(ROWS, 4, shuffle=True, **options)


def with_generator(**options):
    return plain(generator=torch.Generator().manual_seed(random.getrandbits(30)), **options)


def weighted(kind=None):
    sampler = torch_data().WeightedRandomSampler(np.ones(12), 12, replacement=False)
    return (kind or torch_data().DataLoader)(ROWS, 4, sampler=sampler)


def endless():
    loader = plain()
    while True:
        yield from loader


def stateful(**options):
    return stateful_loader(ROWS, 4, shuffle=True, **options)


def stateful_with_generator(**options):
    return stateful(generator=torch.Generator().manual_seed(random.getrandbits(30)), **options)


def stateful_weighted():
    return weighted(stateful_loader)


class Shuffling:
    def __init__(self, shuffle):
        self._shuffle = shuffle

    def __iter__(self):
        ids = list(IDS)
        self._shuffle(ids)
        return iter(cut(4, np.array(ids)))


def by_numpy():
    return Shuffling(np.random.shuffle)


def by_python():
    return Shuffling(random.shuffle)


class OwnSampler:
    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(30))

    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


def own_sampler():
    return torch_data().DataLoader(ROWS, 4, sampler=OwnSampler())


def buffered(n_shards=3, seed=1, ids=IDS):
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": ids})
    return dataset.to_iterable_dataset(n_shards).shuffle(seed=seed, buffer_size=5)


def buffered_in_torchdata(**options):
    return stateful_loader(buffered(), 4, collate_fn=pair_of, **options)


def buffered_in_one_shard():
    return stateful_loader(buffered(1, random.getrandbits(30)), 4, collate_fn=pair_of)


class Pairs:
    def __init__(self, stream=None):
        self.dataset = (buffered() if stream is None else stream).batch(4)
        self.state_dict = self.dataset.state_dict
        self.load_state_dict = self.dataset.load_state_dict

    def __iter__(self):
        return ((batch["id"], ()) for batch in self.dataset)


def in_a_closure(stream=None):
    batches = (buffered() if stream is None else stream).batch(4)

    class Hidden:
        def __iter__(self):
            return ((batch["id"], ()) for batch in batches)

        def state_dict(self):
            return batches.state_dict()

        def load_state_dict(self, state):
            batches.load_state_dict(state)

    return Hidden()


def workers(make, **options):
    def with_workers():
        return make(num_workers=1, **options)

    name = "-".join([make.__name__, "workers", *options])
    return pytest.param(with_workers, marks=pytest.mark.slow, id=name)


SHUFFLED = [
    plain,
    with_generator,
    weighted,
    stateful,
    stateful_with_generator,
    stateful_weighted,
    by_numpy,
    by_python,
    own_sampler,
    buffered_in_torchdata,
    buffered_in_one_shard,
    Pairs,
    in_a_closure,
    workers(plain),
    workers(plain, persistent_workers=True),
    workers(with_generator, persistent_workers=True),
    workers(stateful_with_generator),
    workers(stateful, persistent_workers=True),
    workers(buffered_in_torchdata),
]


def by_hand(data, n_batches):
    rows = []
    for epoch in range(4):
        for part in data, getattr(data, "dataset", None):
            getattr(part, "set_epoch", id)(epoch)
        for inputs, _ in data:
            rows += np.asarray(inputs).astype(int).tolist()
            if len(rows) == 4 * n_batches:
                return rows
    raise AssertionError("the data is too short")


@pytest.mark.parametrize("make", [*SHUFFLED, endless])
def test_a_run_resumed_again_and_again_draws_what_a_plain_loop_does(make):
    reseed(0)
    expected = by_hand(make(), 11)
    stored, rows = None, []
    for seed, (n_batches, how) in enumerate(
        [(2, "ahead"), (1, "ahead"), (1, "last"), (2, "last"), (2, "stop"), (3, "last")]
    ):
        reseed(seed)
        run = Run(make(), stored)
        rows += run.rows(n_batches)
        run.stop.requested = how == "stop"
        stored = run.checkpoint(look_ahead=how != "last")
        assert "first batch" not in run.said
    assert rows == expected


@pytest.mark.parametrize("make", SHUFFLED[:12] + SHUFFLED[14:15])
def test_going_back_and_to_the_checkpoint_of_another_run(make):
    reseed(0)
    run, checkpoints, expected = Run(make()), {0: Checkpoint(0)}, []
    for step in range(1, 12):
        expected += run.take(1)
        checkpoints[step] = run.checkpoint()
    for step in 4, 0, 8, 1:
        run.seek(checkpoints[step])
        assert run.take(3) == expected[step : step + 3], step
    reseed(1)
    other = Run(make())
    for step in 1, 7:
        other.seek(checkpoints[step])
        assert other.take(3) == expected[step : step + 3], step


def test_an_evaluation_does_not_change_the_order_of_training():
    reseed(0)
    expected = Run(plain()).rows(6)
    reseed(0)
    run = Run(plain())
    rows = run.rows(2)
    assert sorted(Run(plain(), drops_padding=True).rest_of_pass()) == list(range(12))
    assert rows + run.rows(4) == expected


def test_a_resume_leaves_alone_the_generators_that_the_data_does_not_use():
    run = Run(by_python())
    run.take(2)
    stored = run.checkpoint()
    reseed(5)
    expected = np.random.rand(), torch.rand(1)
    reseed(5)
    Run(by_python(), stored).take(1)
    assert (np.random.rand(), torch.rand(1)) == expected


def test_a_stream_with_a_buffer_goes_on_under_skip_on_resume_false():
    run = Run(Pairs())
    run.take(1)
    assert Run(Pairs(), run.checkpoint(), skip=False).rows(2) == run.rows(2)


def test_a_stream_whose_shards_come_in_another_order_is_refused():
    ids = np.arange(48.0)
    run = Run(Pairs(buffered(24, seed=1, ids=ids)))
    run.take(1)
    stored = run.checkpoint()
    with pytest.raises(ValueError, match=r"same seed.*skip_on_resume=False"):
        Run(Pairs(buffered(24, seed=2, ids=ids)), stored)
    rows = Run(Pairs(buffered(24, seed=2, ids=ids)), stored, skip=False).rest_of_pass()
    assert sorted(rows) == list(range(48))


def test_a_restored_stream_that_hears_of_no_epoch_starts_its_next_pass_whole():
    class Named:
        def __init__(self):
            self.stream = loaders.hugging_face_stream().batch(4)
            self.state_dict = self.stream.state_dict
            self.load_state_dict = self.stream.load_state_dict

        def __iter__(self):
            return ((batch["id"], ()) for batch in self.stream)

    run = Run(Named())
    run.take(2)
    assert Run(Named(), run.checkpoint()).take(4) == run.take(4)


def test_random_augmentation_is_no_other_order():
    class Noisy:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index + np.random.default_rng().random() / 2, ()

    def make():
        return torch_data().DataLoader(Noisy(), 4, shuffle=True, generator=unseeded())

    run = Run(make())
    rows = run.rows(1)
    assert sorted(rows + Run(make(), run.checkpoint()).rows(2)) == list(range(12))


def test_reordered_shards_are_refused_though_a_mask_is_the_same_in_every_batch():
    def masked(examples):
        return pair_of(examples)[0], np.ones(len(examples))

    def make(seed):
        return torch_data().DataLoader(buffered(6, seed), 4, collate_fn=masked)

    run = Run(make(1))
    rows = run.rows(1)
    stored = run.checkpoint()
    assert sorted(rows + Run(make(1), stored).rows(2)) == list(range(12))
    with pytest.raises(ValueError, match=r"another seed.*skip_on_resume=False"):
        Run(make(2), stored)
    assert sorted(Run(make(2), stored, skip=False).rows(3)) == list(range(12))


@pytest.mark.parametrize("make", [lambda: torch_data().DataLoader, lambda: stateful_loader])
@pytest.mark.parametrize(
    ("n_rows", "n_ranks", "options"),
    [
        (7, 2, {"batch_size": 2}),
        (7, 2, {"batch_size": 3}),
        (7, 2, {"batch_size": 2, "drop_last": True}),
        (9, 4, {"batch_size": 8}),
        (8, 2, {"batch_size": 3}),
        pytest.param(7, 2, {"batch_size": 2, "num_workers": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_samplers_padding_is_trained_on_and_not_scored(make, n_rows, n_ranks, options):
    scored, trained = [], []
    for rank in range(n_ranks):
        sampler = torch_data().DistributedSampler(ROWS[:n_rows], n_ranks, rank, seed=3)
        loader = make()(ROWS[:n_rows], sampler=sampler, **options)
        scored += Run(loader, drops_padding=True).rest_of_pass()
        trained += Run(loader).rest_of_pass()
    assert sorted(scored) == list(range(n_rows))
    assert len(trained) == n_rows + -n_rows % n_ranks
