"""Lets a step recognise, in a trace, a loss or a metric that reads each row of logits alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

Terms = Callable[..., jax.Array]
"""`(logits, labels, *class_weights) -> terms`, with a term for each row of any number of rows."""


class Mark(NamedTuple):
    """The name that a value has in a trace. It compiles to nothing.

    Attributes:
        terms: The function that reads the logits. It is a new object for each call.
        role: `"logits"`, `"labels"`, `"class_weights"`, `"counted"` for the mask of the rows that
            count, or `"terms"` for the masked terms, which are then summed.
    """

    terms: Terms
    role: str


def marked(array: jax.Array, terms: Terms, role: str) -> jax.Array:
    """Returns `array`, with a `Mark` for its name."""
    named: jax.Array = checkpoint_name(array, Mark(terms, role))
    return named
