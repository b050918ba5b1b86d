"""Weights as safetensors files, which other libraries read and write too."""

import difflib
import fnmatch
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

from flax_extra._internal.checks import floating_dtype, optional_import
from flax_extra._internal.files import local_folder, replacing, whole_copy, whole_files, write_whole
from flax_extra._internal.hub import HUB_NAME, ModelFiles
from flax_extra._internal.trees import by_name, leaves, path_name, to_host, with_leaves
from flax_extra._runtime.processes import on_first
from flax_extra.state import Checkpoint
from flax_extra.typing import PyTree

__all__ = ["load_weights", "save_weights"]

Tensor: TypeAlias = NDArray[Any]
Rename: TypeAlias = Callable[[str], str | tuple[str, Callable[[Tensor], ArrayLike]] | None]

# The types that the safetensors package both writes from NumPy and reads back.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_MODEL_FILE = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
# What marks one shard of several, as in model-00001-of-00002.safetensors.
_SHARD_NUMBER = re.compile(r"-\d+-of-0*(?!1\.)[1-9]\d*(?=\.)")


class StoredTensor(NamedTuple):
    """A tensor of a safetensors file, which has not been read yet."""

    file: Path
    name: str
    shape: tuple[int, ...]
    kind: str

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind not in _DTYPES:
            raise ValueError(
                f"{self.name} in {self.file} has the type {self.kind}, which cannot be read: use a "
                "bfloat16 or float32 copy of the weights, or drop it with rename="
            )
        return np.dtype(_DTYPES[self.kind])

    def read(self) -> Tensor:
        dtype = self.dtype
        # The pages that were read count as the process's memory for as long as the file is open.
        with _opened(self.file) as opened:
            return np.asarray(opened.get_tensor(self.name), dtype)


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
        _set_index_aside(_with_links_kept(path))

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
        stored = list(_stored_tensors(source))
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


def model_tensors(files: ModelFiles) -> list[StoredTensor]:
    """Lists a pretrained model's tensors. On the hub, this downloads them."""
    file = files.find(_MODEL_FILE)
    if file is not None:
        _check_not_superseded(file)
        return list(_stored_tensors(file))
    if files.folder is not None:
        return list(_stored_tensors(files.folder))
    # Where there is no index either, it is the single file whose absence is explained.
    index = files.find(_MODEL_FILE + _INDEX_SUFFIX)
    if index is None:
        return list(_stored_tensors(files.get(_MODEL_FILE)))
    for shard in _read_index(index):
        files.get(shard.name)
    return list(_stored_tensors(index))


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


def _read_index(index: Path) -> dict[Path, list[str]]:
    """Returns the shards that an index lists, each with the names of its tensors."""
    shards: dict[Path, list[str]] = {}
    try:
        for name, shard in json.loads(index.read_bytes())["weight_map"].items():
            shards.setdefault(index.with_name(PurePosixPath(shard).name), []).append(name)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is not JSON with a weight_map ({error!r}): download it again"
        ) from error
    return shards


def _check_not_superseded(file: Path) -> None:
    """Raises if other weights were saved as shards, under the name of `file`, after it.

    transformers leaves the file there, and goes on reading it. Copying a folder changes its files'
    times, so those are no proof that the shards are the newer weights.
    """
    index = file.with_name(file.name + _INDEX_SUFFIX)

    def is_newer(other: Path) -> bool:
        return other.is_file() and other.stat().st_mtime_ns > file.stat().st_mtime_ns

    if (
        is_newer(index)
        and all(map(is_newer, _read_index(index)))
        and not _same_tensors(file, index)
    ):
        raise ValueError(
            f"{file.parent} holds several sets of weights: {file.name}, and other ones in the "
            f"shards of {index.name}, which look newer. Move {file.name} away to use the shards, "
            "or the index to use that file"
        )


def _with_links_kept(path: str | os.PathLike[str]) -> Path:
    """A file in the hub's cache is a link, whose index and shards lie beside the link."""
    target = local_folder("path", path)
    given = Path(path).expanduser()
    return given.absolute() if given.is_symlink() else target


def _set_index_aside(file: Path) -> None:
    index = file.with_name(file.name + _INDEX_SUFFIX)
    if index.is_file():
        names = (index.with_name(f"{index.name}.replaced-{n}") for n in itertools.count(1))
        free_name = next(name for name in names if not name.exists())
        write_whole(free_name, index.read_bytes())  # A mounted bucket may not rename.
        index.unlink()


def _safetensors(module: str = "safetensors") -> ModuleType:
    return optional_import(module, needed_for="reading or writing weights")


