import math
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.experimental import pallas
from jax.sharding import AxisType

from flax_extra.model import RNNLM, SmallCNN
from flax_extra.optimizer import singd, static_loss_scale, value_and_grad
from flax_extra.precision import Policy, as_policy, cast
from flax_extra.training import TrainLoop, TrainTask
from tests.equations import equations, product_types, products_in
from tests.toys import batches, last, make_loop

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
FLOAT32 = {"float32"}


def operand_types(jaxpr):
    return {var.aval.dtype.name for eqn in products_in(jaxpr) for var in eqn.invars}


def test_cast_touches_only_floats():
    key = jax.random.key(0)
    tree = {"x": X, "float": 1.5, "int": np.array([257]), "key": key, "flag": True, "name": "a"}
    result = cast(tree, jnp.bfloat16)
    assert result["x"].dtype == result["float"].dtype == jnp.bfloat16
    assert all(result[name] is tree[name] for name in ("int", "key", "flag", "name"))


def test_a_policy_is_a_value():
    policy = Policy("float16")
    assert {policy, Policy(jnp.float16, "float32"), as_policy("float16")} == {policy}
    assert policy.to_compute(X).dtype == jnp.float16
    assert policy.to_master(policy.to_compute(X)).dtype == jnp.float32
    assert as_policy(None) is None


@pytest.mark.parametrize("value", ["fp16", "int32", 16, ["float16"]])
def test_what_is_not_a_floating_type_is_refused(value):
    with pytest.raises(ValueError, match=r"precision must be.*'bfloat16'"):
        as_policy(value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (SmallCNN(), np.zeros((2, 28, 28, 1), np.float32)),
        (RNNLM(11, 8), np.zeros((2, 5), np.int32)),
        (nn.RNN(nn.OptimizedLSTMCell(4)), X[None]),
        (nn.remat(nn.MultiHeadDotProductAttention)(2), X[None]),
    ],
    ids=["cnn", "rnnlm", "lstm", "attention"],
)
def test_every_product_is_narrow_and_every_result_wide(model, inputs, dtype):
    variables = jax.eval_shape(model.init, jax.random.key(0), inputs)
    apply = Policy(dtype).autocast(model.apply)
    jaxpr = jax.make_jaxpr(jax.value_and_grad(lambda v: apply(v, inputs).sum()))(variables)
    assert operand_types(jaxpr) == {dtype}
    assert {aval.dtype.name for aval in jaxpr.out_avals} == {"float32"}


def test_batch_statistics_are_never_rounded():
    model = nn.BatchNorm(momentum=0.999)
    options = {"use_running_average": False, "mutable": ["batch_stats"]}
    variables = model.init(jax.random.key(0), X, use_running_average=False)
    _, found = Policy("bfloat16").autocast(model.apply)(variables, X, **options)
    jax.tree.map(np.testing.assert_array_equal, found, model.apply(variables, X, **options)[1])


def test_the_product_is_of_rounded_operands_and_integers_stay_exact():
    def apply(x, counts):
        return x @ x, counts @ counts

    x = jnp.full((2, 2), 2049.0)  # It is 2,048 in float16.
    floats, integers = Policy("float16").autocast(apply)(x, jnp.array([257, 1]))
    np.testing.assert_array_equal(floats, np.full((2, 2), 2 * 2048**2, np.float32))
    assert integers == 257**2 + 1


