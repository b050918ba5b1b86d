"""How transformers stores a family of models: the entries of its config, and its tensors."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

JsonObject: TypeAlias = dict[str, Any]

WEIGHTS_FILE = "model.safetensors"
HEAD = "lm_head.weight"
STACK = "blocks/"  # Under this path, each array holds all the layers along its first axis.


class Format(abc.ABC):
    """Translates between one of our models and transformers' files.

    Attributes:
        model_types: The values of `model_type` that the model computes.
        prefix: What the name of every tensor but the output layer begins with.
        layers: The name of the list of layers.
        modules: Their name for each of our modules, within its layer if it has one.
        buffers: Matches the tensors that old files store, but that are no weights.
        adapted_kernel: The path of a kernel, from the module that holds its adapter.
        is_linear: Whether a kernel is stored transposed, as `torch.nn.Linear` has it.
    """

    model_types: ClassVar[tuple[str, ...]]
    prefix: ClassVar[str]
    layers: ClassVar[str]
    modules: ClassVar[Mapping[str, str]]
    buffers: ClassVar[str]
    adapted_kernel: ClassVar[str]
    is_linear: ClassVar[bool]

    @abc.abstractmethod
    def arguments(self, config: JsonObject) -> JsonObject:
        """Returns the model's arguments for a config, or raises for a setting that it lacks."""

    @abc.abstractmethod
    def config(self, arguments: JsonObject) -> JsonObject:
        """Returns the config of a model with these arguments, but for its special tokens."""

    def tensor_name(self, path: str) -> str:
        """Turns `block_0/mlp/hidden/kernel` into, say, `model.layers.0.mlp.up_proj.weight`."""
        module, _, leaf = path.rpartition("/")
        if module == "output":
            return HEAD
        prefix = self.prefix
        if module.startswith("block_"):
            block, _, module = module.partition("/")
            prefix += f".{self.layers}.{block.removeprefix('block_')}"
        return f"{prefix}.{self.modules[module]}.{'bias' if leaf == 'bias' else 'weight'}"

    def to_theirs(self, path: str, array: NDArray[Any], n_heads: int) -> NDArray[Any]:
        """Lays out our array at `path` as they do."""
        return array.T if self.is_transposed(path) else array

    def to_ours(self, path: str, tensor: NDArray[Any], n_heads: int) -> NDArray[Any]:
        """Undoes `to_theirs`."""
        return tensor.T if self.is_transposed(path) else tensor

    def is_transposed(self, path: str) -> bool:
        return self.is_linear and path.endswith("/kernel")


def layer_paths(path: str, n_layers: int) -> list[str]:
    """Returns a path for each layer of a stacked array, and any other array's own."""
    if not path.startswith(STACK):
        return [path]
    return [f"block_{index}/{path.removeprefix(STACK)}" for index in range(n_layers)]
