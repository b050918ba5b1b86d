"""Compares a function's outputs and gradients with those of a reference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_variables(model, x):
    """Variables without `init`'s compilation, and without its zeros, which would hide mistakes."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(
        normal(*leaf.shape, seed=seed) * np.float32(np.prod(leaf.shape[:-1] or 100) ** -0.5)
        for seed, leaf in enumerate(leaves)
    )


def n_weights(model, x):
    params = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def outputs_and_gradients(function, *args):
    def both(*args):
        outputs, backward = jax.vjp(function, *args)
        return outputs, backward(jnp.asarray(normal(*outputs.shape), outputs.dtype))

    return jax.jit(both)(*args)


def assert_close(found, wanted, tolerance=1e-5):
    """Compares each leaf to within `tolerance` of its largest entry."""

    def check(path, found, wanted):
        limit = tolerance * np.abs(wanted).max()
        assert found.shape == wanted.shape, path
        assert np.abs(np.subtract(found, wanted)).max() <= limit, path

    jax.tree.map_with_path(check, found, wanted)


def gradient_on_devices(loss, strategy, params, x):
    """The gradient of a loss summed over the rows of `x`, which two devices share."""
    mesh, rows = Mesh(np.array(jax.devices()[:2]), ("batch",)), PartitionSpec("batch")
    gradient = jax.grad(loss)
    if strategy == "shard_map":
        gradient = jax.shard_map(
            lambda *args: jax.lax.psum(jax.grad(loss)(*args), "batch"),
            mesh=mesh,
            in_specs=(PartitionSpec(), rows),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
    args = params, jax.device_put(x, NamedSharding(mesh, rows))
    compiled = jax.jit(gradient).lower(*args).compile()
    assert "all-gather" not in compiled.as_text(), "each device should keep to its own rows"
    return compiled(*args)


def step_memory(model, x):
    """The bytes of temporaries that a step of SGD needs, found without running it."""

    def step(variables, x):
        grads = jax.grad(lambda v: jnp.square(model.apply(v, x)).mean())(variables)
        return optax.tree.add_scale(variables, -0.1, grads), optax.tree.norm(grads)

    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    compiled = jax.jit(step, donate_argnums=0).lower(variables, x).compile()
    return compiled.memory_analysis().temp_size_in_bytes
