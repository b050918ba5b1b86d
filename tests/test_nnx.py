import contextlib
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

from flax_extra._internal.annotations import asking_for_annotations
from flax_extra._internal.trees import by_name
from flax_extra.benchmark import measure
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.evaluation import EvalLoop, EvalTask, predict
from flax_extra.nnx import Loss, adapt
from flax_extra.optimizer import average_weights, singd
from flax_extra.training import TrainLoop, TrainTask
from tests import toys
from tests.toys import KEY, arrays, assert_close, assert_same, batches, last, make_loop, mse

DATA = batches(8, 8, 6, 8)
X, Y = DATA[0]


class Net(nnx.Module):
    """The twin of the Linen toy, with the same names."""

    def __init__(self, rngs, dropout=0.0):
        self.Dense_0 = nnx.Linear(3, 8, use_bias=False, rngs=rngs)
        self.BatchNorm_0 = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.Dense_1 = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.Dense_1(self.dropout(jnp.tanh(self.BatchNorm_0(self.Dense_0(x)))))


PLAIN, NOISY = adapt(Net), adapt(lambda rngs: Net(rngs, dropout=0.3))


def _trained(init, apply, loss=mse, **options):
    task = TrainTask(apply, optax.sgd(0.1), loss, DATA[:1], **options)
    return last(TrainLoop(init, task, KEY, devices=1, stdout=False))


@pytest.mark.slow
def test_equal_to_a_loop_written_in_nnx():
    module = Net(nnx.Rngs(0))
    loop = make_loop(PLAIN, DATA, init=PLAIN.variables(module), optimizer=optax.adamw(1e-2))
    checkpoint = last(loop)
    optimizer = nnx.Optimizer(module, optax.adamw(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda module: mse(module(x), y))(module))

    for x, y in DATA:
        step(module, optimizer, x, y)
    module.eval()
    assert_close(checkpoint.variables, PLAIN.variables(module))
    assert_close(PLAIN.module(checkpoint)(X), module(X))
    evaluated = EvalLoop(EvalTask(PLAIN.eval_apply, {"mse": mse}, DATA[:1]), KEY)(checkpoint)
    assert_close(evaluated.metric("mse"), mse(module(X), Y))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*momentum")
@pytest.mark.parametrize("precision", [None, "float16"])
def test_singd_and_precision_equal_linens(precision):
    twin = toys.Net(batch_norm=True)
    options = {
        "init": toys.variables_of(twin),
        "optimizer": singd(0.05, update_every=1, lr_cov=0.1),
        "task": {"precision": precision},
    }
    found, expected = (last(make_loop(model, DATA[:2], **options)) for model in (PLAIN, twin))
    assert_close(found.variables, expected.variables, 1e-5 if precision is None else 2**-10)


def test_dropout_is_new_at_each_step_and_off_in_evaluation():
    checkpoints = list(
        make_loop(NOISY, DATA[:1] * 3, optimizer=optax.set_to_zero(), n_steps_per_checkpoint=1)
    )
    assert len({checkpoint.loss for checkpoint in checkpoints}) == 3
    variables = checkpoints[-1].variables
    assert_same(NOISY.eval_apply(variables, X), PLAIN.eval_apply(variables, X))
    assert_same(NOISY.module(variables)(X), PLAIN.eval_apply(variables, X))


@pytest.mark.slow
def test_devices_and_resume(tmp_path):
    first, final = make_loop(NOISY, DATA)
    assert_close(
        last(make_loop(NOISY, DATA, devices=4, strategy="fsdp")).variables, final.variables
    )
    CheckpointFileWriter(tmp_path)(first)
    reader = CheckpointFileReader(tmp_path, target=NOISY.init)
    assert_same(NOISY.module(reader.read())(X), NOISY.module(first)(X))
    assert_same(last(make_loop(NOISY, DATA, init=reader)).variables, final.variables)


class Busy(nnx.Module):
    """Lists, a shared layer, a counter, a constant, a sown loss and keys at call time."""

    def __init__(self, rngs):
        layer = nnx.Linear(3, 3, rngs=rngs)
        self.layers = nnx.List([layer, layer])
        self.calls, self.constant = nnx.Variable(jnp.zeros((), int)), jnp.arange(2.0)

    def __call__(self, x, *, train, rngs):
        self.calls[...] += int(train)
        self.sow(Loss, "penalty", 5.0 + 0 * rngs.normal(()))
        self.sow("losses", "other", 2.0)
        self.sow(nnx.Intermediate, "x", x)
        return self.layers[1](self.layers[0](x))[:, :2] + self.constant


