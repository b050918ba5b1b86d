"""A pretrained model's own tokenizer, through Hugging Face's tokenizers package."""

import json

import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.checks import optional_import
from flax_extra._internal.hub import ModelFiles

# Encoding takes about a hundred times the memory of the text, so a long one goes in pieces.
_PIECE_LENGTH = 2**20


class Tokenizer:
    """Turns text into the tokens of one model, and back."""

    def __init__(self, name_or_folder: str, vocab_size: int) -> None:
        tokenizers = optional_import("tokenizers", needed_for="demo finetune")
        self._file = ModelFiles(name_or_folder).get("tokenizer.json")
        self._vocab_size = vocab_size
        try:
            settings = json.loads(self._file.read_bytes()) | {"truncation": None, "padding": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From version 1.0 of the package, a tokenizer is compiled before it is used.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The package raises nothing more specific.
            raise ValueError(
                f"{self._file} is not a tokenizer ({error}): download it again"
            ) from error

    def encode(self, text: str) -> NDArray[np.int32]:
        pieces = (text[at : at + _PIECE_LENGTH] for at in range(0, len(text), _PIECE_LENGTH))
        encoded = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
        tokens = np.fromiter((token for piece in encoded for token in piece.ids), np.int32)
        if tokens.max(initial=0) >= self._vocab_size:
            raise ValueError(
                f"{self._file} gives the token {tokens.max()}, but the model has only "
                f"{self._vocab_size}: use the tokenizer that the model was trained with"
            )
        return tokens

    def decode(self, tokens: NDArray[np.int32]) -> str:
        return str(self._tokenizer.decode(tokens.tolist()))