def test_a_product_that_names_no_result_type_gives_it_in_half_precision():
    mixed = Policy("float16").autocast(lax.dot)
    half = X.astype(np.float16)
    np.testing.assert_array_equal(mixed(X, X), half @ half)
    assert product_types(jax.make_jaxpr(mixed)(X, X)) == {"float16"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_spelling_of_a_product_gives_the_same_bits(dtype):
    imported = jnp.matmul
    names = dict(vars(jnp))

    def spellings(a):
        assert all(vars(jnp)[name] is value for name, value in names.items())
        functions = [imported, jnp.matmul, jnp.dot, partial(jnp.tensordot, axes=1)]
        functions.append(partial(jnp.einsum, "ij,jk"))
        return [a @ a, a.dot(a), *(function(a, a) for function in functions)]

    first, *others = jax.jit(Policy(dtype).autocast(spellings))(X)
    for other in others:
        np.testing.assert_array_equal(other, first)
    rounded = X.astype(dtype).astype(np.float64)
    np.testing.assert_allclose(first, rounded @ rounded, rtol=1e-5)


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_custom_derivative_keeps_its_rule_and_is_narrowed(kind):
    product = getattr(jax, kind)(lambda x, w, index: x @ w)
    if kind == "custom_jvp":
        product.defjvp(lambda args, dots: (product(*args), 3 * args[0] @ dots[1]))
    else:
        product.defvjp(
            lambda *args: (product(*args), args[0]), lambda x, g: (None, 3 * x.T @ g, None)
        )
    x = jnp.arange(16.0).reshape(4, 4)
    gradient = jax.grad(Policy("bfloat16").autocast(lambda w: product(x, w, jnp.int32(1)).sum()))
    assert operand_types(jax.make_jaxpr(gradient)(X)) == {"bfloat16"}
    np.testing.assert_array_equal(jax.jit(gradient)(X), 3 * x.T @ np.ones((4, 4)))


def test_a_product_can_be_transposed_and_differentiated_twice():
    x = jnp.arange(16.0).reshape(4, 4) % 3

    @jax.custom_jvp
    def square(a):
        return a @ a

    square.defjvps(lambda dot, _, a: dot @ a + a @ dot)
    for transform in (
        lambda cast: jax.linear_transpose(cast(lambda a: a @ x), x),
        lambda cast: jax.hessian(cast(lambda a: (a @ a).sum())),
        lambda cast: jax.hessian(cast(lambda a: square(a).sum())),
    ):
        found = jax.jit(transform(Policy("bfloat16").autocast))(x)
        np.testing.assert_array_equal(found, jax.jit(transform(lambda fn: fn))(x))


def types_under(dtype, fn, *args):
    return operand_types(jax.make_jaxpr(Policy(dtype).autocast(fn))(*args))


POSITIONS, RATES = jnp.arange(2048.0), 1e4 ** -jnp.linspace(0, 1, 8)
OUTER_PRODUCTS = {
    "einsum": lambda p, r: jnp.einsum("i,j->ij", p, r),
    "integer positions": lambda p, r: jnp.einsum("...,j->...j", p.astype(int), r),
    "matmul": lambda p, r: p[:, None] @ r[None, :],
    "batched": lambda p, r: (r[None, :, None] @ p[None, None, :])[0].T,
    "tensordot": lambda p, r: jnp.tensordot(p, r, 0),
    "vmap": lambda p, r: jax.vmap(jnp.dot, (0, None))(p, r),
    "dense": lambda p, r: nn.Dense(8, False).apply({"params": {"kernel": r[None]}}, p[:, None]),
    "conv": lambda p, r: lax.conv(p[None, None], r[:, None, None], (1,), "VALID")[0].T,
}


@pytest.mark.parametrize("name", OUTER_PRODUCTS)
def test_a_product_that_sums_nothing_is_exact(name):
    found = jax.jit(Policy("bfloat16").autocast(OUTER_PRODUCTS[name]))(POSITIONS, RATES)
    np.testing.assert_allclose(found, np.outer(POSITIONS, RATES), rtol=1e-6)


@pytest.mark.parametrize("ambient", [None, "highest"])
def test_an_explicit_precision_is_told_from_the_global_default(ambient):
    def in_context(a):
        with jax.default_matmul_precision("highest"):
            return a @ a

    def precision_of(fn):
        jaxpr = jax.make_jaxpr(fn)(X)
        return [e.params["precision"] for e in equations(jaxpr) if "precision" in e.params]

    with jax.default_matmul_precision(ambient):
        for precision in ("highest", "high", lax.DotAlgorithmPreset.F32_F32_F32):
            assert types_under("float16", partial(jnp.dot, precision=precision), X, X) == FLOAT32
        assert types_under("float16", in_context, X) == FLOAT32
        assert types_under("float16", lambda a: jnp.dot(a, a, precision="default"), X) == {
            "float16"
        }
        assert types_under("float16", lambda a: a @ a, X) == {"float16"}
        opted_out = Policy("float16").autocast(Policy("float32").autocast(lambda a: a @ a))
        assert precision_of(opted_out) == precision_of(lambda a: a @ a)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32),
        lambda a, b: a.dot(b, preferred_element_type="float32"),
        partial(jnp.einsum, "ij,jk", preferred_element_type=jnp.float32),
        jax.jit(partial(lax.dot, preferred_element_type=jnp.float32)),
    ],
)
def test_a_preferred_element_type_is_the_type_of_the_result(product):
    a = jnp.array([[300.0, 4097.0], [1, 2]])
    rounded = np.asarray(a).astype(np.float16).astype(np.float32)
    mixed = Policy("float16").autocast(product)
    np.testing.assert_array_equal(mixed(a, a), rounded @ rounded)  # Beyond float16's range.
    for argnums in ((0,), (1,), (0, 1)):
        gradient = jax.grad(lambda a, b: mixed(a, b).sum(), argnums)
        products = products_in(jax.make_jaxpr(gradient)(X, X))
        assert len(products) == 1 + len(argnums)
        assert {var.aval.dtype.name for eqn in products for var in eqn.invars} == {"float16"}
    expected = jax.grad(lambda a, b: (a @ b).sum(), (0, 1))(X, X)
    np.testing.assert_allclose(gradient(X, X), expected, atol=4e-3)