def test_other_variables_and_sown_losses():
    model = adapt(Busy)
    checkpoint = last(make_loop(model, DATA[:2], loss=lambda outputs, _: 0 * outputs.sum()))
    assert checkpoint.loss == 7
    assert_same(checkpoint.model_state, {"state": {"calls": 2, "constant": np.arange(2)}})
    assert len(jax.tree.leaves(checkpoint.model_params)) == 2


class Deep(nnx.Module):
    """NNX's containers, a recurrent layer, and a stack of layers under its own transforms."""

    def __init__(self, rngs):
        self.first = nnx.Sequential(nnx.Linear(1, 2, rngs=rngs), nnx.relu)
        self.rnn = nnx.RNN(nnx.GRUCell(2, 2, rngs=rngs))

        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def make_blocks(rngs):
            return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.blocks = make_blocks(rngs)

    def __call__(self, x):
        through = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return through(self.rnn(self.first(x[..., None]))[:, -1], self.blocks)


@pytest.mark.slow
def test_containers_and_transforms():
    model, module = adapt(Deep), Deep(nnx.Rngs(0))
    variables = model.variables(module)
    module.eval()
    assert_close(jax.jit(model.eval_apply)(variables, X), nnx.jit(Deep.__call__)(module, X))
    first, final = make_loop(model, DATA[:1] * 30)
    assert final.loss < first.loss


@pytest.mark.slow
def test_learner_and_measure():
    x, _ = arrays(120)
    learner = Learner(NOISY, optax.adam(3e-2), n_epochs=15, batch_size=20)
    assert cross_validate(learner, x, x[:, 0] > 0, splits=2).scores["accuracy"].mean() > 0.85
    assert measure(NOISY, X, n_runs=1).n_params == 3 * 8 + 2 * 8 + 8 * 2 + 2


def test_mistakes():
    with pytest.raises(ValueError, match="lambda rngs"):
        adapt(Net(nnx.Rngs(0)))
    with pytest.raises(ValueError, match="'batch_stats' to mutable_collections"):
        next(make_loop(PLAIN, DATA, mutable_collections=False))
    with pytest.raises(ValueError, match="lack params/BatchNorm_0"):
        PLAIN.module({"params": {}})


class Positive(nnx.Param):
    def get_value(self, **options):
        return jnp.exp(super().get_value(**options))


class Scale(nnx.Module):
    def __init__(self, rngs):
        self.scale = Positive(jnp.array([0.5, -1.0]))

    def __call__(self, x):
        return x[:, :2] * self.scale.get_value()


def test_a_parameter_is_trained_as_it_is_stored():
    model, stored = adapt(Scale), jnp.array([0.5, -1.0])
    expected = stored - 0.1 * jax.grad(lambda s: mse(X[:, :2] * jnp.exp(s), Y))(stored)
    checkpoint = last(make_loop(model, DATA[:1]))
    assert_close(checkpoint.model_params["scale"], expected)
    assert_close(model.module(checkpoint).scale.get_value(), jnp.exp(expected))


def _with_fixed_norm(rngs):
    module = Net(rngs, dropout=0.5)
    module.BatchNorm_0.eval()
    return module


def _training_call(model):
    variables = model.init(key := jax.random.key(0))
    outputs, state = model.apply(variables, X, rngs={"dropout": key}, mutable=True)
    return outputs, state, variables


def test_a_layer_built_in_evaluation_mode_needs_keep_modes():
    with pytest.raises(ValueError, match=r"BatchNorm at BatchNorm_0 .*=True.*keep_modes=False"):
        _training_call(adapt(_with_fixed_norm))
    _, state, _ = _training_call(adapt(_with_fixed_norm, keep_modes=False))
    assert state["batch_stats"]["BatchNorm_0"]["mean"].any()

    kept = adapt(_with_fixed_norm, keep_modes=True)
    outputs, state, variables = _training_call(kept)
    assert_same(state["batch_stats"], variables["batch_stats"])
    assert not np.allclose(outputs, kept.eval_apply(variables, X))  # Dropout is still on.
    assert repr(kept) == "Adapter(_with_fixed_norm, keep_modes=True)"


