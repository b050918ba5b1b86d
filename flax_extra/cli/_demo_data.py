"""The demos' data, cut into a part to train on and a part held out."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flax_extra.data import digits, read_idx
from flax_extra.typing import PyTree

_MAX_HELD_OUT_ROWS = 32


class Examples(NamedTuple):
    inputs: PyTree
    targets: NDArray[Any]


def images(folder: Path | None) -> tuple[Examples, Examples]:
    """Returns images and labels: the embedded digits, or a folder's IDX files."""
    if folder is None:
        return _hold_out(Examples(*digits()))
    folder = folder.expanduser()
    if not folder.is_dir():
        raise ValueError(f"--data {folder} is not a folder: give the one that holds the IDX files")
    train = _read_pair(folder, ["train"])
    test = _read_pair(folder, ["t10k", "test"])
    if train is None:
        raise ValueError(
            f"{folder} holds no IDX files to train on: expected train-images-idx3-ubyte and "
            "train-labels-idx1-ubyte, gzipped or not"
        )
    if test is None:
        train, test = _hold_out(train)
    if train.inputs.shape[1:] != test.inputs.shape[1:]:
        raise ValueError(
            f"{folder}: the training images have shape {train.inputs.shape[1:]}, but the test "
            f"images {test.inputs.shape[1:]}: they must be of one data set"
        )
    scale = np.abs(train.inputs).max() or 1
    return Examples(train.inputs / scale, train.targets), Examples(
        test.inputs / scale, test.targets
    )


def text(file: Path | None, length: int) -> tuple[Examples, Examples]:
    """Returns rows of `length` bytes, with the file's last tenth held out."""
    content = _python_reference() if file is None else file.expanduser().read_bytes()
    length = min(length, len(content) // 10)
    if length < 2:
        raise ValueError(f"{file} has {len(content)} bytes: give a file of at least 20")
    tokens = np.frombuffer(content, np.uint8)
    train, held_out = np.split(tokens, [len(tokens) - len(tokens) // 10])
    windows = np.lib.stride_tricks.sliding_window_view
    train = windows(train, length)[:: max(1, length // 4)]
    held_out = windows(held_out, length)[::length]
    return Examples(train, train), Examples(held_out, held_out)


def read_text(file: Path) -> str:
    """Returns a UTF-8 file's text, without a byte-order mark and with "\\n" between lines."""
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"--data {file} is not UTF-8 text ({error}): save it as UTF-8") from error


def even_sample(held_out: NDArray[Any]) -> NDArray[Any]:
    """Keeps few enough rows that a pretrained model's evaluation takes seconds."""
    n_kept = min(len(held_out), _MAX_HELD_OUT_ROWS)
    return held_out[np.arange(n_kept) * len(held_out) // n_kept]


def without_control_characters(sample: str) -> str:
    """Drops the control characters that a model may emit."""
    return "".join(char for char in sample if char.isprintable() or char in "\n\t")


def _python_reference() -> bytes:
    from pydoc_data.topics import topics  # It is large, and only this demo wants it.

    return "\n".join(dict.fromkeys(topics.values())).encode()


def _hold_out(examples: Examples) -> tuple[Examples, Examples]:
    if len(examples.targets) < 5:
        raise ValueError(f"{len(examples.targets)} images are too few to hold some out: give 5")
    order = np.random.RandomState(0).permutation(len(examples.targets))
    held_out, train = np.split(order, [len(order) // 5])
    return Examples(*(a[train] for a in examples)), Examples(*(a[held_out] for a in examples))


def _read_pair(folder: Path, parts: list[str]) -> Examples | None:
    image_file, label_file = (_find(folder, parts, kind) for kind in ("images", "labels"))
    if image_file is None and label_file is None:
        return None
    if image_file is None or label_file is None:
        missing = "images" if image_file is None else "labels"
        raise ValueError(f"{image_file or label_file} has no IDX file of {missing} beside it")
    pixels = read_idx(image_file)
    labels = read_idx(label_file)
    if pixels.ndim not in (3, 4) or not pixels.size:
        raise ValueError(f"{image_file} must hold images, but its shape is {pixels.shape}")
    if labels.ndim != 1 or labels.dtype.kind == "f" or labels.min(initial=0) < 0:
        found = f"{labels.dtype} of shape {labels.shape}"
        raise ValueError(f"{label_file} must hold one class from 0 up an image, but holds {found}")
    if len(pixels) != len(labels):
        raise ValueError(
            f"{image_file} has {len(pixels)} images but {label_file} has {len(labels)} labels"
        )
    with_channels = pixels.reshape(*pixels.shape[:3], -1)
    return Examples(with_channels.astype(np.float32), labels.astype(np.int32))


def _find(folder: Path, parts: list[str], kind: str) -> Path | None:
    """Finds a file under any of its usual names, such as train-images.idx3-ubyte."""
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.is_file()
        and not path.name.startswith(".")
        and any(f"{part}-{kind}" in path.name.lower().replace("_", "-") for part in parts)
    ]
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} holds several files of {parts[0]} {kind} ({names}): keep one")
    return found[0] if found else None
