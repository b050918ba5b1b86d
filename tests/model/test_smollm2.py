"""The real SmolLM2, against figures from transformers."""

import jax
import numpy as np
import pytest

from flax_extra.data import chat_examples, pack
from flax_extra.metrics import next_token_loss
from flax_extra.model import load_pretrained
from tests.model.test_pretrained import downloads

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.slow, downloads]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in [
        ("What is the capital of France?", "Paris."),
        ("Add 2 and 3.", "The sum is 5."),
    ]
]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")


def loss(model, variables, inputs, labels):
    return float(next_token_loss(jax.jit(model.apply)(variables, *inputs), labels)[0])


def test_the_losses_alone_and_packed(tokenizer):
    model, variables = load_pretrained(NAME, lora_rank=8)
    examples = chat_examples(tokenizer, CHATS)
    for example, wanted in zip(examples, [2.988606, 1.752547], strict=True):
        (tokens, _, _), labels = pack([example], 45)
        assert loss(model, variables, [tokens], labels) == pytest.approx(wanted, abs=1e-3)
    assert loss(model, variables, *pack(examples, 96)) == pytest.approx(2.164567, abs=1e-3)


def test_the_greedy_text_for_prompts_of_unequal_length(tokenizer):
    pytest.importorskip("torch")
    sky = "Why is the sky blue on a clear day in summer?"
    questions = [CHATS[0][:1], [{"role": "user", "content": sky}]]
    prompts = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    wanted = theirs.generate(**prompts, max_new_tokens=12, do_sample=False)[:, -12:]
    model, variables = load_pretrained(NAME)
    tokens, mask = (prompts[name].numpy() for name in ("input_ids", "attention_mask"))
    assert not mask.all()
    found = model.generate(variables, tokens, jax.random.key(0), 12, 0, attention_mask=mask)
    np.testing.assert_array_equal(found, wanted)


def test_the_sizes_of_a_quantized_base():
    def n_bytes(quantize):
        _, variables = load_pretrained(NAME, quantize=quantize)
        return sum(leaf.nbytes for leaf in jax.tree.leaves(variables))

    assert n_bytes("int8") < 0.505 * 2 * 134_515_008
    assert n_bytes("nf4") < 2 * 134_515_008 / 3
