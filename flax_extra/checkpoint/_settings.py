"""The settings that describe a run: as they are stored, named, shown and compared."""

import argparse
import dataclasses
import enum
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import jax
import numpy as np

from flax_extra._internal.json_values import Json
from flax_extra._internal.output import printable, short_name

Settings: TypeAlias = dict[str, Json]

# An absolute path within a longer text, as in "--data=/home/me/set" or "file:///home/me/set".
_INNER_PATH = re.compile(r"(?:(?<=[\s=,;])|(?<=file://))/[\w.-]+/[^\s,;]*")


def as_settings(given: object) -> Settings | None:
    """Returns a copy in JSON values, or raises and names the setting that has no such form."""
    if given is None:
        return None
    fields = _fields(given)
    if fields is None:
        raise ValueError(
            "settings must be a dict, a dataclass or an argparse.Namespace, but got a "
            f'{type(given).__name__}: name each value, as in settings={{"rate": 0.1}}'
        )
    try:
        settings: Settings = _as_json(fields, "settings")
    except RecursionError:
        raise ValueError(
            "settings contains itself: pass plain values, in dicts and lists"
        ) from None
    return settings


def flattened(settings: Settings) -> Settings:
    """Names a nested setting by its path, as in "optimizer.rate"."""
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flattened(value).items()}
        else:
            flat[name] = value
    return flat


def as_text(value: Json) -> str:
    """Spells a value on one line, with no control character."""
    return printable(value if isinstance(value, str) else repr(value))


def canonical_json(value: Json) -> str:
    """Returns the same text for equal values, such as 1 and 1.0, or two NaNs."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True)


def changes(then: Settings, now: Settings) -> list[str]:
    """Describes each setting that differs."""
    old = flattened(then)
    new = flattened(now)
    found = []
    for name in old | new:
        if name not in new:
            found.append(f"{name} was {old[name]!r}, and is gone")
        elif name not in old:
            found.append(f"{name} is new, and is {new[name]!r}")
        elif canonical_json(old[name]) != canonical_json(new[name]):
            found.append(f"{name} was {old[name]!r}, and is now {new[name]!r}")
    return list(map(printable, found))


def _fields(value: object) -> Mapping[Json, object] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _as_json(value: object, name: str) -> Json:
    if (fields := _fields(value)) is not None:
        return {
            _without_path(str(key)): _as_json(item, f"{name}[{key!r}]")
            for key, item in fields.items()
        }
    match value:
        case enum.Enum():
            return _as_json(value.value, name)
        case np.generic() | np.ndarray() | jax.Array() if value.ndim == 0:
            return _as_json(np.asarray(value).item(), name)
        case str() | os.PathLike():
            return _without_path(os.fsdecode(value))
        case None | bool() | int() | float():
            return value
        case list() | tuple():
            return [_as_json(item, f"{name}[{index}]") for index, item in enumerate(value)]
    raise ValueError(
        f"{name} is {short_name(value)}, which is no JSON value: pass a number, a text such as "
        "its name, or a list or a dict of those, or leave it out"
    )


def _without_path(text: str) -> str:
    """Shortens an absolute path to its last name, and a hash that tells it from others."""
    is_path = text.startswith("/") and (re.match(r"/[\w.-]+/", text) or os.path.exists(text))
    if not is_path:
        return _INNER_PATH.sub(lambda match: _without_path(match[0]), text)
    if not text.strip("/."):
        return text
    is_home = os.path.normpath(text) == os.path.expanduser("~")
    name = "~" if is_home else f".../{Path(text).name}"
    return f"{name}#{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"
