import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from flax_extra.benchmark import measure
from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.cross_validation import Learner, cross_validate
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.nnx import Loss, adapt
from flax_extra.optimizer import singd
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


def test_containers_and_transforms():
    model, module = adapt(Deep), Deep(nnx.Rngs(0))
    variables = model.variables(module)
    module.eval()
    assert_close(jax.jit(model.eval_apply)(variables, X), nnx.jit(Deep.__call__)(module, X))
    first, final = make_loop(model, DATA[:1] * 30)
    assert final.loss < first.loss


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
