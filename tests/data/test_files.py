import gzip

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
        (gzip.compress(GOOD, mtime=0)[:-9], "truncated or damaged"),
    ],
)
def test_bad_idx_files(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad is {message}"):
        read_idx(tmp_path / "bad")
