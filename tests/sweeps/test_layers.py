"""Every layer of Linen and of NNX, in the loop and in the step that Flax's own guides write."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.nnx import adapt
from tests.toys import KEY, assert_close, last, make_loop, mse

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(SelfAttention|Fp8DotGeneralOp).*:DeprecationWarning"),
]

# Three batches of 2 sequences, each of 3 positions with 4 features.
DATA = [tuple(pair) for pair in np.random.default_rng(0).normal(size=(3, 2, 2, 3, 4)).astype("f")]
# The decay would show in anything that is wrongly taken for a parameter.
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))
SCALES = "_overwrite_with_gradient"


def tokens(x):
    return (x[..., 0] > 0).astype(int)


def fp8(name):
    return lambda x, train: nn.Dense(4, dot_general_cls=getattr(nn, name))(x)


def recurrent(cell):
    return lambda x, train: nn.RNN(cell(4))(x)


def plain(layer, *args, **options):
    return lambda x, train: layer(*args, **options)(x)


# Dropout drops everything, so that its mode shows whichever random keys it gets.
LINEN = {
    "BatchNorm": lambda x, train: nn.BatchNorm(not train, momentum=0.5)(x),
    "Bidirectional": lambda x, train: nn.Bidirectional(
        nn.RNN(nn.SimpleCell(2)), nn.RNN(nn.SimpleCell(2))
    )(x),
    "Conv": plain(nn.Conv, 4, (2,)),
    "ConvLSTMCell": lambda x, train: nn.RNN(nn.ConvLSTMCell(1, (2,)))(x[..., None])[..., 0],
    "ConvLocal": plain(nn.ConvLocal, 4, (2,)),
    "ConvTranspose": plain(nn.ConvTranspose, 4, (2,)),
    "Dense": plain(nn.Dense, 4),
    "DenseGeneral": plain(nn.DenseGeneral, (3, 4), (1, 2)),
    "Dropout": lambda x, train: nn.Dropout(1.0, deterministic=not train)(x),
    "Einsum": plain(nn.Einsum, (4, 4), "bti,io->bto"),
    "Embed": lambda x, train: nn.Embed(2, 4)(tokens(x)),
    "Fp8DirectDotGeneralOp": fp8("Fp8DirectDotGeneralOp"),
    "Fp8DotGeneral": fp8("Fp8DotGeneral"),
    "Fp8DotGeneralOp": fp8("Fp8DotGeneralOp"),
    "Fp8Einsum": lambda x, train: nn.Fp8Einsum()("bti,io->bto", x, x[0].T @ x[0]),
    "GRUCell": recurrent(nn.GRUCell),
    "GroupNorm": plain(nn.GroupNorm, 2),
    "InstanceNorm": plain(nn.InstanceNorm),
    "LSTMCell": recurrent(nn.LSTMCell),
    "LayerNorm": plain(nn.LayerNorm),
    "MGUCell": recurrent(nn.MGUCell),
    "MultiHeadAttention": plain(nn.MultiHeadAttention, 2),
    "MultiHeadDotProductAttention": lambda x, train: nn.MultiHeadDotProductAttention(
        2, normalize_qk=True
    )(x, sow_weights=True),
    "NANOOFp8DotGeneralOp": fp8("NANOOFp8DotGeneralOp"),
    "OptimizedLSTMCell": recurrent(nn.OptimizedLSTMCell),
    "PReLU": plain(nn.PReLU),
    "RMSNorm": plain(nn.RMSNorm),
    "RNN": lambda x, train: nn.RNN(nn.SimpleCell(4), reverse=True)(x, seq_lengths=jnp.arange(2, 4)),
    "SelfAttention": plain(nn.SelfAttention, 2),
    "Sequential": lambda x, train: nn.Sequential([nn.Dense(2), nn.tanh, nn.Dense(4)])(x),
    "SimpleCell": recurrent(nn.SimpleCell),
    "SpectralNorm": lambda x, train: nn.SpectralNorm(nn.Dense(4))(x, update_stats=train),
    "WeightNorm": lambda x, train: nn.WeightNorm(nn.Dense(4))(x),
}


class LinenNet(nn.Module):
    layer: Callable

    @nn.compact
    def __call__(self, x, train=True):
        x = x * self.param("gain", nn.initializers.ones, 4)
        return x + self.layer(x, train)


def made(layer, *args, **options):
    return lambda rngs: layer(*args, **options, rngs=rngs)


def unrolled(cell):
    return lambda rngs: nnx.RNN(cell(4, 4, rngs=rngs))


linear = made(nnx.Linear, 4, 4)
NNX = {
    "BatchNorm": made(nnx.BatchNorm, 4, momentum=0.5),
    "Bidirectional": lambda rngs: nnx.Bidirectional(
        nnx.RNN(nnx.SimpleCell(4, 2, rngs=rngs)), nnx.RNN(nnx.SimpleCell(4, 2, rngs=rngs))
    ),
    "Conv": made(nnx.Conv, 4, 4, (2,)),
    "ConvTranspose": made(nnx.ConvTranspose, 4, 4, (2,)),
    "Dict": lambda rngs: nnx.Dict(only=linear(rngs)),
    "Dropout": made(nnx.Dropout, 1.0),
    "Einsum": made(nnx.Einsum, "bti,io->bto", (4, 4), (4,)),
    "Embed": made(nnx.Embed, 2, 4),
    "GRUCell": unrolled(nnx.GRUCell),
    "GroupNorm": made(nnx.GroupNorm, 4, 2),
    "InstanceNorm": made(nnx.InstanceNorm, 4),
    "LSTMCell": unrolled(nnx.LSTMCell),
    "LayerNorm": made(nnx.LayerNorm, 4),
    "Linear": linear,
    "LinearGeneral": made(nnx.LinearGeneral, (3, 4), (3, 4), axis=(1, 2)),
    "List": lambda rngs: nnx.List([linear(rngs)]),
    "LoRA": lambda rngs: nnx.LoRA(4, 2, 4, base_module=linear(rngs), rngs=rngs),
    "LoRALinear": made(nnx.LoRALinear, 4, 4, lora_rank=2),
    "MultiHeadAttention": made(nnx.MultiHeadAttention, 2, 4, decode=False),
    "OptimizedLSTMCell": unrolled(nnx.OptimizedLSTMCell),
    "PReLU": lambda rngs: nnx.PReLU(),
    "RMSNorm": made(nnx.RMSNorm, 4),
    "RNN": lambda rngs: nnx.RNN(nnx.SimpleCell(4, 4, rngs=rngs), reverse=True, rngs=rngs),
    "RoPE": lambda rngs: nnx.RoPE(),
    "Sequential": lambda rngs: nnx.Sequential(linear(rngs), nnx.tanh, linear(rngs)),
    "SimpleCell": unrolled(nnx.SimpleCell),
    "SpectralNorm": lambda rngs: nnx.SpectralNorm(linear(rngs), rngs=rngs),
    "WeightNorm": lambda rngs: nnx.WeightNorm(linear(rngs), rngs=rngs),
}
NNX_CALLS = {
    "Dict": lambda layers, x: layers["only"](x),
    "Embed": lambda layer, x: layer(tokens(x)),
    "List": lambda layers, x: layers[0](x),
}
# The layers that act differently in evaluation, or that write to a variable there.
MODAL = {"BatchNorm", "Dropout", "Fp8DotGeneral", "SpectralNorm", "WeightNorm"}


class NNXNet(nnx.Module):
    def __init__(self, name, rngs):
        self.name, self.gain, self.layer = name, nnx.Param(jnp.ones(4)), NNX[name](rngs)

    def __call__(self, x):
        x = x * self.gain[...]
        return x + NNX_CALLS.get(self.name, lambda layer, x: layer(x))(self.layer, x)


def evaluated(apply, checkpoint):
    return EvalLoop(EvalTask(apply, {"mse": mse}, DATA[:1]), KEY)(checkpoint).metric("mse")


@pytest.mark.parametrize(("package", "table"), [(nn, LINEN), (nnx, NNX)], ids=["linen", "nnx"])
def test_the_table_has_every_layer(package, table):
    classes = {name: x for name, x in vars(package).items() if isinstance(x, type)}
    layers = {name for name, x in classes.items() if issubclass(x, package.Module)}
    assert "Conv" in layers
    assert layers - set(table) == {"Module", "RNNCellBase"}


@pytest.mark.parametrize("name", LINEN)
def test_a_linen_layer(name):
    model = LinenNet(LINEN[name])
    variables = jax.jit(model.init)(KEY, DATA[0][0])
    checkpoint = last(make_loop(model, DATA, init=variables, optimizer=OPTIMIZER))

    # Flax differentiates the scales of FP8 layers too, and `TrainState` treats them apart.
    def collections(params):
        return params if SCALES in params else {"params": params}

    @jax.jit
    def step(state, stats, x, y):
        def loss(params):
            outputs, new = model.apply({**collections(params), **stats}, x, mutable=list(stats))
            return mse(outputs, y), new

        grads, stats = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), stats

    params = variables if SCALES in variables else variables["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMIZER)
    stats = {name: value for name, value in variables.items() if name == "batch_stats"}
    for x, y in DATA:
        state, stats = step(state, stats, x, y)
    expected = {**collections(state.params), **stats}
    assert_close(checkpoint.variables, expected)
    if name in MODAL:
        apply, (x, y) = partial(model.apply, train=False), DATA[0]
        assert_close(evaluated(model.apply, checkpoint), mse(jax.jit(apply)(expected, x), y))


@pytest.mark.parametrize("name", NNX)
def test_an_nnx_layer(name):
    if not hasattr(nnx, name):
        pytest.skip(f"this Flax has no nnx.{name}")
    model = adapt(partial(NNXNet, name))
    module = nnx.jit(lambda: NNXNet(name, nnx.Rngs(0)))()
    checkpoint = last(make_loop(model, DATA, init=model.variables(module), optimizer=OPTIMIZER))
    optimizer = nnx.Optimizer(module, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda module: mse(module(x), y))(module))

    module.train()
    for x, y in DATA:
        step(module, optimizer, x, y)
    assert_close(checkpoint.variables, model.variables(module))
    if name in MODAL:
        module.eval()
        x, y = DATA[0]
        assert_close(evaluated(model.eval_apply, checkpoint), mse(module(x), y))
