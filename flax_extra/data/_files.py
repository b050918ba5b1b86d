"""Data sets on disk."""

import gzip
import math
import os
import struct
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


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
        ValueError: If the file is not IDX, or is shorter or longer than its header says.
    """
    path = Path(path).expanduser()
    content = _unpacked(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES or not content[3]:
        raise ValueError(
            f"{path} is not an IDX file (it starts with {content[:8]!r}): "
            "give a file such as train-images-idx3-ubyte.gz"
        )
    dtype, n_axes = np.dtype(_IDX_TYPES[content[2]]), content[3]
    header_size = 4 + 4 * n_axes
    if len(content) < header_size:
        raise ValueError(f"{path} is truncated inside its IDX header: get the file again")
    shape = struct.unpack_from(f">{n_axes}I", content, 4)
    expected, found = math.prod(shape) * dtype.itemsize, len(content) - header_size
    if found != expected:
        raise ValueError(
            f"{path} is {'truncated' if found < expected else 'too long'}: its IDX header promises "
            f"{expected} bytes for shape {shape}, but {found} follow; get the file again"
        )
    values = np.frombuffer(content, dtype, offset=header_size)
    return values.reshape(shape).astype(dtype.newbyteorder("="))


def _unpacked(path: Path) -> bytes:
    content = path.read_bytes()
    if not content.startswith(_GZIP_MAGIC):  # Browsers unpack a download and keep its name.
        return content
    try:
        return gzip.decompress(content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}): get the file again") from None
