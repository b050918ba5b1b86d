import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_extra.optimizer import Structure, singd
from flax_extra.optimizer._singd._structures import as_structures
from tests.optimizer.cases import Case, assert_close, train
from tests.optimizer.dense_singd import STRUCTURES, project

pytestmark = pytest.mark.usefixtures("float64", "quick_compilation")


@pytest.mark.parametrize("name", STRUCTURES)
def test_operations_agree_with_dense_matrices(name):
    structure, _ = as_structures((name, name))

    def operations(x, y, weights):
        def dense(matrix):
            return structure.apply(jnp.eye(len(weights)), matrix)

        left, right = structure.gram(x), structure.gram(y)
        return {
            "identity": dense(structure.identity(len(weights), x.dtype)),
            "product": dense(structure.multiply(left, right)),
            "transposed": structure.apply(y, left, transpose=True),
            "of product": dense(structure.gram_of_product(y, left)),
            "weighted": dense(structure.weighted_gram(left, weights)),
        }

    def expected(x, y, weights):
        left, right = project(name, x.T @ x), project(name, y.T @ y)
        return {
            "identity": np.eye(len(weights)),
            "product": left @ right,
            "transposed": y @ left.T,
            "of product": project(name, left.T @ y.T @ y @ left),
            "weighted": project(name, left.T @ np.diag(weights) @ left),
        }

    rng = np.random.default_rng(0)
    dims = {"block30diagonal": (1, 30, 61), "hierarchical15_15": (1, 16, 30, 31)}.get(name, (1, 8))
    for dim in dims:
        arrays = rng.normal(size=(3, dim)), rng.normal(size=(9, dim)), rng.uniform(size=dim)
        assert_close(jax.jit(operations)(*arrays), expected(*arrays))


@pytest.mark.parametrize(
    ("name", "per_row"),
    [("diagonal", 1), ("block30diagonal", 31), ("hierarchical15_15", 31), ("triltoeplitz", 1)],
)
def test_storage_grows_with_the_dimension_not_its_square(name, per_row):
    structure, _ = as_structures((name, name))
    shapes = jax.eval_shape(lambda: structure.identity(4096, jnp.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) <= per_row * 4096


@dataclasses.dataclass(frozen=True)
class OwnDiagonal(Structure):
    def identity(self, dim, dtype):
        return {"values": jnp.ones(dim, dtype)}

    def multiply(self, left, right):
        return {"values": left["values"] * right["values"]}

    def apply(self, rows, matrix, *, transpose=False):
        return rows * matrix["values"]

    def gram(self, rows):
        return {"values": (rows**2).sum(0)}


def test_a_users_structure_needs_only_four_methods():
    case = Case("mlp_diagonal")
    optimizer = singd(**{**case.options, "structures": (OwnDiagonal(), OwnDiagonal())})
    params = train(optimizer, case.loss_fn, case.params("initial"), case.batches)
    assert_close(params, case.params("final"))


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(ValueError, match=r"write OwnDiagonal\(\)"):
        singd(0.1, structures=(OwnDiagonal, "dense"))
