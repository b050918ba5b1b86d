"""Weights as safetensors files, which other libraries read and write too."""

import difflib
import fnmatch
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from flax_extra._internal.checks import floating_dtype
from flax_extra._internal.files import local_folder, replacing
from flax_extra._internal.hub import HUB_NAME, ModelFiles
from flax_extra._internal.tensor_files import (
    DTYPES,
    StoredTensor,
    Tensor,
    import_safetensors,
    model_tensors,
    set_index_aside,
    stored_tensors,
)
from flax_extra._internal.trees import by_name, leaves, path_name, to_host, with_leaves
from flax_extra._runtime.processes import on_first
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree

__all__ = ["load_weights", "save_weights"]

Rename: TypeAlias = Callable[[str], str | tuple[str, Callable[[Tensor], ArrayLike]] | None]


def save_weights(
    path: str | os.PathLike[str], tree: PyTree, *, dtype: DTypeLike | None = None
) -> None:
    """Writes the arrays of `tree` to a safetensors file, under their "/"-joined paths.

    The file is replaced in one move, and equal weights give equal bytes. With several processes,
    all of them call this and the first one writes. If the folder held these weights as shards,
    their index gets the suffix `.replaced-1`, so that no reader prefers them. The shards stay.

    Args:
        path: The file to write, such as `"adapter.safetensors"`.
        tree: Variables, parameters, or any other arrays in nested containers.
        dtype: The type to store floating-point arrays in. By default each keeps its own.
    """
    if isinstance(tree, Checkpoint):
        raise ValueError(
            "tree must hold arrays, but got a Checkpoint: pass its eval_variables to ship the "
            "model, its trainable_params for adapters alone, or store it all with a "
            "CheckpointFileWriter"
        )
    file = local_folder("path", path)
    target = None if dtype is None else floating_dtype("dtype", dtype)
    tensors: dict[str, Tensor] = {}
    for keys, leaf in leaves(tree, ()):
        name = path_name(keys)
        if name in tensors:
            raise ValueError(f"tree has two arrays whose path is {name}: rename one of them")
        tensors[name] = stored_as(name, leaf, target)
    if not tensors or "" in tensors:
        found = "a bare array" if tensors else repr(tree)
        raise ValueError(f"tree must hold named arrays, such as {{'w': w}}, but got {found}")

    def write() -> None:
        _write(file, tensors)
        set_index_aside(_with_links_kept(path))

    on_first(write)


def load_weights(
    path: str | os.PathLike[str],
    like: PyTree = None,
    *,
    rename: Rename | None = None,
    missing: str | Sequence[str] | None = None,
) -> PyTree:
    """Reads safetensors weights into a nested tree.

    Args:
        path: A file, an index of shards, a folder that holds one of those, or a model's name on
            the Hugging Face hub, as `"owner/name"`.
        like: Variables, or their shapes from `jax.eval_shape`. Every name and shape is checked
            against it, and the result takes its structure, shardings and floating-point types.
            Without it, the result is nested dicts of NumPy arrays in the stored types.
        rename: Takes a tensor's name in the file. It returns a "/"-joined path, `(path, function)`
            to also transform the array, or `None` to drop the tensor.
        missing: A glob, or a list of globs, of the paths that keep `like`'s values, such as a new
            head's. Whatever the file holds at those paths is dropped.

    Raises:
        ValueError: If a file is damaged, tensors are missing, unexpected or misshapen, or a folder
            holds several sets of weights.
    """
    wanted = by_name(like)
    globs = _checked_globs(missing, wanted)
    if _is_hub_name(path):
        source: str | Path = os.fspath(path)
        stored = model_tensors(ModelFiles(path))
    else:
        source = _with_links_kept(path)
        stored = list(stored_tensors(source))
    tensors = _read(source, stored, rename, globs)
    if like is None:
        return _nested(source, tensors)
    loaded = {name: leaf for name, leaf in wanted.items() if not _matches(name, globs)}
    if problems := mismatches(tensors, loaded):
        raise ValueError(
            f"{source} does not fit like: {problems}. Pass the variables of the model that it was "
            "saved from, use rename= to move, transform or drop tensors, or name in missing= those "
            "that keep like's values"
        )
    fitted = {name: _fitted(name, tensors.pop(name), leaf) for name, leaf in loaded.items()}
    return with_leaves(like, fitted)


