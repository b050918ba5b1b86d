"""Every transformation in optax equals a hand-written loop, or is refused in one line."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from flax_extra.training import TrainLoop, TrainTask
from tests.toys import KEY, LINEAR, assert_close, batches, last, make_loop, mse, variables_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(optimistic_adam|inject_stateful)"),
]

DATA = batches(8, 8, 8, 8, 8)
RATE = 0.1
SGD = optax.sgd(RATE, momentum=0.9)
IS_KERNEL = {"kernel": True, "bias": False}
MATRIX = contrib.MuonDimensionNumbers()
LABELS = {"kernel": "a", "bias": "b"}


def export(name):
    return getattr(contrib, name, None) or getattr(optax, name)


def built(names, *args, **options):
    return {name: partial(export(name), *args, **options) for name in names.split()}


def then(first, name, *args, **options):
    return {name: lambda: optax.chain(first, export(name)(*args, **options))}


def every_other(step):
    return step % 2 == 0


OPTIMIZERS = {
    **built("adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad", RATE),
    **built("fromage lamb lars lion nadam nadamw novograd radam rmsprop rprop sgd sm3 yogi", RATE),
    **built("optimistic_adam optimistic_adam_v2 optimistic_gradient_descent", RATE),
    **built("sign_sgd signum acprop ademamix adopt madgrad muon simplified_ademamix", RATE),
    **built("schedule_free_adamw schedule_free_sgd", RATE),
    **built("cocob lbfgs momo momo_adam polyak_sgd"),
    **built("dadapt_adamw prodigy", estim_lr0=RATE),
    **built("dog", init_step=("distance", RATE)),
    **built("dowg", init_estim_sq_dist=RATE),
    **built("galore", RATE, rank=1, update_proj_gap=2),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=jax.random.key(0)),
    **built("flatten split_real_and_imaginary with_extra_args_support", SGD),
    **built("mechanize", SGD, s_init=RATE),
    **built("conditionally_mask conditionally_transform", SGD, every_other),
    **built("MultiSteps apply_if_finite", SGD, 2),
    **built("masked", SGD, IS_KERNEL),
    **built("selective_transform", SGD, freeze_mask=IS_KERNEL),
    **built("multi_transform partition", {"a": SGD, "b": optax.polyak_sgd()}, LABELS),
    **built("chain", optax.clip_by_global_norm(1.0), optax.lbfgs()),
    **built("named_chain", ("clip", optax.clip(0.1)), ("step", SGD)),
    **built("sam", SGD, optax.chain(contrib.normalize(), SGD)),
    **built("schedule_free", optax.sgd(RATE), RATE),
    **then(SGD, "freeze", IS_KERNEL),
    **then(SGD, "reduce_on_plateau", patience=1, rtol=0.9),
    **then(optax.sgd(1.0), "scale_by_backtracking_linesearch", 5),
    **then(optax.sgd(1.0), "scale_by_zoom_linesearch", 5),
    **then(optax.identity(), "scale_by_polyak", max_learning_rate=-RATE),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.sgd)(lambda n: RATE / (1 + n)),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.sgd)(RATE),
}
# The parts that optimizers are made of. They share one loop, each with a parameter of its own.
PARTS = {
    **built("add_decayed_weights adaptive_grad_clip clip clip_by_block_rms ema trace", RATE),
    **built("clip_by_global_norm scale scale_by_learning_rate scale_by_madgrad", RATE),
    **built("scale_by_rprop", RATE),
    **built("apply_every centralize identity keep_params_nonnegative normalize set_to_zero"),
    **built("normalize_by_update_norm scale_by_acprop scale_by_adadelta scale_by_adam zero_nans"),
    **built("scale_by_adamax scale_by_adan scale_by_ademamix scale_by_adopt scale_by_amsgrad"),
    **built("scale_by_belief scale_by_cocob scale_by_distance_over_gradients scale_by_galore"),
    **built("scale_by_factored_rms scale_by_lbfgs scale_by_lion scale_by_novograd"),
    **built("scale_by_optimistic_gradient scale_by_param_block_norm scale_by_param_block_rms"),
    **built("scale_by_radam scale_by_rms scale_by_rss scale_by_sign scale_by_simplified_ademamix"),
    **built("scale_by_sm3 scale_by_stddev scale_by_trust_ratio scale_by_yogi"),
    **built("scale_by_muon", weight_dimension_numbers=partial(jax.tree.map, lambda _: MATRIX)),
    **built("add_noise", RATE, 0.5, key=0),
    **built("scale_by_schedule", lambda n: RATE / (1 + n)),
    **built("stateless", lambda grads, _: grads),
    **built("stateless_with_tree_map", jnp.add),
    **built("snapshot", "norm", optax.tree.norm),
}
REFUSED = {
    **built("monitor", {"norm": optax.tree.norm}),
    "measure_with_ema": lambda: optax.monitor({"a": optax.measure_with_ema(optax.tree.norm, 0.5)}),
    **built("lookahead", SGD, 2, 0.5),
    **built("dpsgd", RATE, 1.0, 1.0, key=0),
    **built("differentially_private_aggregate", 1.0, 1.0, key=0),
    **built("sophia", RATE),
    "hutchinson_estimator_diag_hessian": contrib.hutchinson_estimator_diag_hessian,
    "sam in opaque mode": partial(contrib.sam, SGD, SGD, opaque_mode=True),
    "lookahead in a chain": lambda: optax.chain(optax.clip(1.0), optax.lookahead(SGD, 2, 0.5)),
}
NEED_THE_LOSS = {"momo", "momo_adam", "multi_transform", "partition", "polyak_sgd"}
NEED_THE_LOSS |= {"reduce_on_plateau", "scale_by_polyak"}
LINE_SEARCHES = {"chain", "lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"}
# Functions with no return annotation that do not build a transformation.
OTHERS = {"bias_correction", "matrix_inverse_pth_root", "schedule_free_eval_params"}
OTHERS |= {"update_infinity_moment", "update_moment", "update_moment_per_elem_norm"}


def by_hand(apply, params, optimizer, name=None):
    """Gives the optimizer the arguments that optax documents for it, and no others."""

    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return mse(apply({"params": params}, x), y)

        value, grads = jax.value_and_grad(loss)(params)
        extras = {"value": value} if name in NEED_THE_LOSS | LINE_SEARCHES else {}
        extras |= {"grad": grads, "value_fn": loss} if name in LINE_SEARCHES else {}
        updates, state = optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for x, y in DATA:
        params, state = step(params, state, x, y)
    return params


def test_the_tables_have_every_transformation():
    def may_build_one(x):
        if isinstance(x, type):
            return hasattr(x, "update") and hasattr(x, "gradient_transformation")
        if not inspect.isroutine(x) and not isinstance(x, partial | jax.stages.Wrapped):
            return False
        returned = inspect.signature(x).return_annotation
        return returned is inspect.Signature.empty or "GradientTransformation" in str(returned)

    exports = {name: x for name, x in (vars(optax) | vars(contrib)).items() if name[0] != "_"}
    found = {name for name, x in exports.items() if may_build_one(x)}
    assert found - OTHERS == {name for name in OPTIMIZERS | PARTS | REFUSED if " " not in name}


@pytest.fixture(scope="module")
def variables():
    return variables_of(LINEAR)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_equals_a_hand_written_loop(name, variables):
    optimizer = OPTIMIZERS[name]()
    found = last(make_loop(LINEAR, DATA, init=variables, optimizer=optimizer)).model_params
    assert_close(found, by_hand(LINEAR.apply, variables["params"], optimizer, name))
    moves = jax.tree.map(lambda a, b: np.abs(a - b).max(), found, variables["params"])
    assert max(moves.values()) > 1e-3


def test_the_parts_of_optimizers_equal_a_hand_written_loop(variables):
    def apply(variables, x):
        return x @ jnp.stack(list(variables["params"].values())).mean(0)

    params = dict.fromkeys(PARTS, variables["params"]["kernel"])
    parts = optax.partition({name: PARTS[name]() for name in PARTS}, {n: n for n in PARTS})
    optimizer = optax.chain(parts, optax.scale(-RATE))
    task = TrainTask(apply, optimizer, mse, DATA)
    found = last(TrainLoop({"params": params}, task, KEY, devices=1, stdout=False))
    assert_close(found.model_params, by_hand(apply, params, optimizer))


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_in_one_line(name, variables):
    with pytest.raises(ValueError, match="StepTask") as caught:
        next(make_loop(LINEAR, DATA, init=variables, optimizer=REFUSED[name]()))
    assert "\n" not in str(caught.value)