def test_attention_keeps_its_logits_in_float32():
    q = jnp.full((1, 2, 1, 8), 100.0)
    mixed = Policy("float16").autocast(jax.nn.dot_product_attention)
    np.testing.assert_allclose(jax.jit(mixed)(q, q, q), q)


def test_a_result_does_not_depend_on_what_was_traced_before():
    from jax._src.nn import functions

    product, attention = jax.jit(lambda a: jnp.dot(a, a)), functions.cudnn_dot_product_attention
    product(X)
    assert types_under("bfloat16", product, X) == {"bfloat16"}
    with pytest.raises(ZeroDivisionError):
        Policy("bfloat16").autocast(lambda: 1 / 0)()
    assert functions.cudnn_dot_product_attention is attention


def _with_custom_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(partial(jax.vjp, fn), lambda pull_back, g: pull_back(g))
    return custom


@pytest.mark.parametrize(
    ("outer", "inner"), [("bfloat16", "float32"), ("bfloat16", "float16"), ("float32", "float16")]
)
@pytest.mark.parametrize(
    "around",
    [
        lambda fn: fn,
        jax.jit,
        jax.checkpoint,
        _with_custom_vjp,
        lambda fn: lambda a: jax.vmap(fn)(a[None])[0],
        lambda fn: lambda a: lax.scan(lambda c, _: (fn(c), None), a, length=2)[0],
    ],
)
def test_the_innermost_policy_decides(around, outer, inner):
    block = around(Policy(inner).autocast(around(lambda a: a @ a)))
    assert types_under(outer, block, X) == {inner}
    gradient = jax.grad(Policy(outer).autocast(lambda a: block(a).sum()))
    assert operand_types(jax.make_jaxpr(gradient)(X)) == {inner}

    def beside(a):
        with jax.named_scope("autocast"):
            return block(a) @ a

    assert types_under(outer, beside, X) == {inner, outer}


def test_a_block_that_opts_out_may_create_and_update_variables():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "balance", x.mean())
            return nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Policy("float32").autocast(Block())(x)

    variables = jax.jit(Model().init)(jax.random.key(0), X)
    apply = partial(Model().apply, mutable=True)
    found, expected = (jax.jit(f)(variables, X) for f in (Policy("float16").autocast(apply), apply))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_quantised_product_is_left_alone():
    a = jnp.full((2, 2), 448, jnp.float8_e4m3fn)
    mixed = Policy("float16").autocast(partial(lax.dot, preferred_element_type=jnp.float32))
    assert mixed(a, a)[0, 0] == 2 * 448**2


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_fused_attention_gets_half_precision_operands(dtype, name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)

    @jax.jit
    def attend(q, bias):
        return jax.nn.dot_product_attention(q, q, q, bias, bias > 0, implementation="cudnn")

    shapes = jnp.ones((2, 16, 2, 8)), jnp.ones((2, 2, 16, 16))
    mixed = Policy(dtype).autocast(lambda *args: attend(*args).sum())
    step = jax.jit(jax.value_and_grad(mixed, (0, 1))).trace(*shapes)
    fused = [e for e in equations(step.jaxpr) if e.primitive.name.startswith("dot_product_att")]
    assert [[var.aval.dtype for var in eqn.invars[:4]] for eqn in fused] == [[dtype] * 4] * 2
    assert {aval.dtype.name for aval in step.jaxpr.out_avals} == FLOAT32
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if re.search("fmha|CustomSPMDPartitioning", line)]
    assert len(calls) == 2
    assert all(f"tensor<2x16x2x8x{name}>" in call and "2x16x2x8xf32" not in call for call in calls)