def test_modes_that_are_arguments_unset_or_of_no_effect():
    def dropout(rate, deterministic, **options):
        model = adapt(lambda r: nnx.Dropout(rate, deterministic=deterministic, rngs=r), **options)
        return _training_call(model)[0]

    assert_same(dropout(0.5, True, keep_modes=True), X)
    assert (dropout(0.5, None, keep_modes=True) == 0).any()
    assert_same(dropout(0.0, True), X)


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.LoRALinear(3, 3, lora_rank=1, rngs=rngs) for _ in range(11)])
        self.pair = nnx.LoRAParam({"a": jnp.ones(1), "b": jnp.ones(1)})


def test_select_takes_any_filter():
    model = adapt(Adapted)
    leaves = by_name(jax.eval_shape(model.init, KEY)["params"])

    def chosen(filter):
        trainable = model.select(filter)
        return {path for path, leaf in leaves.items() if trainable(path, leaf)}

    adapters = {f"layers/{i}/lora/lora_{side}" for i in range(11) for side in "ab"}
    assert chosen(nnx.LoRAParam) == adapters | {"pair/a", "pair/b"}
    assert chosen(nnx.All(nnx.PathContains(1), nnx.Not(nnx.LoRAParam))) == {
        "layers/1/kernel",
        "layers/1/bias",
    }
    with pytest.raises(ValueError, match=r"matches no parameter.*LoRAParam, Param"):
        model.select(nnx.BatchStat)


class Annotated(nnx.Module):
    def __init__(self, rngs):
        split = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.hidden = nnx.Linear(3, 4, kernel_init=split, rngs=rngs)
        self.gain = nnx.Param(
            jnp.ones(4), out_sharding=("wide",), sharding_rules=(("wide", "model"),)
        )
        self.odd = nnx.Param(jnp.ones(3), out_sharding=PartitionSpec("model"))
        self.mean = nnx.BatchStat(jnp.zeros(4), out_sharding=("features",))

    def __call__(self, x):
        x = self.hidden(x * self.odd[...]) * self.gain[...]
        self.mean[...] = x.mean(0)
        return x


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("axes", "axis_type"),
    [
        (None, None),
        (("batch", "other"), AxisType.Auto),
        (("batch", "model"), AxisType.Auto),
        (("batch", "model"), AxisType.Explicit),
    ],
)
def test_annotations_become_boxes_on_any_mesh(axes, axis_type):
    model = adapt(Annotated)
    scope = axes and jax.set_mesh(jax.make_mesh((2, 2), axes, (axis_type,) * 2))
    with scope or contextlib.nullcontext(), nnx.logical_axis_rules([("features", "model")]):
        assert any(
            map(_is_box, jax.tree.leaves(model.init(jax.random.key(0)), is_leaf=_is_box))
        ) == (not axes)
        with asking_for_annotations():
            variables = jax.jit(model.init)(KEY)
            again = model.variables(model.module(variables))
        apply = jax.jit(lambda variables: model.apply(variables, X, mutable="batch_stats"))
        bare = jax.tree.map(lambda x: getattr(x, "value", x), variables, is_leaf=_is_box)
        (outputs, state), (bare_outputs, bare_state) = apply(variables), apply(bare)
    assert nn.get_partition_spec(variables) == {
        "params": {
            "hidden": {"kernel": PartitionSpec(None, "model"), "bias": PartitionSpec()},
            "gain": PartitionSpec("model"),
            "odd": PartitionSpec("model"),
        },
        "batch_stats": {"mean": PartitionSpec("model")},
    }
    assert_same(again, variables)
    kernel = bare["params"]["hidden"]["kernel"]
    assert kernel.sharding.shard_shape((3, 4)) == (3, 2 if axes and "model" in axes else 4)
    assert_close(outputs, X @ np.asarray(kernel))
    assert_same(bare_outputs, outputs)
    assert state["batch_stats"]["mean"].names == ("model",)
    assert_same(state["batch_stats"]["mean"].value, bare_state["batch_stats"]["mean"])


def _is_box(node):
    return isinstance(node, nn.Partitioned)


