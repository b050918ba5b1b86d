import dataclasses

import jax.numpy as jnp
import pytest

from flax_extra.state import Checkpoint


def test_with_metrics_adds_floats_and_leaves_the_original():
    first = Checkpoint(1, metrics={"eval": {"a": 1.0}})
    second = first.with_metrics("eval", {"b": jnp.float32(2)}).with_metrics("test", {"a": 3})
    assert second.metrics == {"eval": {"a": 1.0, "b": 2.0}, "test": {"a": 3.0}}
    assert type(second.metric("b")) is float
    assert first.metrics == {"eval": {"a": 1.0}}
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.step = 2


def test_bad_metrics_are_named():
    with pytest.raises(ValueError, match=r"eval/a must be one number, but got shape \(2,\)"):
        Checkpoint(1).with_metrics("eval", {"a": jnp.ones(2)})
    with pytest.raises(ValueError, match=r"no metric eval/los \(it has train/loss\)"):
        Checkpoint(1, metrics={"train": {"loss": 1.0}}).metric("los")
