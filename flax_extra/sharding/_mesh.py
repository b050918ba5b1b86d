"""Turns a loop's `devices`, `strategy` and `axis_name` into a mesh."""

from collections.abc import Sequence
from typing import get_args

import jax
import numpy as np
from jax.sharding import Mesh

from flax_extra._internal.checks import one_of
from flax_extra.state import Layout
from flax_extra.typing import Devices, Strategy

STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


def resolve(
    devices: Devices, strategy: Strategy, axis_name: str | Sequence[str]
) -> tuple[Layout, Mesh, tuple[str, ...]]:
    """Returns the layout, a mesh with Auto axes, and those of its axes that split the batch."""
    one_of("strategy", strategy, STRATEGIES)
    name = axis_name if isinstance(axis_name, str) else tuple(axis_name)
    if devices is None and not jax.sharding.get_mesh().empty:
        devices = jax.sharding.get_mesh()
    if not isinstance(devices, Mesh):
        axes = _as_tuple(name)
        if len(axes) != 1:
            raise ValueError(f"axis_name={name!r} is not one axis: pass a mesh as devices")
        chosen = _chosen_devices(devices)
        return Layout(chosen, strategy, name), Mesh(np.array(chosen), axes), axes
    if name == "batch" and name not in devices.axis_names:
        name = devices.axis_names[0]
    axes = _as_tuple(name)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis_name must name distinct axes of the mesh, but got {name!r}: "
            f"choose among {devices.axis_names}"
        )
    for axis in axes:
        one_of("axis_name", axis, devices.axis_names)
    if strategy == "pmap" and (others := [a for a in devices.axis_names if a not in axes]):
        raise ValueError(
            f'strategy="pmap" splits only the batch, but the mesh also has the axis {others[0]!r}: '
            'use "jit" or "fsdp", or a mesh without it'
        )
    _check_even_shares(list(devices.devices.flat))
    # Under Explicit axes, which `jax.make_mesh` gives, layers such as `nn.Embed` raise.
    return Layout(devices, strategy, name), Mesh(devices.devices, devices.axis_names), axes


def _as_tuple(name: str | tuple[str, ...]) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else name


def _chosen_devices(devices: "Sequence[jax.Device] | int | None") -> "tuple[jax.Device, ...]":
    available = jax.devices()
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= len(available):
            raise ValueError(
                f"devices={devices}, but JAX has {len(available)}: ask for 1 to {len(available)}, "
                "or emulate more with XLA_FLAGS=--xla_force_host_platform_device_count=N"
            )
        devices = available[:devices]
    elif isinstance(devices, jax.Device):
        devices = [devices]
    chosen = list(available if devices is None else devices)
    all_devices = all(isinstance(device, jax.Device) for device in chosen)
    if not chosen or not all_devices or len(set(chosen)) < len(chosen):
        raise ValueError(
            f"devices must be a count, a mesh or distinct jax.devices(), but got {devices!r}"
        )
    _check_even_shares(chosen)
    # Each process's share of a batch must land on its own devices, in the processes' order.
    return tuple(sorted(chosen, key=lambda device: device.process_index))


def _check_even_shares(devices: "Sequence[jax.Device]") -> None:
    counts = np.bincount([each.process_index for each in devices], minlength=jax.process_count())
    if len(set(counts)) > 1:
        raise ValueError(
            f"devices must hold as many from each process, but the counts are {counts.tolist()}: "
            "leave devices out to use them all"
        )
