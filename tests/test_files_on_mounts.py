"""Files that the library replaces whole, on mounted buckets and NFS, with kills."""

import dataclasses
import os

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra._internal.files import whole_copy, write_whole
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.model import GPT2, load_gpt2
from flax_extra.weights import load_weights, save_weights
from tests.cross_validation.models import blobs
from tests.mounts import KINDS, killed_at_every_change, mounted
from tests.toys import KEY, assert_same

LEARNER = Learner(nn.Dense(3), optax.sgd(0.1), n_epochs=1)


def content(path):
    copy = whole_copy(path)
    return copy and copy.read_bytes()


@pytest.mark.parametrize("old", [None, b"old"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_leaves_the_old_content_or_the_new(tmp_path, kind, old):
    folder = tmp_path / "mount"
    path = folder / "run" / "file"
    if old:
        write_whole(path, old)
    seen = []
    for _ in killed_at_every_change(folder, kind, lambda: write_whole(path, b"new")):
        seen.append(content(path))
        write_whole(path, b"next")
        assert path.read_bytes() == content(path) == b"next"
    assert seen == [old] * seen.count(old) + [b"new"] * seen.count(b"new")
    assert (seen[0], seen[-1]) == (old, b"new")
    assert os.listdir(path.parent) == ["file"]


def test_a_second_kill_does_not_lose_what_the_first_left(tmp_path):
    path = tmp_path / "mount" / "file"
    for moment in range(20):
        write_whole(path, b"first")
        with mounted(path.parent, "mountpoint") as mount:
            mount.kill_at = moment
            write_whole(path, b"second")
        if not path.exists():
            break
    assert (path.exists(), content(path)) == (False, b"second")
    kills = killed_at_every_change(path.parent, "mountpoint", lambda: write_whole(path, b"third"))
    assert {content(path) for _ in kills} == {b"second", b"third"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_leaves_the_old_weights_or_the_new(tmp_path, kind):
    pytest.importorskip("safetensors")
    file = tmp_path / "mount" / "weights.safetensors"
    save_weights(file, {"w": np.int8([1])})
    seen = []
    for _ in killed_at_every_change(
        file.parent, kind, lambda: save_weights(file, {"w": np.int8([2])})
    ):
        seen += [load_weights(path)["w"].item() for path in (file, file.parent)]
    assert seen == sorted(seen)
    assert set(seen) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_export_can_be_made_again(tmp_path, kind):
    pytest.importorskip("safetensors")
    folder = tmp_path / "mount"
    model = GPT2(vocab_size=5, d_model=4, n_layers=1, n_heads=1, max_length=2)
    old = jax.jit(model.init)(KEY, np.zeros((1, 1), np.int32))
    new = jax.tree.map(lambda weights: np.asarray(weights) + 1, old)
    model.export(folder, old)
    for _ in killed_at_every_change(folder, kind, lambda: model.export(folder, new), stride=5):
        model.export(folder, new)
        assert_same(load_gpt2(folder)[1], new)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_cross_validation_goes_on(tmp_path, kind):
    def run():
        trained = set()
        learner = dataclasses.replace(LEARNER, on_step=lambda event: trained.add(event.fold))
        return cross_validate(learner, *blobs(), 2, output_dir=folder).probabilities, trained

    folder = tmp_path / "undisturbed"
    expected, _ = run()
    folder = tmp_path / "mount"
    n_trained = []
    for _ in killed_at_every_change(folder, kind, run, stride=5):
        probabilities, trained = run()
        np.testing.assert_array_equal(probabilities, expected)
        n_trained.append(len(trained))
    assert n_trained == sorted(n_trained, reverse=True)
    assert (n_trained[0], n_trained[-1]) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_leaves_a_fitted_learner(tmp_path, kind):
    x, y = blobs()
    folder = tmp_path / "mount"
    fitted = LEARNER.fit(x, y)
    fitted.save(folder)
    for _ in killed_at_every_change(folder, kind, lambda: fitted.save(folder), stride=2):
        assert_same(LEARNER.load(folder).variables, fitted.variables)
