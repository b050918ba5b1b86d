"""The chats that `flax-extra demo finetune` trains on: a JSON Lines file, packed into rows."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_extra._internal.checks import optional_import
from flax_extra.cli._demo_data import Examples, even_sample
from flax_extra.data import chat_examples, pack
from flax_extra.metrics import next_token_loss
from flax_extra.model import GPT2, Llama
from flax_extra.typing import Variables

_LENGTH_MULTIPLE = 128
_ANSWER_LENGTH = 64
_FORM = 'write one {"messages": [{"role": ..., "content": ...}, ...]} on each line'


def holds_chats(file: Path, text: str) -> bool:
    """Whether a file is meant as chats, so that a faulty one is not trained on as plain text."""
    looks_like_chats = re.match(r"[\s\[]*\{", text) is not None and '"messages"' in text
    return looks_like_chats or file.suffix.lower() in (".jsonl", ".ndjson")


class Chats:
    """Conversations in rows that fit the longest, with the last tenth of them held out."""

    loss = staticmethod(next_token_loss)
    sample_name = "An answer"

    def __init__(self, file: Path, text: str, name: str, model: Llama | GPT2) -> None:
        self._model = model
        self._tokenizer = _load_tokenizer(name)
        examples = [self._example(*line) for line in _conversations(file, text)]
        if len(examples) < 2:
            raise ValueError(
                f"--data {file} needs two conversations, to train on one and hold one out, "
                f"but has {len(examples)}: {_FORM}"
            )
        longest = max(len(example["input_ids"]) for example in examples)
        length = min(_LENGTH_MULTIPLE * math.ceil(longest / _LENGTH_MULTIPLE), model.max_length)
        n_train = len(examples) - max(1, len(examples) // 10)
        self.train = Examples(*pack(examples[:n_train], length))
        self.held_out = Examples(*jax.tree.map(even_sample, pack(examples[n_train:], length)))
        self._shown = examples[n_train]

    def sample(self, variables: Variables) -> str:
        """Returns the first held-out conversation up to its first answer, with the model's own."""
        is_answer = np.array(self._shown["labels"]) >= 0
        prompt = self._shown["input_ids"][: max(1, int(is_answer.argmax()))]
        n_tokens = min(_ANSWER_LENGTH, self._model.max_length - len(prompt))
        key = jax.random.key(0)
        answer = self._model.generate(variables, np.array([prompt]), key, n_tokens, temperature=0)
        tokens = [token for token in [*prompt, *answer[0].tolist()] if token >= 0]
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _example(self, place: str, messages: Any) -> dict[str, list[int]]:
        try:
            [example] = chat_examples(self._tokenizer, [messages])
        except ValueError as error:
            raise ValueError(place + str(error).removeprefix("conversations[0]")) from error
        tokens = example["input_ids"]
        if len(tokens) > self._model.max_length:
            raise ValueError(
                f"{place} is too long: it has {len(tokens)} tokens, and the model takes "
                f"{self._model.max_length}. Shorten the conversation, or leave it out"
            )
        if max(tokens) >= self._model.vocab_size:
            raise ValueError(
                f"{place} gives the token {max(tokens)}, but the model's vocabulary has only "
                f"{self._model.vocab_size}: use the tokenizer that the model was trained with"
            )
        return example


def _conversations(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yields each line's messages, with the words that name the line in an error."""
    # `splitlines` would also cut at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"line {number} of {file}"
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
        except json.JSONDecodeError as error:
            reason = f"{error.msg}, at column {error.colno}"
            raise ValueError(f"{place} is not JSON ({reason}): {_FORM}") from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place} cannot be read ({error}): {_FORM}") from error
        if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
            raise ValueError(f'{place} is no object with a list of "messages": {_FORM}')
        yield place, record["messages"]


def _load_tokenizer(name: str) -> Any:
    transformers = optional_import("transformers", needed_for="demo finetune on chats")
    folder = Path(name).expanduser()
    try:
        # Its own limit would only print a warning: the model's is checked for each line.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder if folder.is_dir() else name, trust_remote_code=False, model_max_length=None
        )
    except Exception as error:  # The tokenizers package raises nothing more specific.
        raise ValueError(
            f"the tokenizer of {name} does not load ({error}): download it again"
        ) from error
    if not tokenizer.chat_template:
        raise ValueError(
            f"the tokenizer of {name} has no chat template: for chats, pass an instruction-tuned "
            "--model, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    return tokenizer
