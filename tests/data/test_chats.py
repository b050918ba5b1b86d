"""Each tiny tokenizer has a token for every byte, so what is scored can be read back as text."""

import itertools
import os

import pytest

from flax_extra.data import chat_examples

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<end>\n{% endfor %}" + PROMPT
MARKED = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
)
# Only the last answer keeps its reasoning, and gets an empty one if it has none.
FORGETFUL = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}"
    "{% else %}<think></think>{{ m.content }}{% endif %}<end>\n{% endfor %}" + PROMPT
)
# The system's words move to the newest question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }}]"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
# The prompt has more than a finished turn does, and the conversation has an ending.
ENDED = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% else %}<eos>{% endif %}"
)
# A space before an answer becomes part of its first token.
SPACED = "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end>{% endfor %}" + PROMPT.replace(
    ">", "> "
)


def tiny_tokenizer(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "ĠY"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "Y")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<bos>", "<eos>", "<end>", "<system>", "<user>", "<assistant>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", core.token_to_id("<bos>"))]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def scored(tokenizer, conversation):
    (example,) = chat_examples(tokenizer, [conversation])
    expected = tokenizer.apply_chat_template(conversation, return_dict=True)["input_ids"]
    assert example["input_ids"] == expected
    labels = example["labels"]
    assert all(label in (-100, token) for label, token in zip(labels, expected, strict=True))
    runs = itertools.groupby(labels, key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_scored, run in runs if is_scored]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, ["Yes<end>\n", "é😀<end>\n", "Yes<end>\n"]),
        (MARKED, ["Yes<end>", "é😀<end>", "Yes<end>"]),
        (FORGETFUL, ["Yes<end>\n", "é😀<end>\n", "<think></think>Yes<end>\n"]),
        (MOVING, ["Yes<end>", "é😀<end>", "Yes<end>"]),
        (ENDED, ["Yes<end>", "é😀<end>", "Yes<end><eos>"]),
        (SPACED, [" Yes<end>", "é😀<end>", " Yes<end>"]),
    ],
    ids=["plain", "marked", "forgetful", "moving", "ended", "spaced"],
)
def test_every_assistant_turn_is_scored_and_nothing_else(template, expected):
    turns = chat("Yes", "Yes", "<assistant>é😀", "é😀", "Yes", "Yes")
    conversation = [{"role": "system", "content": "Yes"}, *turns]
    assert scored(tiny_tokenizer(template), conversation) == expected


def test_reasoning_is_scored_where_the_template_keeps_it():
    conversation = chat("1", "<think>a</think>b", "2", "<think>c</think>d")
    tokenizer = tiny_tokenizer(FORGETFUL)
    assert scored(tokenizer, conversation) == ["b<end>\n", "<think>c</think>d<end>\n"]


def test_the_assistant_may_speak_first_twice_or_not_at_all_and_need_not_speak_last():
    _, hello, question, nothing, thanks = chat("", " Hello ", "Well?", "", "Thanks")
    conversation = [hello, hello, question, nothing, thanks]
    assert scored(tiny_tokenizer(PLAIN), conversation) == ["Hello<end>\n"] * 2 + ["<end>\n"]


@pytest.mark.parametrize(
    ("template", "conversation", "message"),
    [
        (None, chat("a", "b"), "no chat template"),
        (PLAIN, chat("a"), r"conversations\[0\] has no assistant turn.*\['user'\]"),
        (PLAIN, [], "no assistant turn"),
        (
            PLAIN,
            [*chat("a", "b"), {"role": "Assistant ", "content": "c"}],
            "write it as 'assistant'",
        ),
        (PLAIN, {"messages": chat("a", "b")}, "is a dict: pass a list of messages"),
        (PLAIN, chat("a", None), r"holds \{'role': 'assistant', 'content': None\}"),
        ("{{ raise_exception('Roles must alternate') }}", chat("a", "b"), "Roles must alternate"),
        ("{{ messages[0].content }}", chat("a", "b"), "message 1, that cannot be found"),
    ],
)
def test_clear_errors(template, conversation, message):
    with pytest.raises(ValueError, match=message):
        chat_examples(tiny_tokenizer(template), [conversation])


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("FLAX_EXTRA_TEST_DOWNLOADS"),
    reason="set FLAX_EXTRA_TEST_DOWNLOADS=1 to download SmolLM2's tokenizer",
)
def test_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    capital = chat("What is the capital of France?", "Paris.")
    total = chat("Add 2 and 3.", "The sum is 5.")
    labels = [example["labels"] for example in chat_examples(tokenizer, [capital, total])]
    assert [(len(row), len(row) - row.count(-100)) for row in labels] == [(41, 4), (45, 8)]
    expected = ["Paris.<|im_end|>\n", "The sum is 5.<|im_end|>\n"]
    assert scored(tokenizer, capital + total) == expected
