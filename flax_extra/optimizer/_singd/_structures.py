"""The shapes that SINGD's factors can take, each stored and multiplied in its own size."""

import abc
import math
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flax_extra._internal import checks
from flax_extra.typing import PyTree

Matrix: TypeAlias = PyTree
"""A square matrix in a structure's own storage: an array, or a pytree of arrays."""


class Structure(abc.ABC):
    """A family of square matrices that is closed under sums and products.

    A matrix is stored as an array or a pytree of arrays, each element of which is an entry of the
    matrix or an unused zero: SINGD adds and scales matrices leaf by leaf. Implement the four
    abstract methods. An instance becomes a static part of the optimizer's state, so make the
    class a frozen dataclass.
    """

    @abc.abstractmethod
    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        """Returns the `dim` by `dim` identity."""

    @abc.abstractmethod
    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        """Returns `left @ right`."""

    @abc.abstractmethod
    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        """Returns `rows @ matrix`, or `rows @ matrix.T`, for an ordinary `[n, dim]` array."""

    @abc.abstractmethod
    def gram(self, rows: jax.Array) -> Matrix:
        """Returns the projection of `rows.T @ rows` onto the structure."""

    def gram_of_product(self, rows: jax.Array, matrix: Matrix) -> Matrix:
        """Returns `gram(rows @ matrix)`. Override it if there is a cheaper order."""
        return self.gram(self.apply(rows, matrix))

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        """Returns the projection of `matrix.T @ diag(weights) @ matrix`, for weights from 0 up.

        This default makes a `dim` by `dim` array. Override it for large layers.
        """
        return self.gram(self.apply(jnp.diag(jnp.sqrt(weights)), matrix))

    def mean_diagonal(self, matrix: Matrix, dim: int) -> jax.Array:
        """Returns the mean of the diagonal."""
        leaves = jax.tree.leaves(matrix)
        ones = jax.tree.leaves(self.identity(dim, leaves[0].dtype))
        total = sum((one * leaf).sum() for one, leaf in zip(ones, leaves, strict=True))
        return jnp.divide(total, sum(one.sum() for one in ones))


