"""Turns conversations into tokens, with labels on the assistant's turns alone.

A turn is found by rendering the conversation in parts, so a template needs no markers.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from flax_extra.data._packing import IGNORED_LABEL

Message: TypeAlias = Mapping[str, Any]
Tokenizer: TypeAlias = Any  # One of transformers', which only the user imports.

# No real text holds it, and a template's trimming and escaping leave it alone.
_PLACEHOLDER = "7c1e0b9a54d3f862"


def chat_examples(
    tokenizer: Tokenizer, conversations: Iterable[Sequence[Message]]
) -> list[dict[str, list[int]]]:
    """Tokenizes conversations for instruction-tuning.

    Args:
        tokenizer: One of transformers', whose own chat template renders each conversation.
        conversations: Lists of `{"role": ..., "content": ...}`.

    Returns:
        The `"input_ids"` and `"labels"` of each conversation. The labels are not shifted. In each
        of the assistant's turns, from the generation prompt's end through the tokens that close
        the turn, they equal the ids. All others are -100.

    Raises:
        ValueError: If the tokenizer has no template, or a conversation is malformed or has no
            turn of the assistant's.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"tokenizer, a {type(tokenizer).__name__}, has no chat template: load the tokenizer of "
            "an instruction-tuned model, or set tokenizer.chat_template"
        )
    examples = []
    for index, conversation in enumerate(conversations):
        try:
            examples.append(_example(tokenizer, _checked(conversation)))
        except ValueError as error:
            raise ValueError(f"conversations[{index}] {error}") from error
    return examples


def _checked(conversation: Sequence[Message]) -> list[Message]:
    if isinstance(conversation, str | Mapping) or not isinstance(conversation, Iterable):
        raise ValueError(
            f"is a {type(conversation).__name__}: pass a list of messages for each conversation, "
            'such as [row["messages"] for row in rows]'
        )
    messages = list(conversation)
    for message in messages:
        if not _is_message(message):
            raise ValueError(
                f'holds {message!r:.80}: write each message as {{"role": text, "content": text}}'
            )
    roles = sorted({message["role"] for message in messages})
    for role in roles:
        # A template would render such a turn, and it would never be scored.
        letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", role).lower())
        if letters in ("system", "user", "assistant") and letters != role:
            raise ValueError(f"has the role {role!r}: write it as {letters!r}")
    if "assistant" not in roles:
        raise ValueError(
            f"has no assistant turn to learn from, only the roles {roles}: give the answers the "
            'role "assistant", or leave the conversation out'
        )
    return messages


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _example(tokenizer: Tokenizer, messages: list[Message]) -> dict[str, list[int]]:
    text = _render(tokenizer, messages)
    input_ids = _encode(tokenizer, text)
    labels = [IGNORED_LABEL] * len(input_ids)

    def n_tokens_before(offset: int) -> int:
        """Leaves out a token that spans the offset, as a space and the word after it do."""
        if offset == len(text):
            return len(input_ids)
        return _n_common(_encode(tokenizer, text[:offset]), input_ids)

    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start, stop = map(n_tokens_before, _span(tokenizer, messages, turn, text))
            labels[start:stop] = input_ids[start:stop]
    return {"input_ids": input_ids, "labels": labels}


def _span(tokenizer: Tokenizer, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
    """Returns where in `text`, the whole conversation, the assistant speaks in this turn."""
    earlier = messages[:turn]
    later = messages[turn + 1 :]
    prompt = _render(tokenizer, earlier, add_generation_prompt=True) if earlier else ""
    follows_prompt = bool(earlier) and text.startswith(prompt)
    so_far = _render(tokenizer, messages[: turn + 1]) if later else text
    if follows_prompt and text.startswith(so_far) and len(so_far) > len(prompt):
        return len(prompt), len(so_far)

    # The template writes a turn differently once others follow it, as when it drops the reasoning
    # of all but the last. A stand-in for the turn shows what surrounds it in the whole text.
    with_stand_in = [*earlier, {"role": "assistant", "content": _PLACEHOLDER}]
    before, found, after = _render(tokenizer, with_stand_in + later).partition(_PLACEHOLDER)
    if follows_prompt:
        before = prompt
    if not (found and text.startswith(before) and text.endswith(after)):
        raise ValueError(
            f"has an assistant turn, message {turn}, that cannot be found in what the chat "
            "template renders: set tokenizer.chat_template to one that writes each turn once"
        )
    _, _, closing = _render(tokenizer, with_stand_in).partition(_PLACEHOLDER)
    return len(before), len(text) - len(after) + _n_common(closing, after)


def _render(
    tokenizer: Tokenizer, messages: list[Message], *, add_generation_prompt: bool = False
) -> str:
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except ImportError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"is refused by the tokenizer's chat template: {error}") from error
    return text


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # The template has written the special tokens already.
    return list(tokenizer.encode(text, add_special_tokens=False))


def _n_common(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that both have."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
