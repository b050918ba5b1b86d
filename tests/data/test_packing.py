import numpy as np
import pytest

from flax_extra.data import ArrayData, pack


def examples_of(sizes):
    """Every token is its own number, and two in three are labelled."""
    parts = np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])
    return [{"input_ids": ids, "labels": np.where(ids % 3, ids, -100)} for ids in parts]


@pytest.mark.parametrize("length", [1, 7, 64])
def test_every_example_is_in_one_row_whole_and_apart(length):
    examples = examples_of(np.random.default_rng(0).integers(1, length + 1, 200))
    packed = pack(iter(examples), length)
    (input_ids, position_ids, segment_ids), labels = packed
    found = []
    for row, segments in enumerate(segment_ids):
        for segment in range(1, segments.max() + 1):
            (places,) = np.nonzero(segments == segment)
            assert (places - places[0]).tolist() == position_ids[row, places].tolist()
            found.append((input_ids[row, places].tolist(), labels[row, places].tolist()))
    expected = [(e["input_ids"].tolist(), [-100, *e["labels"][1:]]) for e in examples]
    assert sorted(found) == expected
    assert (labels[segment_ids == 0] == -100).all()
    inputs, targets = next(iter(ArrayData(*packed, batch_size=2)))
    assert [(x.shape, x.dtype) for x in (*inputs, targets)] == [((2, length), np.int32)] * 4


@pytest.mark.parametrize(
    ("shortest", "longest", "length"), [(30, 60, 256), (20, 200, 256), (20, 200, 1024)]
)
def test_short_chats_fill_their_rows(shortest, longest, length):
    sizes = np.random.default_rng(0).integers(shortest, longest + 1, 2000)
    (_, _, segment_ids), _ = pack(examples_of(sizes), length)
    assert (segment_ids > 0).mean() > 0.97


def test_plain_text_needs_no_labels_and_a_tokenizers_padding_is_left_out():
    examples = [{"input_ids": [0, 4, 5], "attention_mask": [0, 1, 1]}, {"input_ids": []}]
    (input_ids, _, segment_ids), labels = pack(examples, 2)
    assert [x.tolist() for x in (input_ids, segment_ids, labels)] == [
        [[4, 5]],
        [[1, 1]],
        [[-100, 5]],
    ]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [1] * 5}, "has 5 tokens, more than length=4"),
        ([1, 2], 'pass a dict with "input_ids"'),
        ({"input_ids": [[1, 2]]}, "one flat sequence"),
        ({"input_ids": [1.5]}, "of integers"),
        ({"input_ids": [2**31]}, "fit in int32"),
        ({"input_ids": [1, 2], "labels": [2]}, "1 values for 2 tokens"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(ValueError, match=rf"examples\[1\].*{message}"):
        pack([{"input_ids": [1]}, example], 4)


def test_no_examples_and_no_room_are_errors():
    with pytest.raises(ValueError, match="no token"):
        pack([], 4)
    with pytest.raises(ValueError, match="length"):
        pack([{"input_ids": [1]}], 0)