def mismatches(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Lists every missing, unexpected and misshapen tensor. It is empty if there are none."""
    kinds = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "misshapen": [
            f"{name} is {found[name].shape} and should be {np.shape(leaf)}"
            for name, leaf in wanted.items()
            if name in found and found[name].shape != np.shape(leaf)
        ],
    }
    return "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names)


def _is_hub_name(path: object) -> bool:
    """A mistyped path in a folder that exists is not sent to the hub."""
    if not isinstance(path, str) or path.endswith((".safetensors", ".json")):
        return False
    return bool(HUB_NAME.fullmatch(path)) and not Path(path).parent.exists()


def _checked_globs(missing: object, wanted: Mapping[str, object]) -> Sequence[str]:
    if missing is None:
        return ()
    globs = [missing] if isinstance(missing, str) else missing
    if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
        raise ValueError(
            f'missing must be a glob such as "*/head/*", or a list of them, but got {missing!r}'
        )
    for glob in globs:
        if not wanted:
            raise ValueError(f"missing={glob!r} keeps like's values: pass the variables as like")
        names = [name for name in wanted if _matches(name, [glob])]
        if not names:
            nearest = ", ".join(difflib.get_close_matches(glob, wanted, 5, cutoff=0))
            raise ValueError(
                f"missing={glob!r} matches nothing in like: a glob must match a whole path, "
                f"such as {nearest}"
            )
        if any(isinstance(wanted[name], jax.ShapeDtypeStruct) for name in names):
            raise ValueError(
                f"missing={glob!r} keeps like's values, but like has only shapes there: "
                "pass the variables that model.init gives"
            )
    return globs


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def _with_links_kept(path: str | os.PathLike[str]) -> Path:
    """A file in the hub's cache is a link, whose index and shards lie beside the link."""
    target = local_folder("path", path)
    given = Path(path).expanduser()
    return given.absolute() if given.is_symlink() else target


def stored_as(name: str, leaf: ArrayLike, dtype: DTypeLike | None) -> Tensor:
    """Returns an array as a file holds it, in `dtype` if it is of floating point."""
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise ValueError(f"{name} is a random key: leave it out, or pass its key_data")
    # The safetensors package writes an array's memory as it lies, whatever its strides.
    tensor = np.asarray(to_host(leaf), order="C")
    if dtype is not None and jnp.issubdtype(tensor.dtype, jnp.floating):
        tensor = _cast(name, tensor, dtype)
    if tensor.dtype.name not in DTYPES.values():
        raise ValueError(
            f"{name} has the type {tensor.dtype}, which cannot be saved: leave it out, or convert "
            f"it to one of {', '.join(DTYPES.values())}"
        )
    return tensor


def _cast(name: str, tensor: Tensor, dtype: DTypeLike) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore"):
        converted = tensor.astype(dtype)
    if (too_large := tensor[np.isinf(converted) & np.isfinite(tensor)]).size:
        raise ValueError(
            f"{name} holds {float(too_large[0]):g}, which is too large for {converted.dtype}: "
            f"keep it in {tensor.dtype}"
        )
    return converted


def _write(file: Path, tensors: Mapping[str, Tensor]) -> None:
    if file.is_dir():
        raise ValueError(f"{file} is a folder: name a file, such as {file / 'model.safetensors'}")
    try:
        with replacing(file) as partial:
            # The safetensors package makes a file that only its owner can read.
            usual_mode = partial.stat().st_mode
            import_safetensors("safetensors.numpy").save_file(tensors, partial)
            partial.chmod(usual_mode)
    except import_safetensors().SafetensorError as error:
        raise OSError(f"{file} could not be written: {error}") from error


def _read(
    source: str | Path,
    listed: Sequence[StoredTensor],
    rename: Rename | None,
    dropped: Sequence[str],
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    names: dict[str, str] = {}
    for stored in listed:
        if (target := _target(stored.name, rename)) is None:
            continue
        path, transform = target
        if _matches(path, dropped):
            continue
        if path in tensors:
            raise ValueError(
                f"{source} gives {path} twice, from {names[path]} and {stored.name}: "
                "make rename return another path, or None, for one of them"
            )
        tensors[path] = np.asarray(transform(stored.read()))
        names[path] = stored.name
    return tensors


def _target(name: str, rename: Rename | None) -> tuple[str, Callable[[Tensor], ArrayLike]] | None:
    match answer := name if rename is None else rename(name):
        case None:
            return None
        case str(path):
            return path, np.asarray
        case (str(path), transform) if callable(transform):
            return path, transform
    raise ValueError(
        f"rename must return a path, (path, function) or None, but gave {answer!r} for {name}"
    )


def _nested(source: str | Path, tensors: Mapping[str, Tensor]) -> PyTree:
    paths = {tuple(name.split("/")): tensor for name, tensor in tensors.items()}
    if clashes := paths.keys() & {path[:end] for path in paths for end in range(1, len(path))}:
        raise ValueError(
            f"{source} has both a tensor {path_name(min(clashes))} and tensors under that path: "
            "move one with rename="
        )
    return unflatten_dict(paths)


def _fitted(name: str, tensor: Tensor, like: jax.Array) -> Tensor | jax.Array:
    """Gives a tensor the floating-point type and the placement of `like`."""
    dtype = like.dtype if hasattr(like, "dtype") else np.result_type(like)
    if jnp.issubdtype(tensor.dtype, jnp.floating):
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(
                f"{name} is stored as {tensor.dtype}, but like has {dtype}: "
                "convert it with a function from rename="
            )
        tensor = _cast(name, tensor, dtype)
    if isinstance(like, jax.Array) and not (like.committed or len(like.devices()) > 1):
        return jnp.asarray(tensor)
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `jax.eval_shape` names a mesh's axes but not its devices, which are those in scope.
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else NamedSharding(mesh, sharding.spec)
    if sharding is None:
        return tensor
    return jax.make_array_from_callback(tensor.shape, sharding, lambda index: tensor[index])