@pytest.mark.parametrize("takes_mutable", [False, True])
def test_sown_losses_count_behind_a_wrapper_that_does_not_ask_for_them(takes_mutable):
    class Penalised(nnx.Linear):
        def __call__(self, x):
            self.sow(Loss, "penalty", 5.0)
            return super().__call__(x)

    model = adapt(lambda rngs: Penalised(3, 2, rngs=rngs))
    apply = {
        False: lambda variables, x: model.apply(variables, x),
        True: lambda variables, x, mutable: model.apply(variables, x, mutable=["batch_stats"]),
    }[takes_mutable]
    assert _trained(model.init, apply, lambda outputs, _: 0 * outputs.sum()).loss == 5
    with pytest.raises(ValueError, match="'penalty' into \"losses\""):
        _trained(model.init, lambda v, x: jax.vmap(partial(model.apply, v))(x))
    with pytest.raises(ValueError, match="takes that collection and drops it"):
        _trained(model.init, lambda v, x: model.apply(v, x, mutable=True)[0])


def _weight_normed(rngs):
    return nnx.WeightNorm(nnx.Linear(3, 2, rngs=rngs), rngs=rngs)


@pytest.mark.slow
def test_what_a_layer_writes_into_its_parameters(tmp_path):
    model = adapt(_weight_normed)

    def kernel(checkpoint):
        return checkpoint.model_params["layer_instance"]["kernel"]

    def trained(data=DATA[:2], task=None, **options):
        return last(make_loop(model, data, task=task, **{"init": variables} | options))

    variables = model.variables(_weight_normed(nnx.Rngs(0)))
    start = variables["params"]["layer_instance"]["kernel"]
    still = trained(optimizer=optax.set_to_zero(), mutable_collections=False)
    assert_close(kernel(still), start / np.linalg.norm(start, axis=0))
    expected = trained()
    split = trained(
        task={"n_micro_batches": 2}, strategy="pmap", devices=min(2, jax.device_count())
    )
    assert_close(split.variables, expected.variables)
    assert_same(kernel(trained(task={"trainable": "*bias"})), start)
    skipped = trained([(X, Y * np.nan)], optimizer=optax.apply_if_finite(optax.sgd(0.1), 5))
    assert_same(kernel(skipped), start)
    # Its scales are stored under keys that are tuples.
    CheckpointFileWriter(tmp_path)(expected)
    assert_same(model.module(CheckpointFileReader(tmp_path).read())(X), model.module(expected)(X))


def test_a_linen_layer_behind_the_bridge_trains_beside_a_sown_loss():
    class Mixed(nnx.Module):
        def __init__(self, rngs):
            self.dense = nnx.bridge.ToNNX(nn.Dense(2), rngs=rngs).lazy_init(X)
            norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
            self.norm = nnx.bridge.ToNNX(norm, rngs=rngs).lazy_init(Y)

        def outputs(self, x):
            return self.norm(jnp.tanh(self.dense(x)), mutable=["batch_stats"])

        def __call__(self, x):
            outputs = self.outputs(x)
            self.sow(Loss, "penalty", jnp.abs(outputs).mean())
            return outputs

    def loss(module, x, y):
        outputs = module.outputs(x)
        return mse(outputs, y) + jnp.abs(outputs).mean()

    model, module = adapt(Mixed), Mixed(nnx.Rngs(0))
    end = last(make_loop(model, DATA[:2], init=model.variables(module), optimizer=optax.sgd(0.1)))
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)
    for x, y in DATA[:2]:
        optimizer.update(module, nnx.grad(loss)(module, x, y))
    assert_close(end.variables, model.variables(module))


def test_fp8_scales_behind_the_bridge_are_refused():
    def make(rngs):
        layer = nnx.bridge.ToNNX(nn.Dense(2, dot_general_cls=nn.Fp8DotGeneral), rngs=rngs)
        return nnx.bridge.lazy_init(layer, X)

    model = adapt(make)
    start = model.init(jax.random.key(0))
    with pytest.raises(ValueError, match=r"FP8 layer behind nnx.bridge.*train the Linen model"):
        last(make_loop(model, DATA[:2], init=start))
    assert predict(model.apply, start, X, devices=1).shape == Y.shape


def test_a_module_holds_the_weights_to_evaluate():
    model = adapt(lambda rngs: nnx.Linear(3, 2, rngs=rngs))
    end = last(make_loop(model, DATA[:2], optimizer=optax.contrib.schedule_free_sgd(0.5)))
    expected = optax.contrib.schedule_free_eval_params(end.optimizer_state, end.model_params)
    assert_close(model.module(end).kernel[...], expected["kernel"])
    assert not np.allclose(expected["kernel"], end.model_params["kernel"], atol=1e-4)


