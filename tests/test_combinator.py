from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st

from flax_extra import combinator as cb


def double(a):
    return 2 * a


def minus(a, b, unused=0):
    return a - b


def split(a):
    return a // 2, a % 2


@pytest.mark.parametrize(
    ("combinator", "expected"),
    [
        (cb.serial(), (12, 3, 2)),
        (cb.serial(double, minus), (21, 2)),
        (cb.serial(minus, split), (4, 1, 2)),
        (cb.serial(lambda: 7), (7, 12, 3, 2)),
        (cb.serial(lambda *values: len(values)), (1, 3, 2)),
        (cb.serial([double, [double]], cb.add), (51, 2)),
        (cb.serial(jnp.add), (15, 2)),
        (cb.parallel(minus, double), (9, 4)),
        (cb.parallel(None, cb.serial(split, minus, minus)), (12, -2)),
        (cb.branch(double, minus, []), (24, 9, 12, 2)),
        (cb.residual(double, double), (60, 3, 2)),
        (cb.residual(minus, shortcut=double), (33, 2)),
        (cb.select([2, 0]), (2, 12)),
        (cb.select([0], n_in=2), (12, 2)),
        (cb.dup(2), (12, 3, 12, 3, 2)),
        (cb.drop(2), 2),
        (cb.drop(3), ()),
        (cb.identity(), (12, 3, 2)),
        (cb.fold(minus, 3), 7),
        (cb.add(3), 17),
        (cb.sub(), (9, 2)),
        (cb.mul(), (36, 2)),
        (cb.div(3), 2.0),
    ],
)
def test_effect_on_a_stack(combinator, expected):
    assert combinator(12, 3, 2) == expected


def test_concatenate():
    a, b = np.zeros((1, 2)), np.ones((1, 2))
    assert cb.concatenate()(a, b).tolist() == [[0, 0, 1, 1]]
    assert cb.concatenate(axis=0)(a, b).tolist() == [[0, 0], [1, 1]]


def test_only_a_plain_tuple_pushes_several():
    pair = namedtuple("Pair", "a b")(1, 2)
    assert cb.serial(lambda _: pair, len)(0) == 2
    assert cb.serial(lambda _: [1, 2], len)(0) == 2
    assert cb.serial(cb.serial(cb.identity(), print), len)((1, 2, 3)) == 3


PARTS = st.recursive(
    st.sampled_from([double, minus, split, cb.dup(), cb.drop(), cb.select([1, 0]), cb.add()]),
    lambda parts: st.builds(
        lambda compose, some: compose(*some),
        st.sampled_from([cb.serial, cb.parallel, cb.branch]),
        st.lists(parts, min_size=1, max_size=3),
    ),
    max_leaves=5,
)
STACKS = st.lists(st.integers(-99, 99), min_size=40, max_size=40)


@given(PARTS, PARTS, PARTS, STACKS)
def test_composition_is_associative(f, g, h, stack):
    for compose in (cb.serial, cb.parallel, cb.branch):
        flat = compose(f, g, h)(*stack)
        assert compose(compose(f, g), h)(*stack) == flat == compose(f, compose(g, h))(*stack)


@given(PARTS, PARTS, STACKS)
def test_laws_of_serial(f, g, stack):
    alone = cb.serial(f)(*stack)
    assert cb.serial(f, g)(*stack) == cb.serial(g)(*alone)
    assert cb.serial(cb.identity(), f, cb.dup(), cb.drop())(*stack) == alone
    assert cb.parallel(None, f)(7, *stack) == (7, *alone)
    assert cb.branch(None, f)(*stack) == cb.serial(cb.dup(), cb.parallel(None, f))(*stack)


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        return cb.serial(cb.residual(nn.Dense(3, name="a"), nn.relu), nn.Dense(1, name="b"))(x)


class WithSetup(nn.Module):
    def setup(self):
        self.net = cb.serial(cb.residual(nn.Dense(3), nn.relu), nn.Dense(1))

    def __call__(self, x):
        return self.net(x)


@pytest.mark.parametrize("model", [Compact(), WithSetup()])
def test_linen_modules_under_jit(model):
    x = np.arange(6.0).reshape(2, 3)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    a, b = (np.asarray(layer["kernel"]) for _, layer in sorted(variables["params"].items()))
    expected = (x + np.maximum(x @ a, 0)) @ b
    np.testing.assert_allclose(jax.jit(model.apply)(variables, x), expected, rtol=1e-5)


class Closing:
    def __init__(self, log, fails=False):
        self.log, self.fails = log, fails

    def __call__(self, value):
        return value

    def close(self):
        self.log.append("closed")
        if self.fails:
            raise OSError("disk full")


class Managed(Closing):
    def __enter__(self):
        self.log.append("entered")

    def __exit__(self, kind, *_):
        self.log.append(kind)


def test_stages_are_entered_and_left_once_also_when_nested():
    log = []
    managed = Managed(log)
    with pytest.raises(KeyError), cb.serial(managed, cb.serial(Closing(log), managed), print):
        raise KeyError
    assert log == ["entered", "closed", KeyError]


def test_a_stage_that_fails_to_close_keeps_no_other_open():
    log = []
    with pytest.raises(OSError, match="disk full"):
        cb.serial(Closing(log), Closing(log, fails=True), Closing(log)).close()
    assert log == ["closed"] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cb.serial(double, minus)(1), "minus needs 2 values but the stack has 1"),
        (lambda: cb.parallel(double, double)(1), "double needs 1 value but the stack has 0"),
        (lambda: cb.add(3)(1, 2), "add needs 3 values"),
        (lambda: cb.select([2], n_in=2), "n_in of at least 3"),
        (lambda: cb.select([-1]), "index of select"),
        (lambda: cb.add(0), "n_in of add"),
        (lambda: cb.serial(3), "but got 3"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