def stored_as(name: str, leaf: ArrayLike, dtype: DTypeLike | None) -> Tensor:
    """Returns an array as a file holds it, in `dtype` if it is of floating point."""
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise ValueError(f"{name} is a random key: leave it out, or pass its key_data")
    # The safetensors package writes an array's memory as it lies, whatever its strides.
    tensor = np.asarray(to_host(leaf), order="C")
    if dtype is not None and jnp.issubdtype(tensor.dtype, jnp.floating):
        tensor = _cast(name, tensor, dtype)
    if tensor.dtype.name not in _DTYPES.values():
        raise ValueError(
            f"{name} has the type {tensor.dtype}, which cannot be saved: leave it out, or convert "
            f"it to one of {', '.join(_DTYPES.values())}"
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
            _safetensors("safetensors.numpy").save_file(tensors, partial)
            partial.chmod(usual_mode)
    except _safetensors().SafetensorError as error:
        raise OSError(f"{file} could not be written: {error}") from error


def _stored_tensors(source: Path) -> Iterator[StoredTensor]:
    for file, listed in _files(source).items():
        with _opened(file) as opened:
            names = opened.keys()
            if absent := sorted(set(listed) - set(names)):
                raise ValueError(
                    f"{file} lacks {', '.join(absent)}, which its index lists: download it again"
                )
            for name in names:
                header = opened.get_slice(name)
                yield StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())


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


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    safetensors = _safetensors()
    try:
        with safetensors.safe_open(file, framework="np") as opened:
            yield opened
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is truncated, damaged or not a safetensors file ({error}): "
            "download or save it again"
        ) from error


def _files(source: Path) -> Mapping[Path, Sequence[str]]:
    """The files to read, each with the tensors that an index says it holds."""
    if not (source.exists() or whole_copy(source)):
        raise FileNotFoundError(f"{source} does not exist: give a safetensors file or its folder")
    chosen = _weights_in(source) if source.is_dir() else source
    if _INDEX_SUFFIX in chosen.name:
        return _shards(chosen)
    return {whole_copy(chosen) or chosen: ()}


def _weights_in(folder: Path) -> Path:
    """The file or the index that stands for a folder."""
    files = whole_files(folder, "[!.]*.safetensors")
    unsharded = [file for file in files if not _SHARD_NUMBER.search(file.name)]
    indexes = []
    for index in sorted(folder.glob(f"[!.]*.safetensors{_INDEX_SUFFIX}")):
        # As in transformers, a file takes the place of the shards of its own name.
        file = index.with_name(index.name.removesuffix(_INDEX_SUFFIX))
        if file in files and file not in _read_index(index):
            _check_not_superseded(file)
        else:
            indexes.append(index)

    if len(indexes) == 1:
        candidates = indexes + [file for file in unsharded if _contradicts(file, indexes[0])]
    else:
        candidates = indexes or unsharded
    if not indexes and any(folder / _SHARD_NUMBER.sub("", f.name) not in files for f in files):
        raise FileNotFoundError(
            f"{folder} holds shards without their .safetensors{_INDEX_SUFFIX}: put it beside them"
        )
    if not candidates:
        raise FileNotFoundError(f"{folder} holds no .safetensors file: give the folder that does")
    if len(candidates) > 1:
        names = ", ".join(file.name for file in candidates)
        raise ValueError(f"{folder} holds several sets of weights ({names}): keep or name one")
    return candidates[0]


def _contradicts(file: Path, index: Path) -> bool:
    """Whether a file that is no shard has other values for the index's tensors.

    An adapter beside its base does not, since its tensors have other names.
    """
    shards = _read_index(index)
    if file in shards:
        return False
    with _opened(file) as opened:
        shared = set(opened.keys()).intersection(itertools.chain(*shards.values()))
    return bool(shared) and not _same_tensors(file, index)


def _same_tensors(file: Path, index: Path) -> bool:
    whole = {tensor.name: tensor for tensor in _stored_tensors(file)}
    sharded = {tensor.name: tensor for tensor in _stored_tensors(index)}
    if whole.keys() != sharded.keys():
        return False
    return all(np.array_equal(whole[name].read(), sharded[name].read()) for name in whole)


def _shards(index: Path) -> dict[Path, list[str]]:
    shards = _read_index(index)
    if absent := sorted(shard.name for shard in shards if not shard.is_file()):
        raise FileNotFoundError(
            f"{index.parent} lacks {', '.join(absent)}, which its index lists: download all shards"
        )
    return shards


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