def test_a_module_holds_the_average_wherever_the_checkpoint_is_from(tmp_path):
    model = adapt(lambda rngs: nnx.Linear(3, 2, rngs=rngs))
    optimizer = average_weights(optax.sgd(0.5), decay=1)
    run = list(make_loop(model, DATA[:2], optimizer=optimizer))
    expected = np.mean([checkpoint.model_params["kernel"] for checkpoint in run], axis=0)
    with CheckpointFileWriter(tmp_path) as write:
        write(run[-1])
    for checkpoint in run[-1], CheckpointFileReader(tmp_path).read():
        module = model.module(checkpoint)
        assert_close(model.variables(module)["params"]["kernel"], expected)
        assert_close(predict(model.eval_apply, checkpoint, X, devices=1), module(X))


def test_a_new_run_builds_the_model_anew():
    model = adapt(lambda rngs: nnx.Dropout(rate, rngs=rngs))
    rate = 0.0
    assert_same(_training_call(model)[0], X)
    rate = 1.0
    assert not _training_call(model)[0].any()


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_loop_places_an_annotated_model():
    model, data = adapt(Annotated), [(X, np.tile(Y, 2))]
    task = {"trainable": model.select(nnx.PathContains("hidden"))}
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("batch", "model"))
    with pytest.warns(UserWarning, match="odd|mean"):  # They do not fit the mesh.
        split = last(make_loop(model, data, task=task, devices=mesh))
    kernel = split.model_params["hidden"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (3, 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*annotat")
        assert_close(split.variables, last(make_loop(model, data, task=task)).variables)


def test_a_lambda_that_passes_nothing_on_trains_as_apply_does():
    found = _trained(NOISY.init, lambda variables, x: NOISY.apply(variables, x))
    assert_same(found.variables, _trained(NOISY.init, NOISY.apply).variables)


class ToldToTrain(Net):
    def __call__(self, x, train):
        x = self.BatchNorm_0(self.Dense_0(x), use_running_average=not train)
        return self.Dense_1(jnp.tanh(x))


@pytest.mark.parametrize("make", [Net, ToldToTrain])
def test_a_frozen_batch_norm_uses_its_stored_statistics(make):
    model = adapt(make)
    variables = model.init(jax.random.key(0))
    found = _trained(variables, partial(model.apply, train=True), trainable="Dense_*")
    assert_close(found.loss, mse(PLAIN.eval_apply(variables, X), Y))
    assert_same(found.model_state["batch_stats"], variables["batch_stats"])


def test_an_explicit_train_switches_a_layer_built_in_evaluation_mode():
    model = adapt(lambda rngs: nnx.Dropout(0.5, deterministic=True, rngs=rngs))
    found = predict(partial(model.apply, train=True), {"params": {}}, np.ones(32), devices=1)
    assert set(found) == {0, 2}


def test_a_frozen_batch_norm_may_be_built_in_evaluation_mode():
    model = adapt(_with_fixed_norm)
    found = _trained(model.init, model.apply, trainable="Dense_*")
    assert not found.model_state["batch_stats"]["BatchNorm_0"]["mean"].any()


@pytest.mark.slow
def test_modes_under_the_transforms_of_nnx():
    class Stack(nnx.Module):
        def __init__(self, rngs):
            @nnx.split_rngs(splits=2)
            @nnx.vmap
            def make_blocks(rngs):
                return nnx.Sequential(
                    nnx.BatchNorm(3, epsilon=0, rngs=rngs), nnx.Dropout(1e-9, rngs=rngs)
                )

            self.blocks, self.gain = make_blocks(rngs), nnx.Param(jnp.ones(()))

        def __call__(self, x):
            through = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
            return self.gain[...] * through(x, self.blocks)[:, :2]

    model = adapt(Stack)
    found = _trained(model.init, model.apply, trainable="gain")
    assert_close(found.loss, mse(X[:, :2], Y))
    assert_close(predict(model.apply, found, X, devices=1), found.model_params["gain"] * X[:, :2])


@pytest.mark.parametrize("transform", [nnx.vmap, nnx.jit, nnx.remat, partial(nnx.scan, out_axes=0)])
def test_a_loss_that_is_sown_under_a_transform_counts(transform):
    def penalise(layer, x):
        layer.sow(Loss, "penalty", jnp.sum(0 * x) + 5)
        return x

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Module()
            self.gain = nnx.Param(jnp.ones(()))

        def __call__(self, x):
            options = {} if transform in (nnx.jit, nnx.remat) else {"in_axes": 0}
            return transform(penalise, **options)(self.layer, self.gain[...] * x[:1])

    model = adapt(Model)
    assert _trained(model.init, model.apply, lambda outputs, _: 0 * outputs.sum()).loss == 5


def test_apply_evaluates_in_predict_unless_it_is_told_to_train():
    variables, x = NOISY.init(jax.random.key(0)), np.tile(X, (2, 1))
    assert_close(predict(NOISY.apply, variables, x, devices=1), PLAIN.eval_apply(variables, x))
    for options in {"train": True}, {"rngs": {"dropout": jax.random.key(1)}}:
        found = predict(partial(NOISY.apply, **options), variables, x, devices=1)
        assert not np.allclose(found[:8], found[8:])


class LeftOn(Net):
    def __call__(self, x):
        return self.Dense_1(self.dropout(self.Dense_0(x), deterministic=False))


class ByHand(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x * jax.random.bernoulli(self.rngs.dropout(), shape=x.shape)


class ByHandWithGivenKeys(nnx.Module):
    def __call__(self, x, rngs):
        return x * jax.random.bernoulli(rngs.dropout(), shape=x.shape)


def test_noise_from_another_stream_is_no_dropout():
    class Sampler(ByHand):
        def __call__(self, x):
            return x + jax.random.normal(self.rngs.noise(), x.shape)

    assert (predict(adapt(Sampler).apply, {"params": {}}, X, devices=1) != X).all()


def _bridged_dropout(rngs):
    return nnx.bridge.ToNNX(nn.Dropout(0.5, deterministic=False), rngs=rngs).lazy_init(X)


@pytest.mark.parametrize(
    "make",
    [partial(LeftOn, dropout=0.5), _bridged_dropout, ByHand, lambda _: ByHandWithGivenKeys()],
)
def test_dropout_that_evaluation_cannot_switch_off_is_refused(make):
    model = adapt(make)
    variables = model.init(jax.random.key(0))
    with pytest.raises(ValueError, match=r"dropout is on.*Monte Carlo"):
        predict(model.eval_apply, variables, X, devices=1)
    with_key = partial(model.apply, rngs={"dropout": jax.random.key(1)})
    found = predict(with_key, variables, X[[0] * 8], devices=1)
    assert np.ptp(found, axis=0).all()


def test_the_task_sets_the_mode_of_a_linen_module_behind_the_bridge():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            self.sow("losses", "penalty", 5.0 if train else 0.0)
            return nn.Dense(2)(nn.BatchNorm(not train, momentum=0.5, epsilon=0)(x))

    def make(rngs):
        return nnx.Sequential(nnx.bridge.ToNNX(Normalised(), rngs=rngs).lazy_init(X))

    model = adapt(make)
    variables = model.init(jax.random.key(0))
    found = _trained(variables, model.apply)
    assert_close(by_name(found.model_state)["batch_stats/layers/0/BatchNorm_0/mean"], X.mean(0) / 2)
    assert found.metric("sown_loss", "train") == 5
    frozen = _trained(variables, model.apply, trainable="*Dense*")
    assert_close(frozen.loss, 5 + mse(model.eval_apply(variables, X), Y))


def test_variables_that_the_model_lacks_are_refused():
    model = adapt(lambda rngs: nnx.Linear(3, 2, rngs=rngs))
    variables = model.variables(nnx.LoRALinear(3, 2, lora_rank=1, rngs=nnx.Rngs(0)))
    for use in [
        lambda: model.module(variables),
        lambda: predict(model.eval_apply, variables, X),
        lambda: _trained(variables, model.apply),
    ]:
        with pytest.raises(
            ValueError, match="params/lora/lora_a and 1 more, which the model lacks"
        ):
            use()


@pytest.mark.parametrize("kind", [nnx.Param, nnx.Variable])
def test_a_variable_that_a_call_creates_is_refused(kind):
    class Late(nnx.Linear):
        def __call__(self, x):
            self.late = kind(jnp.ones(()))
            return self.late[...] * super().__call__(x)

    model = adapt(lambda rngs: Late(3, 2, rngs=rngs))
    with pytest.raises(ValueError, match=r"creates \w+/late.*anew at every step"):
        _trained(model.init, model.apply)
