"""The `repr` of a task."""

import dataclasses
from collections.abc import Mapping

from flax_extra._internal.output import short_name
from flax_extra.typing import PyTree


def describe_call(task: PyTree) -> str:
    """Spells a dataclass on one line, without the fields that have their defaults."""

    def describe(value: object) -> str:
        if isinstance(value, Mapping):
            return str(list(value))
        if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
            return f"{type(value).__name__}(...)"
        return short_name(value)

    values = ((field, getattr(task, field.name)) for field in dataclasses.fields(task))
    shown = (f"{f.name}={describe(value)}" for f, value in values if value is not f.default)
    return f"{type(task).__name__}({', '.join(shown)})"
