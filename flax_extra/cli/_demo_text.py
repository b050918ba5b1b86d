"""The plain text that `flax-extra demo finetune` trains on, cut into rows of tokens."""

import json
from pathlib import Path

import jax
import numpy as np
from numpy.typing import NDArray

from flax_extra._internal.checks import optional_import
from flax_extra._internal.hub import ModelFiles
from flax_extra.cli._demo_data import Examples, even_sample
from flax_extra.metrics import cross_entropy
from flax_extra.model import GPT2, Llama
from flax_extra.typing import Variables

# Encoding takes about a hundred times the memory of the text, so a long one goes in pieces.
_PIECE_LENGTH = 2**20
_CONTEXT = 128
_PROMPT_LENGTH = 16
_SAMPLE_LENGTH = 64


class Text:
    """Rows of tokens and of their successors, with the last tenth held out."""

    loss = staticmethod(cross_entropy)
    sample_name = "A sample"

    def __init__(
        self, file: Path, text: str, name: str, model: Llama | GPT2, batch_size: int
    ) -> None:
        self._model = model
        self._tokenizer = Tokenizer(name, model.vocab_size)
        tokens = self._tokenizer.encode(text)
        length = min(_CONTEXT, model.max_length)
        n_rows = (len(tokens) - 1) // length
        if n_rows <= batch_size:
            raise ValueError(
                f"--data {file} is too short: it has {len(tokens)} tokens, but one batch of "
                f"{batch_size} x {length} and one held-out row need "
                f"{(batch_size + 1) * length + 1}. Give a longer text"
            )
        rows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
        train, held_out = np.split(rows, [max(batch_size, n_rows - max(1, n_rows // 10))])
        held_out = even_sample(held_out)
        self.train = Examples(train[:, :-1], train[:, 1:])
        self.held_out = Examples(held_out[:, :-1], held_out[:, 1:])

    def sample(self, variables: Variables) -> str:
        """Continues the start of the held-out text."""
        model = self._model
        prompt = self.held_out.inputs[:1, : min(_PROMPT_LENGTH, model.max_length // 2)]
        n_tokens = min(_SAMPLE_LENGTH, model.max_length - prompt.size)
        key = jax.random.key(0)
        sampled = model.generate(variables, prompt, key, n_tokens, temperature=0.8, top_k=40)
        return self._tokenizer.decode(np.append(prompt, sampled))


class Tokenizer:
    """Turns text into the tokens of one model, and back, with no need of transformers."""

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
