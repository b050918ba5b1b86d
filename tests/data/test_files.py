import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits

from flax_extra.data import digits, read_idx
from tests.data.idx import CODES, idx_bytes

GOOD = idx_bytes(np.arange(24, dtype=np.uint8).reshape(2, 3, 4))


def test_digits_equal_scikit_learns():
    (images, labels), reference = digits(), load_digits()
    assert (images.dtype, labels.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(images * 16, reference.images[..., None])
    np.testing.assert_array_equal(labels, reference.target)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_of_every_type_whatever_the_name(tmp_path, dtype, pack):
    array = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "file.gz").write_bytes(pack(idx_bytes(array)))
    np.testing.assert_array_equal(read_idx(str(tmp_path / "file.gz")), array, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>404</html>", "not an IDX file"),
        (GOOD[:9], "truncated inside"),
        (GOOD[:-1], "truncated: .* 24 bytes .* but 23"),
        (GOOD + b"\0", "too long"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "too large.*8 GiB"),
        (b"\0\0\x08\x03" + bytes(4) + b"\xff" * 8, "too large"),
        (b"\0\0\x08\x21" + b"\0\0\0\x01" * 33 + b"\0", "too large.*32 axes"),
        (gzip.compress(GOOD, mtime=0)[:-9], "truncated or damaged"),
    ],
)
def test_bad_idx_files(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad is {message}"):
        read_idx(tmp_path / "bad")


@pytest.mark.parametrize(("promised", "message"), [(2, "too long"), (2**31, "truncated")])
def test_a_false_header_costs_no_memory(tmp_path, promised, message):
    header = b"\0\0\x08\x01" + struct.pack(">I", promised)
    (tmp_path / "bad.gz").write_bytes(gzip.compress(header + bytes(40_000_000), 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        read_idx(tmp_path / "bad.gz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8_000_000
