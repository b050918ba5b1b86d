"""Python values as strict JSON, exactly and without pickle.

What JSON cannot say becomes an object with a `"$type"` key. Large arrays stay outside.
"""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from flax_extra._internal.trees import path_name, record

Location = tuple[str, ...]
Arrays = dict[Location, NDArray[Any]]

_TYPE = "$type"


def encode(position: Any) -> bytes:
    """Returns a data source's state as bytes, which another process can `decode`."""
    return json.dumps(to_json(position, ("data_state",))).encode()


def decode(message: bytes) -> Any:
    """Undoes `encode`."""
    return from_json(json.loads(message), {})


def to_json(value: Any, at: Location, arrays: Arrays | None = None) -> Any:
    """Returns `value` as JSON values.

    Args:
        value: What to encode.
        at: Where `value` stands in the checkpoint.
        arrays: Receives the numeric arrays. Without it they are spelled out in the JSON.
    """
    match value:
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = to_json(jax.random.key_data(value), at, arrays)
            return {_TYPE: "key", "impl": str(jax.random.key_impl(value)), "data": data}
        case jax.Array():
            return _encode_array(_to_host(value), at, arrays)
        case np.ndarray():
            # The user may write to it while a background save is still reading.
            return _encode_array(np.array(value, value.dtype.newbyteorder("=")), at, arrays)
        case np.generic():
            return {_TYPE: "scalar", "array": _encode_array(np.asarray(value), at, arrays)}
        case float() if not math.isfinite(value):
            return {_TYPE: "float", "value": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case complex():
            return {_TYPE: "complex", "value": repr(value)}
        case bytes():
            return {_TYPE: "bytes", "base64": base64.b64encode(value).decode()}
        case Mapping():
            return _encode_mapping(value, at, arrays)
        case tuple() if hasattr(value, "_asdict"):
            fields = _encode_mapping(value._asdict(), at, arrays)
            return {_TYPE: "record", "name": type(value).__name__, "fields": fields}
        case tuple():
            return {_TYPE: "tuple", "items": to_json(list(value), at, arrays)}
        case list():
            return [to_json(item, (*at, str(i)), arrays) for i, item in enumerate(value)]
    raise _unstorable(at, f"a {type(value).__name__}")


def from_json(value: Any, arrays: Arrays) -> Any:
    """Undoes `to_json`."""
    if isinstance(value, list):
        return [from_json(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    parts = {key: from_json(item, arrays) for key, item in value.items()}
    match parts.get(_TYPE):
        case None:
            return parts
        case "array":
            return _decode_array(parts, arrays)
        case "key":
            return jax.random.wrap_key_data(parts["data"], impl=parts["impl"])
        case "scalar":
            return parts["array"][()]
        case "float":
            return float(parts["value"])
        case "complex":
            return complex(parts["value"])
        case "bytes":
            return base64.b64decode(parts["base64"])
        case "dict":
            return dict(parts["items"])
        case "record":
            return record(parts["name"], parts["fields"])
        case "tuple":
            return tuple(parts["items"])
    raise ValueError(f"unknown {_TYPE} {parts[_TYPE]!r}")


def _encode_mapping(mapping: Mapping[Any, Any], at: Location, arrays: Arrays | None) -> Any:
    items = [
        [to_json(key, at), to_json(item, (*at, name), arrays)]
        for name, (key, item) in zip(_names(mapping), mapping.items(), strict=True)
    ]
    if all(isinstance(key, str) and key != _TYPE for key, _ in items):
        return dict(items)
    return {_TYPE: "dict", "items": items}


def _names(keys: Iterable[Any]) -> list[str]:
    """Spells keys so that Orbax, which joins them with dots, keeps them apart."""
    names = [re.sub(r"[^\w-]", _escape, str(key), flags=re.ASCII) or "%" for key in keys]
    return names if len(set(names)) == len(names) else [str(i) for i in range(len(names))]


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _to_host(array: jax.Array) -> NDArray[Any]:
    """Returns the whole of an array, which takes a collective if other processes have shards."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def _encode_array(array: NDArray[Any], at: Location, arrays: Arrays | None) -> Any:
    numeric = array.dtype == bool or jnp.issubdtype(array.dtype, np.number)
    if not numeric and array.dtype.kind not in "SUMm":
        raise _unstorable(at, f"an array of dtype {array.dtype}")
    dtype = array.dtype.name if numeric else array.dtype.str
    header = {_TYPE: "array", "dtype": dtype, "shape": list(array.shape)}
    if arrays is None or not numeric or array.size == 0:
        return {**header, "base64": base64.b64encode(array.tobytes()).decode()}
    # Orbax knows only some of the 8-bit floats and narrower integers.
    narrow = array.itemsize == 1 and array.dtype.name not in ("bool", "int8")
    arrays[at] = array.view(np.uint8) if narrow else array
    return {**header, "at": list(at)}


def _decode_array(parts: dict[str, Any], arrays: Arrays) -> NDArray[Any]:
    dtype: np.dtype[Any] = np.dtype(parts["dtype"])
    if "at" in parts:
        return arrays[tuple(parts["at"])].view(dtype)
    return np.ndarray(parts["shape"], dtype, bytearray(base64.b64decode(parts["base64"])))


def _unstorable(at: Location, what: str) -> ValueError:
    return ValueError(
        f"cannot store {path_name(at)}, which holds {what}: "
        "use arrays, numbers, strings and bytes, in dicts, lists and tuples"
    )
