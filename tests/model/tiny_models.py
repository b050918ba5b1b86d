"""Random models in folders, as the hub has them, with a tokenizer of bytes."""

import json

import numpy as np

from flax_extra.model import GPT2, Llama
from tests.model.compare import random_variables

TEXT = "Où est la plume de ma tante?\nElle est là, sur le bureau de mon oncle.\n" * 20


def write_tiny_gpt2(folder):
    model = GPT2(vocab_size=256, d_model=16, n_layers=1, n_heads=2, max_length=32)
    variables = random_variables(model, np.zeros((1, 1), np.int32))
    variables["params"]["final_norm"]["scale"] *= 30  # So that adapters can move the logits.
    model.export(folder, variables)
    return _write_tokenizer(folder)


def write_tiny_llama(folder):
    """It has a chat template, which ends each turn with the byte `$`."""
    sizes = {"d_model": 16, "n_layers": 2, "n_heads": 2, "d_mlp": 32, "max_length": 64}
    model = Llama(vocab_size=256, eos_token_id=3, **sizes)
    variables = random_variables(model, np.zeros((1, 1), np.int32))
    variables["params"]["final_norm"]["scale"] *= 30
    model.export(folder, variables, dtype="bfloat16")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] + ':' + m.content + '$' }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "$", "pad_token": "$"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return _write_tokenizer(folder)


def _write_tokenizer(folder):
    # GPT-2 spells each byte as a visible character: its own, or else one from 256 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*visible, *range(256, 512 - len(visible))])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        # Some published tokenizers truncate, which would drop nearly all of a text.
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
