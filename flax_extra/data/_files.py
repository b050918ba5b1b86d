"""Data sets on disk."""

import gzip
import math
import os
import struct
import zlib
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_AXES = 32
_MOST_BYTES = 2**33
_CHUNK_BYTES = 2**20


def digits() -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Returns 1,797 handwritten digits: images `[1797, 8, 8, 1]` in 0 to 1, and their labels.

    The data is Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998),
    from the UCI Machine Learning Repository, under CC BY 4.0.
    """
    packed = resources.files("flax_extra.data").joinpath("digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).decode().splitlines(), delimiter=",")
    images = rows[:, :-1].reshape(-1, 8, 8, 1) / 16
    return images.astype(np.float32), rows[:, -1].astype(np.int32)


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Reads one file in MNIST's IDX format, gzipped or not, in the file's shape and type.

    Raises:
        ValueError: If the file is not IDX, is shorter or longer than its header says, or
            promises more than 32 axes or 8 GiB.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        # The name does not tell: browsers unpack a download and keep its name.
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return _read_array(file, path)
        try:
            with gzip.open(file) as unpacked:
                return _read_array(unpacked, path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is truncated or damaged ({error}): get the file again"
            ) from None


def _read_array(file: BinaryIO | gzip.GzipFile, path: Path) -> NDArray[np.generic]:
    dtype, shape = _read_header(file, path)
    start = file.tell()
    expected = math.prod(shape) * dtype.itemsize
    # The length is checked before anything is kept, so a false header costs no memory.
    found = 0
    while found <= expected and (chunk := file.read(_CHUNK_BYTES)):
        found += len(chunk)
    if found != expected:
        fault, count = ("truncated", found) if found < expected else ("too long", "more")
        raise ValueError(
            f"{path} is {fault}: its IDX header promises {expected} bytes for shape {shape}, "
            f"but {count} follow; get the file again"
        )
    file.seek(start)
    values = np.frombuffer(file.read(expected), dtype)
    return values.reshape(shape).astype(dtype.newbyteorder("="))


def _read_header(
    file: BinaryIO | gzip.GzipFile, path: Path
) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
        raise ValueError(
            f"{path} is not an IDX file (it starts with {magic + file.read(4)!r}): "
            "give a file such as train-images-idx3-ubyte.gz"
        )
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    n_axes = magic[3]
    sizes = file.read(4 * n_axes)
    if len(sizes) < 4 * n_axes:
        raise ValueError(f"{path} is truncated inside its IDX header: get the file again")
    shape = struct.unpack(f">{n_axes}I", sizes)
    if n_axes > _MOST_AXES or math.prod(filter(None, shape)) * dtype.itemsize > _MOST_BYTES:
        raise ValueError(
            f"{path} is too large: its IDX header promises shape {shape} of {dtype.name}, and the "
            f"limits are {_MOST_AXES} axes and {_MOST_BYTES >> 30} GiB; get the file again, or "
            "open an array that is really so large with numpy.memmap"
        )
    return dtype, shape
