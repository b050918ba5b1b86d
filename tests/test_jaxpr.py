import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_extra._internal import jaxpr as _jaxpr
from tests.equations import equations

X = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32) / 2


def _grow(product, x, limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, product(c[1], x)), (0, x))[1]


def _scan(product, x):
    def step(carry, row):
        return product(carry, x) + row, (carry, row)

    return lax.scan(step, x, x, reverse=True, unroll=2)


PROGRAMS = {
    "jit": lambda product, x: jax.jit(lambda y: product(y, X))(x),
    "scan": _scan,
    "scan without inputs": lambda product, x: lax.fori_loop(0, 2, lambda _, c: product(c, c), x),
    "while": lambda product, x: _grow(product, x, 2),
    "while under vmap": lambda product, x: jax.vmap(lambda n: _grow(product, x, n))(jnp.arange(3)),
    "switch": lambda product, x: lax.switch(1, [jnp.sin, lambda y: product(y, x), jnp.cos], x),
    "platform": lambda product, x: lax.platform_dependent(
        x, tpu=jnp.sin, default=lambda y: product(y, y)
    ),
    "remat": lambda product, x: jax.checkpoint(lambda y: product(y, x))(x),
}


def doubling(eqn):
    if eqn.primitive.name != "dot_general":
        return None
    return lambda eqn, *operands: [2 * _jaxpr.bind(eqn, *operands)[0]]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_rule_reaches_inside_control_flow(name):
    found = jax.jit(lambda x: _jaxpr.rewrite(lambda: PROGRAMS[name](jnp.dot, x), doubling))(X)
    expected = jax.jit(lambda x: PROGRAMS[name](lambda a, b: 2 * jnp.dot(a, b), x))(X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_no_tracer_outlives_the_trace():
    with jax.checking_leaks():
        np.testing.assert_allclose(_jaxpr.rewrite(lambda: jnp.dot(X, X), doubling), 2 * X @ X, 1e-5)


def test_results_that_are_not_arrays_pass_through():
    found = _jaxpr.rewrite(
        lambda: {"name": "a", "n": 3, "none": None, "x": jnp.float32(2)}, doubling
    )
    assert found == {"name": "a", "n": 3, "none": None, "x": 2}
    assert isinstance(found["x"], jax.Array)


@pytest.mark.parametrize("marked", [True, False])
def test_only_a_marked_custom_vjp_is_transparent_also_under_vmap(marked):
    call = jax.custom_vjp(_jaxpr.transparent(jnp.sin) if marked else jnp.sin)
    call.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (g,))
    [eqn] = jax.make_jaxpr(jax.vmap(call))(X).eqns
    assert _jaxpr.is_opaque(eqn) != marked


@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 2), (3, 4)])
def test_canonical_convolutions_in_a_loop(rank, groups):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(2, 4, *[5] * rank)).astype(np.float32)
    kernel = rng.normal(size=(4, 4 // groups, *[2] * rank)).astype(np.float32)

    def loss(operands):
        result = lax.conv_general_dilated(*operands, [2] * rank, "SAME", feature_group_count=groups)
        return jnp.sin(result).sum()

    def step(operands, _):
        return jax.grad(loss)(operands), None

    def loop(step):
        return jax.jit(lambda *operands: lax.scan(step, operands, length=1)[0])

    canonical = loop(_jaxpr.canonical_convolutions(step))
    for found, expected in zip(canonical(image, kernel), loop(step)(image, kernel), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    space = "012"[:rank]
    labels = re.findall(r"dim_labels=([\w>-]+)", canonical.lower(image, kernel).as_text("hlo"))
    assert labels == [f"b{space}f_{space}io->b{space}f"] * 3


def test_a_function_without_convolutions_keeps_its_equations():
    def names(fn):
        return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(X))]

    def fn(x):
        return jax.nn.relu(_scan(jnp.dot, x)[0])

    assert names(_jaxpr.canonical_convolutions(fn)) == names(fn)
