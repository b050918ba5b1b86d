"""Text, images and histograms as the fields of TensorBoard's `Summary.Value`."""

import io
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

SummaryFields = dict[str, object]

_N_BUCKETS = 30


def text_summary(text: str) -> SummaryFields:
    """Returns the summary that the text dashboard reads."""
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, but got a {type(text).__name__}: pass str(...)")
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.encode(errors="backslashreplace")]},
    }


def image_summary(image: ArrayLike) -> SummaryFields:
    """Returns the summary of one image, or of a batch laid out as a grid."""
    try:
        from PIL import Image
    except ModuleNotFoundError:
        message = "SummaryWriter.image needs the package pillow: run `pip install pillow`"
        raise ModuleNotFoundError(message, name="PIL") from None

    pixels = _grid(_as_bytes(_as_images(np.asarray(image))))
    height, width, n_channels = pixels.shape
    png = io.BytesIO()
    Image.fromarray(pixels[..., 0] if n_channels == 1 else pixels).save(png, format="png")
    size = {"height": height, "width": width, "colorspace": n_channels}
    return {"image": {**size, "encoded_image_string": png.getvalue()}}


def histogram_summary(array: ArrayLike) -> SummaryFields:
    """Returns the summary of the finite values, in buckets of one width."""
    values = np.asarray(array, np.float64)
    values = values[np.isfinite(values)]
    if not values.size:
        return {"histo": {}}
    low = values.min()
    high = values.max()
    edges = np.linspace(low, high, 1 + (_N_BUCKETS if high > low else 1))
    moments = {"num": values.size, "sum": values.sum(), "sum_squares": values @ values}
    buckets = {
        "bucket_limit": edges[1:].tolist(),
        "bucket": np.histogram(values, edges)[0].tolist(),
    }
    return {"histo": {"min": low, "max": high, **moments, **buckets}}


def _as_images(image: NDArray[np.generic]) -> NDArray[np.generic]:
    batch = image[..., None] if image.ndim == 2 else image
    batch = batch[None] if batch.ndim == 3 else batch
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3, 4) or not batch.size:
        raise ValueError(
            "image must have the shape [height, width], [height, width, channels] or [images, "
            f"height, width, channels], with 1, 3 or 4 channels, but has {image.shape}: "
            "for a batch of grey images pass images[..., None]"
        )
    return batch


def _as_bytes(images: NDArray[np.generic]) -> NDArray[np.uint8]:
    white = 255 if images.dtype.kind in "iu" else 1
    shades = np.clip(np.nan_to_num(images.astype(np.float32)), 0, white)
    pixels: NDArray[np.uint8] = np.rint(shades * (255 / white)).astype(np.uint8)
    return pixels


def _grid(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    n_images, height, width, n_channels = images.shape
    n_columns = math.ceil(math.sqrt(n_images))
    padded = np.pad(images, [(0, -n_images % n_columns), (0, 0), (0, 0), (0, 0)])
    rows = padded.reshape(-1, n_columns, height, width, n_channels).swapaxes(1, 2)
    return rows.reshape(-1, n_columns * width, n_channels)
