import itertools

import jax
import pytest

from flax_extra import random


def bits(key):
    return tuple(jax.random.key_data(key).tolist())


def first(keys, n):
    return [bits(key) for key in itertools.islice(keys, n)]


def test_a_sequence_is_fixed_by_its_seed_and_never_repeats():
    keys = first(random.sequence(1), 20)
    assert keys == first(random.into_sequence(jax.random.PRNGKey(1)), 20)
    assert len({*keys, *first(random.sequence(2), 20)}) == 40


def test_each_label_has_its_own_key_whatever_the_other_labels():
    key = jax.random.key(0)
    both = random.into_collection(key, ["params", "dropout"])
    assert len({bits(key), *map(bits, both.values())}) == 3
    assert bits(both["dropout"]) == bits(random.into_collection(key, ["dropout"])["dropout"])


def test_one_string_is_not_taken_for_its_letters():
    with pytest.raises(ValueError, match="list of names"):
        random.into_collection(jax.random.key(0), "dropout")
