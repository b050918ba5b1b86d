"""What SINGD composes with, what it costs and what it refuses."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import Mesh, PartitionSpec

from flax_extra.optimizer import (
    label_by_layer,
    scale_by_singd,
    singd,
    value_and_grad,
)
from tests.equations import equations
from tests.optimizer.cases import (
    Case,
    assert_close,
    assert_identical,
    make_step,
    random_params,
    train,
)
from tests.optimizer.dense_singd import STRUCTURES, DenseSINGD

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
LAYER = {"kernel": X[:3, :2], "bias": X[3, :2]}


def layer_loss(params, x):
    return jnp.sin(x @ params["kernel"] + params["bias"]).mean()


def trace_step(optimizer, loss_fn, params, batch):
    state = jax.eval_shape(optimizer.init, params)
    return jax.jit(make_step(optimizer, loss_fn)).trace(params, state, batch)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def test_inject_hyperparams_may_inject_every_number(float64):
    case = Case("mlp_every_third")
    options = case.options | {"learning_rate": optax.constant_schedule(0.05)}
    optimizer = optax.inject_hyperparams(singd)(**options)
    found = train(optimizer, case.loss_fn, case.params("initial"), case.batches)
    assert_close(found, case.params("final"))


def test_flattened_parameters_get_a_warning():
    with pytest.warns(UserWarning, match="cannot precondition an array without a name"):
        jax.eval_shape(optax.flatten(singd(0.1)).init, LAYER)


def test_clipping_changes_the_gradient_and_not_the_curvature():
    half = optax.tree.norm(jax.grad(layer_loss)(LAYER, X)) / 2
    clipped = optax.chain(optax.clip_by_global_norm(half), singd(0.2))
    expected = train(singd(0.1), layer_loss, LAYER, [X])
    assert_close(train(clipped, layer_loss, LAYER, [X]), expected, 1e-6)


def test_each_group_has_its_own_options():
    def loss_fn(params, x):
        return layer_loss(params["a"], x) + layer_loss(params["b"], x)

    groups = {
        "a": singd(optax.linear_schedule(0.5, 0.1, 2), update_every=2, lr_cov=0.3),
        "b": singd(0.2, update_every=1, structures=("diagonal", "diagonal"), lr_cov=0.3),
    }
    optimizer = optax.partition(groups, {"a": "a", "b": "b"})
    found = train(optimizer, loss_fn, {"a": LAYER, "b": LAYER}, [X] * 3)
    expected = {name: train(group, layer_loss, LAYER, [X] * 3) for name, group in groups.items()}
    assert_close(found, expected, 1e-6)


def test_it_runs_without_jit():
    optimizer, params = singd(0.1, update_every=2, lr_cov=0.3), LAYER
    step, state = make_step(optimizer, layer_loss), optimizer.init(params)
    for _ in range(3):
        params, state = step(params, state, X)
    assert_close(params, train(optimizer, layer_loss, LAYER, [X] * 3), 1e-6)


def test_the_loss_is_traced_once_and_its_aux_comes_back():
    calls = []

    def loss_fn(params, *, x):
        calls.append(x)
        return layer_loss(params, x), {"size": jnp.size(x), "mean": x.mean()}

    differentiate = value_and_grad(loss_fn, singd(0.1).init(LAYER), has_aux=True)
    (loss, aux), grads, _ = differentiate(LAYER, x=X)
    assert len(calls) == 1
    assert_close(aux, {"size": 24, "mean": X.mean()}, 1e-6)
    assert_close((loss, grads), jax.value_and_grad(layer_loss)(LAYER, X), 1e-6)


@pytest.mark.devices(2)
def test_the_weight_of_a_pair_is_the_number_of_terms(float64):
    x, mask = X.astype(float).reshape(2, 4, 3), np.array([[1, 1, 1, 0], [1, 0, 0, 0]])[..., None]
    params, options = {"kernel": x[0, :3, :2]}, {"loss_average": "batch+sequence", "lr_cov": 0.5}
    optimizer = scale_by_singd(**options, normalize_lr_cov=False)

    def loss_fn(params, batch):
        x, mask = batch
        return (jnp.sin(x @ params["kernel"]) * mask).sum() / mask.sum(), mask.sum()

    g = np.cos(x @ params["kernel"]) * mask / 4
    change = DenseSINGD(**options).step(x, g, np.einsum("bti,bto->io", x, g), weight=4)
    expected = {"kernel": params["kernel"] + change}
    assert_close(train(optimizer, loss_fn, params, [(x, mask)]), expected)

    whole, mesh = PartitionSpec(), Mesh(np.array(jax.devices()[:2]), "batch")
    specs = {"in_specs": (whole, whole, PartitionSpec("batch")), "out_specs": whole}
    step = jax.shard_map(make_step(optimizer, loss_fn, axis_name="batch"), mesh=mesh, **specs)
    assert_close(jax.jit(step)(params, optimizer.init(params), (x, mask))[0], expected)


def test_the_curvature_of_equal_micro_batches_averages_as_gradients_do():
    optimizer = scale_by_singd(lr_cov=0.5, kfac_like=True)

    @jax.jit
    def updates(parts):
        state = optimizer.init(LAYER)
        found = jax.lax.map(lambda x: value_and_grad(layer_loss, state)(LAYER, x), parts)
        _, grads, curvature = jax.tree.map(lambda leaf: leaf.mean(0), found)
        return optimizer.update(grads, state, curvature=curvature)[0]

    assert_close(updates(X.reshape(4, 2, 3)), updates(X[None]), 1e-6)


def test_factors_are_stored_in_the_type_asked_for():
    half = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), LAYER)
    for params, asked, expected in [(half, None, "float32"), (LAYER, "bfloat16", "bfloat16")]:
        optimizer = singd(0.1, structures=("triltoeplitz", "dense"), preconditioner_dtype=asked)
        before = jax.eval_shape(optimizer.init, params)
        _, after = jax.eval_shape(make_step(optimizer, layer_loss), params, before, X)
        assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, before)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(after[0].factors)} == {expected}


def test_the_state_survives_flax_serialization():
    optimizer = singd(0.1, structures=("hierarchical15_15", "dense"))
    state = optimizer.init(LAYER)
    blank = jax.tree.map(np.zeros_like, state)
    assert_identical(serialization.from_bytes(blank, serialization.to_bytes(state)), state)


@pytest.mark.parametrize("structure", STRUCTURES[1:])
def test_no_sparse_structure_makes_a_square_array(structure):
    def loss_fn(params, tokens):
        return (params["embed"]["embedding"][tokens] @ params["head"]["kernel"]).mean()

    params = {"embed": {"embedding": shaped(50_000, 8)}, "head": {"kernel": shaped(8, 4096)}}
    optimizer = singd(0.1, structures=(structure, structure))
    jaxpr = trace_step(optimizer, loss_fn, params, np.zeros(16, np.int32)).jaxpr
    assert max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars) < 4096**2 / 8


def test_a_large_diagonal_layer_makes_no_product_beyond_the_gradients():
    params, optimizer = {"kernel": shaped(4096, 4096)}, singd(0.1, structures=["diagonal"] * 2)
    jaxpr = trace_step(
        optimizer, lambda p, x: jnp.sin(x @ p["kernel"]).mean(), params, shaped(8, 4096)
    ).jaxpr
    products = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "dot_general"]
    assert [eqn.outvars[0].aval.shape for eqn in products] == [(8, 4096), (4096, 4096)]


def test_a_diagonal_layer_needs_no_more_memory_than_momentum_alone():
    def memory(optimizer):
        params = {"kernel": shaped(4096, 4096), "bias": shaped(4096)}
        compiled = trace_step(optimizer, layer_loss, params, shaped(8, 4096)).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(singd(0.1, structures=["diagonal"] * 2)) < memory(optax.sgd(0.1, 0.9)) + 2**21


def test_statistics_are_computed_only_in_the_branch_that_refreshes():
    def names(optimizer):
        jaxpr = trace_step(optimizer, layer_loss, LAYER, X).jaxpr
        branches = [eqn.params["branches"] for eqn in jaxpr.eqns if eqn.primitive.name == "cond"]
        idle = [eqn.primitive.name for skip, _ in branches for eqn in equations(skip)]
        return [eqn.primitive.name for eqn in jaxpr.eqns], idle

    always, idle = names(singd(0.1, update_every=5))
    assert always.count("dot_general") == 2 + 4  # Forward and backward, then K K' G C C'.
    assert always.count("cond") == 2
    assert "dot_general" not in idle
    assert "cond" not in names(singd(0.1, update_every=1))[0]


def test_a_scan_over_layers_keeps_what_remat_saves():
    def loss_fn(params, x):
        @jax.checkpoint
        def block(x, layer):
            return jnp.tanh(x @ layer["up"]["kernel"]) @ layer["down"]["kernel"], None

        return jax.lax.scan(block, x, params)[0].mean()

    def memory(optimizer):
        params = {"up": {"kernel": shaped(32, 4, 64)}, "down": {"kernel": shaped(32, 64, 4)}}
        compiled = trace_step(optimizer, loss_fn, params, shaped(4096, 4)).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    plain = optax.with_extra_args_support(optax.sgd(0.1))
    assert memory(singd(0.1, structures=("diagonal", "diagonal"))) < 2 * memory(plain)


def test_other_parameters_get_plain_momentum_and_one_warning():
    def loss_fn(params, x):
        return layer_loss(params, x) + 2 * params["scale"]

    optimizer, params = singd(0.1, momentum=0.5), LAYER | {"scale": np.float32(0)}
    with pytest.warns(UserWarning, match="cannot precondition scale.*plain momentum") as caught:
        jax.eval_shape(optimizer.init, params)
    assert len(caught) == 1
    assert train(optimizer, loss_fn, params, [X] * 2)["scale"] == pytest.approx(-0.2 - 0.3)


def test_a_kernel_behind_a_custom_vjp_keeps_its_rule_and_gets_a_warning():
    hidden = jax.custom_vjp(layer_loss)
    hidden.defvjp(
        lambda params, x: (layer_loss(params, x), params),
        lambda params, _: (jax.tree.map(jnp.ones_like, params), None),
    )
    with pytest.warns(UserWarning, match="kernel.*plain momentum.*custom_vjp"):
        found = train(singd(0.5), hidden, LAYER, [X])
    assert_close(found, jax.tree.map(lambda leaf: leaf - 0.5, LAYER), 1e-6)


@pytest.mark.parametrize("gain", [None, 2.0])
def test_a_tied_weight_gets_a_warning(gain):
    def loss_fn(params, tokens):
        table = params["embedding"]
        return (table[tokens] @ (table if gain is None else gain * table).T).mean()

    with pytest.warns(UserWarning, match="embedding.*tied"):
        trace_step(singd(0.1), loss_fn, {"embedding": X}, np.arange(4))


def test_a_penalty_on_the_weights_is_not_a_tie(recwarn):
    trace_step(singd(0.1), lambda p, x: layer_loss(p, x) + (p["kernel"] ** 2).sum(), LAYER, X)
    assert not recwarn


def test_a_batch_axis_that_moves_is_refused():
    model = nn.Sequential([nn.Dense(3), lambda x: x.reshape(8, 3), nn.Dense(2)])
    x = X.reshape(2, 4, 3)
    with pytest.raises(ValueError, match=r"axis 0.*2 at.*8 at.*batch\+sequence"):
        trace_step(
            singd(0.1),
            lambda p, x: model.apply({"params": p}, x).mean(),
            random_params(model, x),
            x,
        )


def test_an_unlikely_layout_names_the_option_that_declares_it():
    def loss_fn(params, x):
        return jnp.einsum("bij,ijo->bo", x, params["kernel"]).mean()

    params, x = {"kernel": shaped(64, 64, 2)}, shaped(4, 64, 64)
    with pytest.raises(ValueError, match=r"kernel_axes=\{'kernel': \(0, 2\)\}"):
        trace_step(singd(0.1), loss_fn, params, x)
    with pytest.raises(ValueError, match=r"uses it as \(0, 2\)"):
        trace_step(singd(0.1, kernel_axes={"kernel": (0, 1)}), loss_fn, params, x)
    _, state = trace_step(singd(0.1, kernel_axes={"kernel": (0, 2)}), loss_fn, params, x).out_info
    assert state[0].factors["kernel"].k.shape == (4096, 4096)


def test_a_missing_curvature_is_refused():
    optimizer = optax.partition({"dense": singd(0.1)}, label_by_layer)
    with pytest.raises(ValueError, match=r"value_and_grad.*curvature=curvature"):
        optimizer.update(LAYER, optimizer.init(LAYER), LAYER)


def test_multi_steps_is_refused():
    with pytest.raises(ValueError, match=r"MultiSteps.*n_micro_batches"):
        trace_step(optax.MultiSteps(singd(0.1), 4), layer_loss, LAYER, X)


def test_another_tree_of_parameters_is_refused():
    with pytest.raises(ValueError, match="same tree of parameters"):
        value_and_grad(layer_loss, singd(0.1).init({"params": LAYER}))(LAYER, X)


def test_a_loss_that_is_not_a_scalar_is_refused():
    with pytest.raises(ValueError, match="scalar loss"):
        value_and_grad(lambda params: params["bias"], singd(0.1).init(LAYER))(LAYER)


def test_a_dense_factor_too_large_to_fit_is_refused_before_it_is_made():
    with pytest.raises(ValueError, match=r"embedding \(50000, 8\).*too large.*diagonal"):
        singd(0.1).init({"embedding": shaped(50_000, 8)})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", -0.1, "learning_rate.*not negative"),
        ("learning_rate", optax.linear_schedule(-0.1, 0.0, 5), "learning_rate at step 0"),
        ("lr_cov", -1.0, "lr_cov.*not negative"),
        ("damping", float("nan"), "damping"),
        ("weight_decay", -1.0, "weight_decay"),
        ("momentum", 1.5, "momentum"),
        ("alpha1", -0.5, "alpha1"),
        ("update_every", 0, "update_every"),
        ("update_every", 2.5, "update_every"),
        ("structures", "dense", "must be a pair"),
        ("structures", ("dense", "banded"), "'banded'.*'block30diagonal'"),
        ("update_every", None, "update_every"),
        ("normalize_lr_cov", "frobenius", "'frobenius'.*'spectral'"),
        ("kfac_approx", "mean", "'expand', 'reduce'"),
        ("loss_average", "sum", r"'batch\+sequence'"),
        ("preconditioner_dtype", "int8", "preconditioner_dtype"),
    ],
)
def test_bad_options(name, value, message):
    with pytest.raises(ValueError, match=message):
        singd(**{"learning_rate": 0.1, name: value})