def test_a_model_with_fused_attention_is_initialised_by_the_loop(monkeypatch):
    from jax._src.nn import functions

    def stand_in(query, key, value, *_, **__):  # cuDNN's own cannot run on a CPU.
        seen.append({query.dtype.name, key.dtype.name, value.dtype.name})
        return value

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            q = nn.Dense(2)(x)[:, None, None]
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")[:, 0, 0]

    seen = []
    monkeypatch.setattr(functions, "cudnn_dot_product_attention", stand_in)
    last(make_loop(Model(), batches(4), task={"precision": "bfloat16"}))
    assert seen == [{"bfloat16"}] * len(seen)
    assert len(seen) >= 2


@pytest.mark.parametrize("stored", ["bfloat16", "int8"])
def test_a_frozen_weight_gets_no_float32_copy(stored):
    def apply(x, kernel, table):
        x = nn.Dense(5, use_bias=False).apply({"params": {"kernel": kernel}}, x)
        return nn.Embed(7, 5).apply({"params": {"embedding": table}}, x, method="attend").sum()

    weights = [jnp.arange(math.prod(s)).reshape(s).astype(stored) for s in ((4, 5), (7, 5))]
    gradient = jax.grad(Policy("bfloat16").autocast(jax.checkpoint(apply)))
    avals = [v.aval for e in equations(jax.make_jaxpr(gradient)(X, *weights)) for v in e.outvars]
    assert {aval.dtype.name for aval in avals if aval.size == 35} == {"bfloat16"}
    # The activations have the kernel's shape, so one row of them is traced.
    avals = [v.aval for e in equations(jax.make_jaxpr(gradient)(X[0], *weights)) for v in e.outvars]
    assert not [aval for aval in avals if aval.size == 20 and aval.dtype == jnp.float32]
    np.testing.assert_array_equal(gradient(X, *weights), gradient(X, *map(jnp.float32, weights)))


def test_a_float32_copy_that_something_else_reads_is_kept():
    def apply(x, counts):
        wide = counts.astype(jnp.float32)
        return x @ wide, wide + 1

    assert Policy("bfloat16").autocast(apply)(X, jnp.full(4, 257, jnp.int16))[1][0] == 258


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", ["whole", "unchecked", "nested", "constraint", "explicit"])
def test_products_on_a_mesh(kind):
    def local(a, b):
        return lax.psum(a @ b, "model")

    specs = {"in_specs": (P("data", "model"), P("model")), "out_specs": P("data")}
    inner = jax.shard_map(
        local, in_specs=(P(None, "model"), P("model")), out_specs=P(), axis_names={"model"}
    )
    product = {
        "whole": jax.shard_map(local, **specs),
        "unchecked": jax.shard_map(local, **specs, check_vma=False),
        "nested": jax.shard_map(
            inner, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
        ),
        "constraint": lambda a, b: a @ lax.with_sharding_constraint(b, P(None, "model")),
        "explicit": lambda a, b: jnp.dot(a, jax.reshard(b, P("model")), out_sharding=P("data")),
    }[kind]
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    a = np.arange(16.0, dtype=np.float32).reshape(4, 4) % 5
    expected = jax.value_and_grad(lambda a, b: (a @ b).sum(), (0, 1))(a, a.T)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        mixed = Policy("bfloat16").autocast(product)
        step = jax.jit(jax.value_and_grad(lambda a, b: mixed(a, b).sum(), (0, 1)))
        if kind == "nested":  # JAX 0.10 cannot lower its gradient, even without autocast.
            step, expected = jax.jit(mixed), a @ a.T
        assert operand_types(step.trace(a, a.T).jaxpr) == {"bfloat16"}
        jax.tree.map(np.testing.assert_array_equal, step(a, a.T), expected)


