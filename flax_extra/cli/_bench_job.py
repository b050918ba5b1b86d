"""`flax-extra bench`: builds the model, the batch and the optimizer, and prints the result."""

import argparse
import contextlib
import functools
import inspect
import json
import math
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
from flax import linen as nn

from flax_extra._internal.checks import whole_number
from flax_extra.benchmark import check_memory, measure
from flax_extra.model import RNNLM, AlexNet
from flax_extra.optimizer import singd


class _Workload(NamedTuple):
    """A model, and the inputs that it gets where the options do not say."""

    model: Any
    shape: tuple[int, ...] | None = None
    batch_size: int = 32
    dtype: str = "float32"
    n_integers: int = 2


_BUILT_IN = {
    "alexnet": _Workload(AlexNet(), (224, 224, 3), batch_size=128),
    "rnnlm": _Workload(RNNLM(vocab_size=256, d_model=128), (256,), dtype="int32", n_integers=256),
}
_OPTIMIZERS: dict[str, Callable[[float], Any]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": optax.adamw,
    "singd": singd,
    "singd-diagonal": functools.partial(singd, structures=("diagonal", "diagonal")),
}


def print_measurement(args: argparse.Namespace) -> None:
    n_runs = whole_number("--runs", args.runs)
    # What a user's own code prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        workload = _BUILT_IN.get(args.model) or _Workload(_model_from_factory(args.model))
        inputs = _inputs(workload, args)
        result = measure(
            workload.model,
            inputs,
            n_runs=n_runs,
            optimizer=_OPTIMIZERS[args.optimizer](1e-3),
            precision=args.precision,
            devices=args.devices,
        )
    settings = {
        "model": args.model,
        "input_shape": list(inputs.shape[1:]),
        "optimizer": args.optimizer,
        "precision": args.precision,
    }
    if args.json:
        print(json.dumps(settings | result.to_dict()))
    else:
        precision = f" in {args.precision}" if args.precision else ""
        print(f"{args.model} on {list(inputs.shape)}{precision}, with {args.optimizer}\n{result}")


def _inputs(workload: _Workload, args: argparse.Namespace) -> np.ndarray:
    if (example := args.input_shape or workload.shape) is None:
        raise ValueError(f"{args.model} needs --input-shape, such as --input-shape 28,28,1")
    batch_size = workload.batch_size if args.batch_size is None else args.batch_size
    shape = (whole_number("--batch-size", batch_size), *example)
    dtype = np.dtype(args.input_dtype or workload.dtype)
    random = np.random.default_rng(0)
    # It is held here, copied for JAX, and put on the device.
    n_bytes = 3 * math.prod(shape) * dtype.itemsize
    check_memory(f"a batch of shape {list(shape)}", n_bytes, "cpu")
    if dtype == np.float32:
        return random.random(shape, np.float32) * 2 - 1
    return random.integers(0, workload.n_integers, shape, dtype)


def _model_from_factory(name: str) -> Any:
    """Returns the model that `module:factory` builds."""
    # Here, so that the built-in models run on a JAX that flax.nnx has not caught up with.
    from flax import nnx

    from flax_extra.nnx import Adapter, adapt

    factory = _resolve(name)
    if isinstance(factory, nn.Module | Adapter):
        return factory
    if not callable(factory):
        raise ValueError(f"{name} must be a function or a class, but is {factory!r}")
    signature = inspect.signature(factory)
    keywords = ["rngs"] if "rngs" in signature.parameters else []
    try:
        signature.bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise ValueError(f"{name}: {error}; name a function that builds the model") from None
    if keywords:
        return adapt(lambda rngs: factory(rngs=rngs))
    model = factory()
    return adapt(lambda _: factory()) if isinstance(model, nnx.Module) else model


def _resolve(name: str) -> Any:
    if ":" not in name:
        raise ValueError(f"unknown model {name!r}: choose {', '.join(_BUILT_IN)} or module:factory")
    # As `python -m` does; an installed script would not look here.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load {name}: {error}") from error
