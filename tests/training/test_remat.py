"""`remat=True` changes no result, and keeps few activations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from flax_extra.metrics import accuracy, cross_entropy
from flax_extra.optimizer import singd
from flax_extra.training import TrainLoop, TrainTask, objective
from tests.equations import equations, products_in
from tests.toys import KEY, assert_close, last

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(7, size=(8, 6), dtype="int32")
IMAGES = RANDOM.standard_normal((8, 4, 4, 2), "float32")
PIXEL_LABELS = RANDOM.integers(3, size=(8, 4, 4), dtype="int32")


class Block(nn.Module):
    has_extras: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        rate = 0.2 if self.has_extras else 0
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=rate, deterministic=False)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        if self.has_extras:
            self.sow("losses", "activity", 0.1 * jnp.mean(hidden**2))
        return x + nn.Dropout(rate, deterministic=False)(nn.Dense(x.shape[-1])(hidden)), None


class Transformer(nn.Module):
    n_layers: int = 2
    width: int = 4
    block: type = Block
    is_scanned: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, self.width)(tokens)
        if self.is_scanned:
            axes = {"variable_axes": {"params": 0, "losses": 0}, "length": self.n_layers}
            x, _ = nn.scan(self.block, split_rngs={"params": True, "dropout": True}, **axes)()(x)
        for _ in range(0 if self.is_scanned else self.n_layers):
            x, _ = self.block()(x)
        return nn.Dense(7)(x)


class ResNet(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x):
        norm = partial(nn.BatchNorm, use_running_average=False, axis_name=self.axis_name)
        for _ in range(2):
            x += norm()(nn.Conv(2, (3, 3))(nn.relu(norm()(nn.Conv(4, (3, 3))(x)))))
        return nn.Dense(3)(x)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skips = []
        for _ in range(2):
            skips.append(nn.silu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x))))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        for skip in reversed(skips):
            x = nn.silu(jnp.concatenate([nn.ConvTranspose(4, (2, 2), (2, 2))(x), skip], -1))
        return nn.Conv(3, (1, 1))(x)


def linen(model, *batch):
    return model.init, model.apply, batch


def in_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from flax_extra.nnx import adapt

    def build(rngs):
        layers = [nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.relu]
        layers += [nnx.Dropout(0.3, rngs=rngs), nnx.Linear(4, 4, rngs=rngs), nnx.relu]
        return nnx.Sequential(*layers, nnx.Linear(4, 3, rngs=rngs))

    model = adapt(build)
    return model.init, model.apply, (IMAGES, PIXEL_LABELS)


def plain_function():
    @jax.jit
    def layers(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(x @ kernel)
        return x

    shapes = (2, 4), (4, 4), (4, 4), (4, 3)
    kernels = [np.random.default_rng(1).standard_normal(shape, "float32") for shape in shapes]
    return {"params": kernels}, lambda v, x: layers(v["params"], x), (IMAGES, PIXEL_LABELS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


MODELS = {
    "function": plain_function,
    "nnx": in_nnx,
    "transformer": partial(linen, Transformer(), TOKENS, TOKENS[::-1]),
    "scanned": partial(linen, Transformer(is_scanned=True), TOKENS, TOKENS[::-1]),
    "resnet": partial(linen, ResNet(), IMAGES, PIXEL_LABELS),
    "synchronised resnet": partial(linen, ResNet("batch"), IMAGES, PIXEL_LABELS),
    "unet": partial(linen, UNet(), IMAGES, PIXEL_LABELS),
}


def loop_of(model, remat, *, devices=1, strategy="jit", **options):
    init, apply, batch = model
    options = {"optimizer": optax.sgd(0.1), "loss": cross_entropy, "remat": remat} | options
    task = TrainTask(apply, data=[batch], metrics={"accuracy": accuracy}, **options)
    return TrainLoop(init, task, KEY, n_steps=2, devices=devices, strategy=strategy, stdout=False)


def recomputes(loop):
    """Whether a product is under remat. Autocast puts only other operations there."""
    found = [eqn for eqn in equations(loop.trace_step().jaxpr) if eqn.primitive.name == "remat2"]
    return any(products_in(eqn.params["jaxpr"]) for eqn in found)


def assert_changes_nothing(name, tolerance=1e-5, **options):
    loops = [loop_of(MODELS[name](), remat, **options) for remat in (True, False)]
    assert [recomputes(loop) for loop in loops] == [True, False]
    found, expected = map(last, loops)
    assert_close(
        jax.tree.map(as_numbers, found.variables),
        jax.tree.map(as_numbers, expected.variables),
        tolerance,
    )
    for metric in expected.metrics["train"].keys() & {"loss", "accuracy", "sown_loss"}:
        assert_close(found.metrics["train"][metric], expected.metrics["train"][metric], tolerance)


def as_numbers(leaf):
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


@pytest.mark.parametrize(
    "name", ["function", *map(slow, ["nnx", "transformer", "scanned", "resnet", "unet"])]
)
def test_the_weights_statistics_and_sown_losses_are_the_plain_steps(name):
    assert_changes_nothing(name)


@objective
def with_input_gradient(model, x, labels):
    slope = jax.grad(lambda x: cross_entropy(model(x), labels)[0])(x)
    return cross_entropy(model(x + 0.1 * jax.random.normal(model.key(), x.shape)), labels)[
        0
    ] + jnp.sum(slope**2)


SINGD = optax.partition(
    {True: singd(0.1, lr_cov=0.5, update_every=2), False: optax.sgd(0.1)},
    lambda params: {name: "Conv" in name for name in params},
)
OPTIONS = {
    "objective": ("function", {"loss": with_input_gradient}),
    "two passes": ("function", {"loss": lambda z, _: z.var(0).sum(), "n_micro_batches": 3}),
    "micro-batches": ("resnet", {"n_micro_batches": 2}),
    "trainable": ("unet", {"trainable": ["Conv_1/*", "Conv_2/*"]}),
    "singd": ("resnet", {"optimizer": SINGD}),
    "fsdp": ("scanned", {"devices": 4, "strategy": "fsdp"}),
    "pmap": ("synchronised resnet", {"devices": 2, "strategy": "pmap"}),
    "bfloat16": ("unet", {"precision": "bfloat16", "tolerance": 2**-8}),
}


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_it_composes_with_the_other_options(option):
    name, options = OPTIONS[option]
    assert_changes_nothing(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_models_own_remat_is_left_alone(is_scanned):
    policy = jax.checkpoint_policies.dots_saveable
    model = Transformer(block=nn.remat(Block, policy=policy), is_scanned=is_scanned)
    loops = [loop_of(linen(model, TOKENS, TOKENS), remat) for remat in (True, False)]
    with_remat, without = (len(products_in(loop.trace_step().jaxpr)) for loop in loops)
    assert with_remat == without


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [False, True])
def test_it_keeps_less_than_two_fifths_of_the_activations(is_scanned):
    model = Transformer(
        8, 16, partial(Block, has_extras=False) if not is_scanned else Block, is_scanned
    )
    tokens = TOKENS.repeat(16, 1)
    loops = [loop_of(linen(model, tokens, tokens), remat) for remat in (True, False)]
    usages = [loop.trace_step().lower().compile().memory_analysis() for loop in loops]
    assert usages[0].temp_size_in_bytes < 0.4 * usages[1].temp_size_in_bytes


def test_a_callback_in_the_model_runs_once():
    init, apply, batch = plain_function()
    calls = []

    def noisy(variables, x):
        first, *rest = variables["params"]
        x = jnp.tanh(x @ first)
        jax.debug.callback(lambda x: calls.append(x.shape), x)
        return apply({"params": rest}, x)

    last(loop_of((init, noisy, batch), remat=True))
    jax.effects_barrier()
    assert calls == [(8, 4, 4, 4)] * 2


def test_by_default_a_step_that_fits_recomputes_nothing():
    assert not recomputes(loop_of(plain_function(), remat=None))
    with pytest.raises(ValueError, match="remat must be True, False or None, but got 'full'"):
        loop_of(plain_function(), remat="full")