def test_a_pallas_kernel_keeps_its_types_and_its_derivative():
    def kernel(a, b, result):
        result[...] = jnp.dot(a[...], b[...])

    multiply = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    square = jax.custom_vjp(lambda a: multiply(a, a))
    square.defvjp(lambda a: (square(a), a), lambda a, g: (multiply(g, a.T) + multiply(a.T, g),))
    found = jax.jit(jax.value_and_grad(Policy("bfloat16").autocast(lambda a: square(a).sum())))(X)
    expected = jax.value_and_grad(lambda a: (a @ a).sum())(X)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), found, expected)


def test_singd_finds_a_kernel_whose_product_names_its_result_type():
    def updates(**options):
        def loss(params):
            return (jnp.dot(X, params["kernel"], **options) ** 2).mean()

        params, optimizer = {"kernel": jnp.asarray(X)}, singd(0.1, update_every=1, lr_cov=0.1)
        state = optimizer.init(params)
        _, grads, curvature = value_and_grad(Policy("bfloat16").autocast(loss), state)(params)
        return optimizer.update(grads, state, params, curvature=curvature)[0]["kernel"]

    found = jax.jit(partial(updates, preferred_element_type=jnp.float32))()
    np.testing.assert_allclose(found, jax.jit(updates)(), atol=2**-7 * abs(found).max())


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        attended = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x = x + nn.Dropout(0.1, deterministic=False)(attended)
        return x + nn.Dense(16)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x)))), None


class Blocks(nn.Module):
    is_scanned: bool

    @nn.compact
    def __call__(self, x):
        if not self.is_scanned:
            return Block()(Block()(x)[0])[0]
        split = {"params": True, "dropout": True}
        return nn.scan(Block, variable_axes={"params": 0}, split_rngs=split, length=2)()(x)[0]


@pytest.mark.parametrize("is_scanned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_half_precision_saves_half_the_activations_for_the_same_gradient(is_scanned):
    model, key = Blocks(is_scanned), jax.random.key(0)
    x = jax.random.normal(key, (16, 16, 16))
    variables = jax.jit(model.init)(key, x)

    def saved_bytes_and_gradient(apply):
        def loss(variables):
            return jnp.mean(apply(variables, x, rngs={"dropout": key}) ** 2)

        saved = jax.tree.leaves(jax.eval_shape(lambda v: jax.vjp(loss, v)[1], variables))
        grads = jax.tree.leaves(jax.jit(jax.grad(loss))(variables))
        return sum(a.size * a.dtype.itemsize for a in saved), np.concatenate(grads, axis=None)

    wide_bytes, exact = saved_bytes_and_gradient(model.apply)
    half_bytes, rounded = saved_bytes_and_gradient(Policy("bfloat16").autocast(model.apply))
    assert half_bytes < 0.55 * wide_bytes
    assert np.linalg.norm(rounded - exact) < 2**-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("reduce", [jnp.max, jnp.min])
def test_the_gradient_gets_through_an_extreme_between_two_products(reduce, precision):
    model = nn.Sequential([nn.Conv(4, (3,)), partial(reduce, axis=1), nn.Dense(1)])
    x = np.random.default_rng(0).normal(size=(512, 4, 3)).astype(np.float32)
    variables = model.init(jax.random.key(0), x)

    def loss(outputs, targets):
        return jnp.mean((outputs - targets) ** 2)

    y = x.max((1, 2))[:, None]
    grads = jax.grad(lambda v: loss(model.apply(v, x), y))(variables)
    optimizer = static_loss_scale(optax.sgd(1.0), 128.0)
    task = TrainTask(model.apply, optimizer, loss, [(x, y)], precision=precision)
    stepped = next(TrainLoop(variables, task, 0, devices=1, stdout=False)).variables
    start, end, expected = (v["params"]["layers_0"]["kernel"] for v in (variables, stepped, grads))
    assert np.linalg.norm(start - end - expected) < 0.05 * np.linalg.norm(expected)


def test_an_effect_between_two_products_happens_once():
    calls = []

    def apply(w, x):
        hidden = jnp.tanh(x @ w)
        jax.debug.callback(lambda _: calls.append(1), hidden)
        return (jnp.tanh(hidden) @ w).sum()

    jax.grad(Policy("bfloat16").autocast(apply))(jnp.eye(2), jnp.ones((3, 2)))
    jax.effects_barrier()
    assert calls == [1]
