"""Finds how the losses and metrics of a batch, or of a set, follow from its parts.

An `Analysis` traces the functions at two sizes of the batch, and gives every value a kind: it
belongs to one example, to none, or to a sum over them. From these a `Planner` picks, for each
result, the first of three ways that it can prove exact:

1. The mean of the parts' own results, by their rows or their weights.
2. A `Formula` of sums over the parts.
3. The function itself, on all the model's outputs. This is right for any plain function.
"""

from flax_extra.step._pooling._formula import Formula
from flax_extra.step._pooling._plan import SOWN, Planner, Pooling, Scored
from flax_extra.step._pooling._term_count import count_terms

__all__ = ["SOWN", "Formula", "Planner", "Pooling", "Scored", "count_terms"]
