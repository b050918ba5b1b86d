"""Records each layer's inputs and output gradients during one backward pass.

A tap is the identity on a layer's output, with a dummy argument. Its backward rule returns the
recording as that argument's gradient, so JAX carries it out of scans, branches and `remat`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal import jaxpr as _jaxpr
from flax_extra._internal.jax_internals import ClosedJaxpr, JaxprEqn
from flax_extra._internal.products import prefers_flat_rows
from flax_extra.optimizer._singd._uses import Use
from flax_extra.typing import PyTree


class Recording(NamedTuple):
    """What passed through a layer. `live` is 1 for a call that ran, and 0 for one that did not."""

    inputs: jax.Array
    output_grads: jax.Array
    live: jax.Array


_Summarise = Callable[[PyTree, Recording], PyTree]


class Probe(NamedTuple):
    """What a tap is given. Its arrays have a leading axis for each scan around the tap.

    Attributes:
        use: Where the tap is.
        summarise: Turns the context and one call's recording into what the tap returns.
        dummy: Zeros in the shape of that.
        context: The arrays that `summarise` needs.
    """

    use: Use
    summarise: _Summarise
    dummy: PyTree
    context: PyTree = None


def blank(use: Use) -> Recording:
    """Zeros in the shape of the recording of all of a use's calls."""
    loops = tuple(loop.length for loop in use.loops)
    inputs, outputs = map(_jaxpr.type_of, (use.eqn.invars[1 - use.operand], use.eqn.outvars[0]))

    def zeros(like: jax.core.ShapedArray) -> jax.Array:
        sharding = like.sharding if like.sharding.mesh.explicit_axes else None
        one_call = jnp.zeros(like.shape, _differentiable(like.dtype), out_sharding=sharding)
        return lax.broadcast(one_call, loops)

    return Recording(zeros(inputs), zeros(outputs), jnp.zeros(loops, jnp.float32))


def recorder(use: Use) -> Probe:
    """A probe that returns the recording as it is."""
    return Probe(use, lambda _, recording: recording, blank(use))


def run_tapped(
    jaxpr: ClosedJaxpr,
    args: Sequence[jax.Array],
    probes: Mapping[_jaxpr.Site, Probe],
    dummies: Mapping[_jaxpr.Site, PyTree],
) -> list[jax.Array]:
    """Evaluates a jaxpr with a tap for each probe. Differentiate it with respect to `dummies`."""
    rules = {site: functools.partial(_tapped, probe) for site, probe in probes.items()}
    extras = {site: (dummies[site], probe.context) for site, probe in probes.items()}
    return _jaxpr.evaluate(jaxpr, args, rules, extras)


def _differentiable(dtype: DTypeLike) -> DTypeLike:
    """Only floats have gradients, so indices travel as floats."""
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32


def _tapped(
    probe: Probe, eqn: JaxprEqn, left: ArrayLike, right: ArrayLike, extra: PyTree
) -> list[jax.Array]:
    inputs = jnp.asarray(left if probe.use.operand else right)
    inputs = lax.stop_gradient(inputs.astype(_differentiable(inputs.dtype)))
    return [_tap(probe.summarise, _product(eqn, left, right), inputs, *extra)]


def _product(eqn: JaxprEqn, left: ArrayLike, right: ArrayLike) -> jax.Array:
    """A tap takes a model's tuned product apart, so it does the same tuning itself."""
    x, kernel = jnp.asarray(left), jnp.asarray(right)
    is_dense = eqn.params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
    has_rows = is_dense and x.ndim > 2 and kernel.ndim == 2
    is_plain = jax.default_backend() == "cpu" and not jax.typeof(x).sharding.mesh.explicit_axes
    if not (has_rows and is_plain and prefers_flat_rows(x, kernel)):
        return _jaxpr.bind(eqn, left, right)[0]
    numbers = ((1,), (0,)), ((), ())
    [flat] = _jaxpr.bind(eqn, x.reshape(-1, len(kernel)), kernel, dimension_numbers=numbers)
    return flat.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(
    summarise: _Summarise, outputs: jax.Array, inputs: jax.Array, dummy: PyTree, context: PyTree
) -> jax.Array:
    return outputs


def _tap_forward(
    summarise: _Summarise, outputs: jax.Array, inputs: jax.Array, dummy: PyTree, context: PyTree
) -> tuple[jax.Array, PyTree]:
    return outputs, (inputs, context)


def _tap_backward(summarise: _Summarise, saved: PyTree, grads: jax.Array) -> tuple[PyTree, ...]:
    inputs, context = saved
    live = jnp.ones_like(grads, jnp.float32, shape=())
    return grads, None, summarise(context, Recording(inputs, grads, live)), None


_tap.defvjp(_tap_forward, _tap_backward)


def arranged(use: Use, recording: Recording) -> Recording:
    """A recording with the axes `[*stacked layers, calls, examples, positions, features]`.

    A look-up's one feature is its index, and `live` has one feature too.
    """
    arrange = functools.partial(_arranged_call, use)
    for _ in use.loops:
        arrange = jax.vmap(arrange)
    depths = range(len(use.loops))
    calls = [depth for depth in depths if not use.loops[depth].over_layers]

    def merge_calls(array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, calls, range(-3 - len(calls), -3))
        return array.reshape(*array.shape[: use.n_stacked], -1, *array.shape[-3:])

    return Recording(*map(merge_calls, arrange(recording)))