@dataclass(frozen=True)
class Dense(Structure):
    """Any matrix."""

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        return jnp.eye(dim, dtype=dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return left @ right

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        return jnp.matmul(rows, matrix.T if transpose else matrix)

    def gram(self, rows: jax.Array) -> Matrix:
        return rows.T @ rows

    def gram_of_product(self, rows: jax.Array, matrix: Matrix) -> Matrix:
        n_rows, dim = rows.shape
        if n_rows <= 2 * dim:
            return self.gram(rows @ matrix)
        return matrix.T @ self.gram(rows) @ matrix

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        return (matrix.T * weights) @ matrix

    def mean_diagonal(self, matrix: Matrix, dim: int) -> jax.Array:
        return jnp.mean(matrix.ravel()[:: dim + 1])


@dataclass(frozen=True)
class Diagonal(Structure):
    """A diagonal matrix, stored as its diagonal."""

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        return jnp.ones(dim, dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return left * right

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        return jnp.multiply(rows, matrix)

    def gram(self, rows: jax.Array) -> Matrix:
        return jnp.square(rows).sum(0)

    def gram_of_product(self, rows: jax.Array, matrix: Matrix) -> Matrix:
        return self.weighted_gram(matrix, self.gram(rows))

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        return weights * jnp.square(matrix)


@dataclass(frozen=True)
class BlockDiagonal(Structure):
    """Square blocks on the diagonal, stacked. Zeros fill the last, so all multiply at once."""

    block: int

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        diagonals = self._split(jnp.ones(dim, dtype))
        return diagonals[:, None, :] * jnp.eye(diagonals.shape[1], dtype=dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return left @ right

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        product = jnp.matmul(matrix if transpose else matrix.mT, self._split(rows.T))
        return product.reshape(-1, len(rows))[: rows.shape[1]].T

    def gram(self, rows: jax.Array) -> Matrix:
        # With many rows, to transpose each block is quicker than to transpose the whole.
        size = self._size(rows.shape[1])
        padded = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % size)])
        blocks = padded.reshape(len(rows), -1, size)
        return jnp.einsum("rbi,rbj->bij", blocks, blocks)

    def gram_of_product(self, rows: jax.Array, matrix: Matrix) -> Matrix:
        return matrix.mT @ self.gram(rows) @ matrix

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        return (matrix.mT * self._split(weights)[:, None, :]) @ matrix

    def _size(self, dim: int) -> int:
        return min(self.block, dim)

    def _split(self, array: jax.Array) -> jax.Array:
        """Cuts the first axis into blocks, which unlike the last moves no data."""
        size = self._size(len(array))
        padded = jnp.pad(array, [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, size, *array.shape[1:])


@dataclass(frozen=True)
class EvenBlocks(BlockDiagonal):
    """The fewest equal blocks that are no larger than `block`."""

    def _size(self, dim: int) -> int:
        return math.ceil(dim / math.ceil(dim / self.block))


@dataclass(frozen=True)
class BySize(Structure):
    """Dense up to a side of `dense`, blocks of at most that up to `blocks`, and then diagonal."""

    dense: int
    blocks: int

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        return self._for(dim).identity(dim, dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return left * right if left.ndim == 1 else left @ right

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        return self._for(rows.shape[1]).apply(rows, matrix, transpose=transpose)

    def gram(self, rows: jax.Array) -> Matrix:
        return self._for(rows.shape[1]).gram(rows)

    def gram_of_product(self, rows: jax.Array, matrix: Matrix) -> Matrix:
        return self._for(rows.shape[1]).gram_of_product(rows, matrix)

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        return self._for(len(weights)).weighted_gram(matrix, weights)

    def _for(self, dim: int) -> Structure:
        if dim <= self.dense:
            return Dense()
        return EvenBlocks(self.dense) if dim <= self.blocks else Diagonal()


@dataclass(frozen=True)
class Hierarchical(Structure):
    """Full rows at the top, a diagonal, and rows at the bottom that skip the top rows' columns.

    It is stored as `(border, diagonal)`: the top and bottom rows at full width, and a diagonal
    that is zero in those rows.
    """

    top: int
    bottom: int

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        columns = jnp.arange(dim)
        border = self._border(columns)[:, None] == columns
        return border.astype(dtype), self._middle(dim).astype(dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return self.apply(left[0], right), left[1] * right[1]

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        border, diagonal = matrix
        if not transpose:
            return jnp.add(rows * diagonal, self._border(rows) @ border)
        start, stop = self._span(len(diagonal))
        ends = rows @ border.T
        middle = (rows * diagonal)[:, start:stop]
        return jnp.concatenate([ends[:, :start], middle, ends[:, start:]], axis=1)

    def gram(self, rows: jax.Array) -> Matrix:
        dim = rows.shape[1]
        start, stop = self._span(dim)
        # An entry counts twice where its mirror image is outside the structure.
        counts = np.full((dim - (stop - start), dim), 2, np.int8)
        counts[:start, :start] = counts[start:, stop:] = 1
        counts[start:, :start] = 0
        return self._border(rows).T @ rows * counts, jnp.square(rows).sum(0) * self._middle(dim)

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        border, diagonal = self.gram(jnp.sqrt(self._border(weights))[:, None] * matrix[0])
        return border, diagonal + weights * jnp.square(matrix[1])

    def _span(self, dim: int) -> tuple[int, int]:
        """Where the diagonal part starts and stops."""
        start = min(self.top, dim)
        return start, max(start, dim - self.bottom)

    def _middle(self, dim: int) -> jax.Array:
        start, stop = self._span(dim)
        return (start <= jnp.arange(dim)) & (jnp.arange(dim) < stop)

    def _border(self, array: jax.Array) -> jax.Array:
        start, stop = self._span(array.shape[-1])
        return jnp.concatenate([array[..., :start], array[..., stop:]], axis=-1)


@dataclass(frozen=True)
class Toeplitz(Structure):
    """A triangular matrix with one value on each diagonal, stored from the main one outward."""

    lower: bool

    def identity(self, dim: int, dtype: DTypeLike) -> Matrix:
        return (jnp.arange(dim) == 0).astype(dtype)

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return _signal(_spectrum(left) * _spectrum(right), len(left))

    def apply(self, rows: jax.Array, matrix: Matrix, *, transpose: bool = False) -> jax.Array:
        # Times an upper triangle a row is convolved, and times a lower one it is correlated.
        response = _spectrum(matrix) if self.lower == transpose else _spectrum(matrix).conj()
        return _signal(_spectrum(rows) * response, len(matrix))

    def gram(self, rows: jax.Array) -> Matrix:
        spectrum = _spectrum(rows)
        power = (jnp.square(spectrum.real) + jnp.square(spectrum.imag)).sum(0)
        return self._from_sums(_signal(power, rows.shape[1]))

    def weighted_gram(self, matrix: Matrix, weights: jax.Array) -> Matrix:
        # The k-th value appears in all rows but k, and so counts for those rows' weights.
        reach = jax.lax.cumsum(weights if self.lower else weights[::-1], reverse=True)
        sums = _signal(_spectrum(matrix * reach) * _spectrum(matrix).conj(), len(matrix))
        return self._from_sums(sums)

    def _from_sums(self, sums: jax.Array) -> Matrix:
        """The projection of a symmetric matrix, from the sum of each of its diagonals."""
        offsets = jnp.arange(len(sums), dtype=sums.dtype)
        return jnp.where(offsets == 0, sums, 2 * sums) / (len(sums) - offsets)


def _fft_length(dim: int) -> int:
    """A length that FFTs are fast at, and at which a convolution does not wrap around."""
    return min(odd << ((2 * dim - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))


def _spectrum(signal: jax.Array) -> jax.Array:
    return jnp.fft.rfft(signal, _fft_length(signal.shape[-1]))


def _signal(spectrum: jax.Array, dim: int) -> jax.Array:
    return jnp.fft.irfft(spectrum, _fft_length(dim))[..., :dim]


_BY_NAME: dict[str, Structure] = {
    "dense": Dense(),
    "diagonal": Diagonal(),
    "block30diagonal": BlockDiagonal(30),
    "hierarchical15_15": Hierarchical(15, 15),
    "triltoeplitz": Toeplitz(lower=True),
    "triutoeplitz": Toeplitz(lower=False),
}


def as_structures(structures: object) -> tuple[Structure, Structure]:
    """Reads a `structures=` argument."""
    if not isinstance(structures, tuple | list) or len(structures) != 2:
        raise ValueError(
            "structures must be a pair, one for a layer's inputs and one for its outputs, such as "
            f"('dense', 'diagonal'), but got {structures!r}"
        )
    return _as_structure(structures[0]), _as_structure(structures[1])


def _as_structure(structure: object) -> Structure:
    if isinstance(structure, Structure):
        return structure
    if isinstance(structure, type) and issubclass(structure, Structure):
        raise ValueError(f"structures takes instances: write {structure.__name__}()")
    checks.one_of("structure", structure, _BY_NAME)
    return _BY_NAME[str(structure)]
