"""Packs documents of many lengths into rows of one."""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flax_extra._internal.checks import whole_number

Tokens: TypeAlias = NDArray[np.int32]

IGNORED_LABEL = -100
# The search for a fuller row ends once no more than this part of it is padding.
_TOLERATED_PADDING = 0.002
# Of more sizes it tries an even spread, which bounds its time where no row can be full.
_MOST_SIZES_TRIED = 128


def pack(
    examples: Iterable[Mapping[str, ArrayLike]], length: int
) -> tuple[tuple[Tokens, Tokens, Tokens], Tokens]:
    """Puts whole examples side by side in rows of `length` tokens, with little padding.

    Args:
        examples: Each has `"input_ids"`, and may have `"labels"`, which are not shifted and are by
            default the ids. Tokens that an `"attention_mask"` marks as padding are left out.
        length: The tokens in a row.

    Returns:
        `(input_ids, position_ids, segment_ids), labels`, for `ArrayData(*packed, batch_size=...)`.
        A row's examples have the segments 1, 2 and so on, and its padding has 0. Each example's
        positions start at 0, and its first label is -100, as are the padding's. The rows are
        ordered by their longest example, so shuffle them.

    Raises:
        ValueError: If an example is malformed, or longer than `length`. None is ever cut.

    Examples:
        >>> examples = [{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}]
        >>> (input_ids, position_ids, segment_ids), labels = pack(examples, 6)
        >>> segment_ids.tolist(), labels.tolist()
        ([[1, 1, 1, 2, 2, 0]], [[-100, 8, 9, -100, 6, -100]])
    """
    length = whole_number("length", length)
    by_size: defaultdict[int, deque[tuple[Tokens, Tokens]]] = defaultdict(deque)
    for index, example in enumerate(examples):
        ids, targets = _document(example, f"examples[{index}]")
        if len(ids) > length:
            raise ValueError(
                f"examples[{index}] has {len(ids)} tokens, more than length={length}: raise "
                "length, or shorten the example or leave it out"
            )
        if len(ids):
            by_size[len(ids)].append((ids, targets))
    if not by_size:
        raise ValueError("examples holds no token: pass at least one example that has some")

    rows = list(_rows({size: len(documents) for size, documents in by_size.items()}, length))
    input_ids, position_ids, segment_ids = np.zeros((3, len(rows), length), np.int32)
    labels = np.full((len(rows), length), IGNORED_LABEL, np.int32)
    positions = np.arange(length)
    for row, sizes in enumerate(rows):
        start = 0
        for segment, size in enumerate(sizes, 1):
            ids, targets = by_size[size].popleft()
            stop = start + size
            input_ids[row, start:stop] = ids
            position_ids[row, start:stop] = positions[:size]
            segment_ids[row, start:stop] = segment
            # The first token would be predicted from the end of another document.
            labels[row, start + 1 : stop] = targets[1:]
            start = stop
    return (input_ids, position_ids, segment_ids), labels


def _document(example: Mapping[str, ArrayLike], name: str) -> tuple[Tokens, Tokens]:
    if not isinstance(example, Mapping) or "input_ids" not in example:
        raise ValueError(
            f'{name} is {example!r:.80}: pass a dict with "input_ids" for each example, as '
            "chat_examples returns them"
        )
    ids = _tokens(example["input_ids"], f'{name}["input_ids"]')
    labels = ids
    if "labels" in example:
        labels = _tokens(example["labels"], f'{name}["labels"]', len(ids))
    if "attention_mask" in example:
        is_real = _tokens(example["attention_mask"], f'{name}["attention_mask"]', len(ids)) != 0
        return ids[is_real], labels[is_real]
    return ids, labels


def _tokens(values: ArrayLike, name: str, size: int | None = None) -> Tokens:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise ValueError(
            f"{name} is {array.dtype} of shape {array.shape}: pass one flat sequence of integers"
        )
    if size is not None and len(array) != size:
        raise ValueError(f"{name} has {len(array)} values for {size} tokens: give one for each")
    tokens = array.astype(np.int32)
    if (tokens != array).any():
        raise ValueError(f"{name} holds {array[tokens != array][0]}: pass ids that fit in int32")
    return tokens


def _rows(counts: dict[int, int], length: int) -> Iterator[list[int]]:
    """Yields the sizes in each row, and uses up `counts`, the number of documents of each size.

    A row takes the longest document left, and those that best fill the rest. It is repeated while
    such documents last, so the search grows with the number of sizes and not of documents.
    """
    sizes = sorted(counts)
    while sizes:
        longest = sizes[-1]
        counts[longest] -= 1
        filling = _best_filling(sizes, counts, length - longest, length * _TOLERATED_PADDING)
        counts[longest] += 1
        row = [longest, *filling]
        uses = Counter(row)
        n_rows = min(counts[size] // n_uses for size, n_uses in uses.items())
        yield from [row] * n_rows
        for size, n_uses in uses.items():
            counts[size] -= n_rows * n_uses
            if not counts[size]:
                del sizes[bisect.bisect_left(sizes, size)]


def _best_filling(
    sizes: list[int], counts: Mapping[int, int], room: int, tolerance: float
) -> list[int]:
    """Solves the subset-sum problem. It prefers long documents, since short ones fit anywhere."""
    sums = 1  # Bit n is set if some of the documents tried so far add up to n.
    within_room = (1 << (room + 1)) - 1
    total = 0
    tried = []
    n_fitting = bisect.bisect_right(sizes, room)
    stride = 1 + n_fitting // _MOST_SIZES_TRIED
    for index in range(n_fitting - 1, -1, -stride):
        size = sizes[index]
        for _ in range(min(counts[size], room // size)):
            tried.append((size, sums))
            sums = (sums | (sums << size)) & within_room
        total = sums.bit_length() - 1
        if room - total <= tolerance:
            break

    filling = []
    for size, sums_without in reversed(tried):
        if not (sums_without >> total) & 1:
            filling.append(size)
            total -= size
    return filling