def replicated(fn: Callable[..., PyTree], recording: Recording, *args: PyTree) -> PyTree:
    """`fn(recording, *args)`, whole on every device, also where a mesh's axes are explicit."""
    mesh = jax.typeof(recording.output_grads).sharding.mesh
    if not mesh.explicit_axes:
        return fn(recording, *args)
    whole = NamedSharding(mesh, PartitionSpec())
    return auto_axes(fn, axes=mesh.explicit_axes, out_sharding=whole)(recording, *args)


def n_examples(use: Use) -> int:
    """The size of the first axis of the use's inputs that is neither features nor a stack."""
    shapes = jax.eval_shape(lambda: replicated(functools.partial(arranged, use), blank(use)))
    return int(shapes.live.shape[-3])


def _arranged_call(use: Use, recording: Recording) -> Recording:
    match use.eqn.primitive.name:
        case "dot_general":
            inputs, grads = _of_product(use, recording)
        case "conv_general_dilated":
            inputs, grads = _of_convolution(use, recording)
        case _:
            features = use.eqn.params["dimension_numbers"].offset_dims[0]
            inputs = _grouped(recording.inputs, 0, 1)
            grads = _grouped(
                _own_columns(use, jnp.moveaxis(recording.output_grads, features, -1)), 0, 1
            )
    return Recording(inputs, grads, jnp.broadcast_to(recording.live, (*inputs.shape[:-1], 1)))


def _own_columns(use: Use, grads: jax.Array) -> jax.Array:
    return grads if use.columns is None else grads[..., slice(*use.columns)]


def _grouped(array: jax.Array, n_stacked: int, n_features: int) -> jax.Array:
    """Reshapes to `[*stacked layers, examples, positions, features]`."""
    stack = array.shape[:n_stacked]
    rows = array.shape[n_stacked:-n_features] or (1,)
    return array.reshape(*stack, rows[0], math.prod(rows[1:]), math.prod(array.shape[-n_features:]))


def _of_product(use: Use, recording: Recording) -> tuple[jax.Array, jax.Array]:
    # Name each axis: a kernel's by its number, and an axis of rows by a number after those.
    contracted, paired = use.eqn.params["dimension_numbers"]
    kernel = use.operand
    data = 1 - use.operand
    shared = zip(contracted[data] + paired[data], contracted[kernel] + paired[kernel], strict=True)
    named = {data_axis: use.axes[kernel_axis] for data_axis, kernel_axis in shared}
    rank = len(use.layer.shape)
    data_axes = [named.get(axis, rank + axis) for axis in range(recording.inputs.ndim)]
    rows = [axis for axis in data_axes if axis >= rank]
    free = [axis for axis in use.axes if axis not in data_axes]
    result_axes = [use.axes[axis] for axis in paired[kernel]]
    result_axes += rows + free if kernel else free + rows

    stack, inputs, outputs = use.layout.split(tuple(range(rank)))
    stack = stack[min(use.axes) :]  # The rest were taken by scans.
    grads = _ordered(recording.output_grads, result_axes, [*stack, *rows, *outputs])
    features = _ordered(recording.inputs, data_axes, [*stack, *rows, *inputs])
    # Stacked layers may all read the same inputs.
    features = jnp.broadcast_to(features, grads.shape[: len(stack)] + features.shape[len(stack) :])
    return (
        _grouped(features, len(stack), len(inputs)),
        _grouped(_own_columns(use, grads), len(stack), len(outputs)),
    )


def _ordered(array: jax.Array, names: list[int], order: Sequence[int]) -> jax.Array:
    """Transposes named axes into `order`, with an axis of size 1 for a name that is absent."""
    array = array.transpose([names.index(name) for name in order if name in names])
    return jnp.expand_dims(array, [i for i, name in enumerate(order) if name not in names])


def _of_convolution(use: Use, recording: Recording) -> tuple[jax.Array, jax.Array]:
    params = use.eqn.params
    image_spec, _, result_spec = params["dimension_numbers"]
    image = recording.inputs.transpose(image_spec[0], *image_spec[2:], image_spec[1])
    grads = recording.output_grads.transpose(result_spec[0], *result_spec[2:], result_spec[1])
    if (groups := params["feature_group_count"]) > 1:
        image = image.reshape(*image.shape[:-1], groups, -1).mean(-2)
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in edges]
    patches = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    # Slicing one axis at a time takes the sum of the window's sides in slices, not their product.
    window = use.layer.shape[use.layout.n_stacked : -2]
    steps = zip(window, params["window_strides"], params["rhs_dilation"], strict=True)
    for axis, (size, stride, dilation) in enumerate(steps, start=1):
        span = (grads.shape[axis] - 1) * stride + 1
        starts = range(0, size * dilation, dilation)
        shifted = [lax.slice_in_dim(patches, at, at + span, stride, axis) for at in starts]
        patches = jnp.stack(shifted, axis=-1)
    return _grouped(patches, 0, 1 + len(window)), _grouped(_own_columns(use, grads), 0, 1)
