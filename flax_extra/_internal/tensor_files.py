"""Finds the safetensors files of a folder, an index or a hub's model, and lists their tensors."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.checks import optional_import
from flax_extra._internal.files import whole_copy, whole_files, write_whole
from flax_extra._internal.hub import ModelFiles

Tensor: TypeAlias = NDArray[Any]
# The types that the safetensors package both writes from NumPy and reads back.
DTYPES = {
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
        if self.kind not in DTYPES:
            raise ValueError(
                f"{self.name} in {self.file} has the type {self.kind}, which cannot be read: use a "
                "bfloat16 or float32 copy of the weights, or drop it with rename="
            )
        return np.dtype(DTYPES[self.kind])

    def read(self) -> Tensor:
        dtype = self.dtype
        # The pages that were read count as the process's memory for as long as the file is open.
        with _opened(self.file) as opened:
            return np.asarray(opened.get_tensor(self.name), dtype)


def model_tensors(files: ModelFiles) -> list[StoredTensor]:
    """Lists a pretrained model's tensors. On the hub, this downloads them."""
    file = files.find(_MODEL_FILE)
    if file is not None:
        _check_not_superseded(file)
        return list(stored_tensors(file))
    if files.folder is not None:
        return list(stored_tensors(files.folder))
    # Where there is no index either, it is the single file whose absence is explained.
    index = files.find(_MODEL_FILE + _INDEX_SUFFIX)
    if index is None:
        return list(stored_tensors(files.get(_MODEL_FILE)))
    for shard in _read_index(index):
        files.get(shard.name)
    return list(stored_tensors(index))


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


def set_index_aside(file: Path) -> None:
    index = file.with_name(file.name + _INDEX_SUFFIX)
    if index.is_file():
        names = (index.with_name(f"{index.name}.replaced-{n}") for n in itertools.count(1))
        free_name = next(name for name in names if not name.exists())
        write_whole(free_name, index.read_bytes())  # A mounted bucket may not rename.
        index.unlink()


def import_safetensors(module: str = "safetensors") -> ModuleType:
    return optional_import(module, needed_for="reading or writing weights")


def stored_tensors(source: Path) -> Iterator[StoredTensor]:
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


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    safetensors = import_safetensors()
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
    whole = {tensor.name: tensor for tensor in stored_tensors(file)}
    sharded = {tensor.name: tensor for tensor in stored_tensors(index)}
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
