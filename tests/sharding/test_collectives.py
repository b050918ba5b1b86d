"""Under "fsdp" the devices exchange weights and gradients, and no activations."""

import jax
import numpy as np
import pytest

from benchmarks.collectives import by_hand, ours, shapes_of
from flax_extra.model import GPT2


@pytest.mark.slow
@pytest.mark.devices(4)
def test_the_collectives_carry_what_a_step_by_hand_does_at_any_batch_size():
    model = GPT2(vocab_size=101, d_model=32, n_layers=1, n_heads=2, max_length=16)
    tokens = np.zeros((8, 16), np.int32)
    weights = sum(4 * leaf.size for leaf in jax.tree.leaves(shapes_of(model, tokens)))
    expected = by_hand(model, tokens)
    assert weights < expected < 3 * weights  # A gather of the weights, and a sum of gradients.
    for n_rows in (256, 30):
        assert weights < ours(model, np.zeros((n_rows, 16), np.int32)) <= 1.1 * expected
