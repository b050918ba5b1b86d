"""Notices a column of numbers that was read as text, as a few "?" cells make a CSV reader do.

One-hot encoding would keep nothing of such a column's order, and nothing of a value that training
has not seen. Codes can look the same, so the user is asked, and nothing is converted.
"""

import re
from collections import Counter

from flax_extra.cross_validation._features import Table, categories
from flax_extra.cross_validation._frames import Column, columns_of, is_data_frame

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_INTEGER = re.compile(r"[-+]?\d+")
_ZERO_PADDED = re.compile(r"0\d")
_PLACEHOLDER = re.compile(r"[-\u2013\u2014?.*_]*|#?n[./]?a\.?|<na>|nan|null|none|missing|unknown")
# Other words, such as "error" or "<0.1", are taken for placeholders while they are this rare.
_MOST_STRAY_WORDS = 3
_LARGEST_STRAY_SHARE = 0.1
# Fewer different integers are taken for codes, and lose little if they are not.
_FEWEST_QUANTITIES = 10


def refuse_numbers_as_text(x: Table) -> None:
    """Raises if a column that would be one-hot encoded looks like one of numbers."""
    if not is_data_frame(x):
        return
    for column in columns_of(x):
        if column.holds != "categories" or column.is_categorical:
            continue
        finding = _sign_of_numbers(column)
        if finding is not None:
            raise ValueError(
                f"the column {column.name!r} {finding}, so each number would become a category of "
                "its own: if they are numbers, convert the column and leave the other cells "
                "missing, as pandas.to_numeric(column, errors='coerce') or Polars' "
                "cast(pl.Float64, strict=False) does; if they are codes, give it a categorical "
                "dtype, as astype('category') or cast(pl.Categorical) does"
            )


def _sign_of_numbers(column: Column) -> str | None:
    """Says what makes the column look like numbers, if anything does."""
    cells = Counter(cell for cell in categories(column) if cell is not None)
    numbers: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for cell, count in cells.items():
        text = str(cell).strip().lower()
        if _NUMBER.fullmatch(text):
            numbers[text] += count
        else:
            others[str(cell)] += count
    if not numbers or any(map(_ZERO_PADDED.match, numbers)):
        return None
    has_fractions = not all(map(_INTEGER.fullmatch, numbers))
    has_many_values = len(numbers) >= _FEWEST_QUANTITIES
    if not others:
        is_measured = has_fractions and has_many_values and len(numbers) > numbers.total() / 2
        return "holds numbers as text" if is_measured else None

    words = [text for text in others if not _PLACEHOLDER.fullmatch(text.strip().lower())]
    share_of_words = sum(others[word] for word in words) / cells.total()
    if words:
        are_stray = len(words) <= _MOST_STRAY_WORDS and share_of_words <= _LARGEST_STRAY_SHARE
        is_spoiled = are_stray and has_many_values
    else:
        has_number_objects = any(isinstance(cell, int | float) for cell in cells)
        is_spoiled = has_fractions or has_many_values or has_number_objects
    example, _ = others.most_common(1)[0]
    return f"mixes numbers with cells such as {example!r}" if is_spoiled else None
