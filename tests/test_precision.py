import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.model import RNNLM, SmallCNN
from flax_extra.precision import Policy, as_policy, cast
from tests.equations import product_types

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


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
    assert product_types(jaxpr) == {dtype}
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

    floats, integers = Policy("float16").autocast(apply)(jnp.asarray(X), jnp.array([257, 1]))
    half = X.astype(np.float16)
    np.testing.assert_array_equal(floats, half @ half)
    assert integers == 257**2 + 1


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
    assert product_types(jax.make_jaxpr(gradient)(X)) == {"bfloat16"}
    np.testing.assert_array_equal(jax.jit(gradient)(X), 3 * x.T @ np.ones((4, 4)))
