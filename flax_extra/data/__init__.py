"""Batches from arrays, tokens from chats, and small data sets to begin with."""

from flax_extra.data._array_data import ArrayData
from flax_extra.data._chats import chat_examples
from flax_extra.data._convert import as_arrays as as_arrays
from flax_extra.data._convert import as_batch as as_batch
from flax_extra.data._convert import as_side as as_side
from flax_extra.data._convert import check_iterable as check_iterable
from flax_extra.data._convert import unsplit
from flax_extra.data._cursor import Cursor as Cursor
from flax_extra.data._feed import Fetched as Fetched
from flax_extra.data._files import digits, read_idx
from flax_extra.data._mappings import Split as Split
from flax_extra.data._mappings import inputs_of as inputs_of
from flax_extra.data._mappings import split_by as split_by
from flax_extra.data._packing import pack

__all__ = ["ArrayData", "chat_examples", "digits", "pack", "read_idx", "unsplit"]
