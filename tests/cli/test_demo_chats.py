import json

import numpy as np
import pytest

from flax_extra.cli import main
from tests.cli.test_demo_finetune import perplexities
from tests.model.test_pretrained import edit_json
from tests.model.tiny_models import TEXT, write_tiny_llama

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def line(messages):
    return json.dumps({"messages": messages}, ensure_ascii=False)


CHATS = [chat(f"Où est\u2028{number}?", "Là." * (1 + number % 3)) for number in range(20)]
LINES = list(map(line, CHATS))


@pytest.fixture
def finetune(tmp_path, capsys):
    write_tiny_llama(tmp_path / "model")

    def finetune(text, *options, out="out", name="chats.jsonl", status=0):
        (tmp_path / name).write_bytes(text.encode())
        paths = ["--model", tmp_path / "model", "--data", tmp_path / name, "--out", tmp_path / out]
        capsys.readouterr()
        found = main(list(map(str, ["demo", "finetune", *paths, "--devices", 1, *options])))
        printed = capsys.readouterr()
        assert (found, len(printed.err.splitlines())) == (status, status), printed.err
        return printed.err or printed.out

    return finetune


def test_it_learns_the_answers_resumes_and_writes_an_adapter_for_peft(finetune, tmp_path):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")
    options = ["--precision", "float32", "--steps"]
    output = finetune("\n".join(LINES), *options, 12)
    before, after = perplexities(output)
    assert after < 0.9 * before
    assert output.count("An answer") == output.count("18?") == 2

    # The same chats as a Windows editor saves them.
    saved = "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"
    finetune(saved, *options, 5, out="resumed", name="chats.txt")
    assert "Resuming at step 5" in finetune(saved, *options, 12, out="resumed")
    files = [tmp_path / out / "adapter/adapter_model.safetensors" for out in ("out", "resumed")]
    assert files[0].read_bytes() == files[1].read_bytes()

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/adapter")
    losses = []
    for messages in CHATS[-2:]:
        tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        logits = tuned(tokens[None]).logits[0, :-1].detach()
        terms = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        losses += terms[-len(f"{messages[1]['content']}$".encode()) :].tolist()
    assert after == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_a_llama_learns_plain_text_too(finetune):
    before, after = perplexities(finetune(TEXT, "--steps", 8, name="text.txt"))
    assert after < before


def test_a_bad_line_is_named_by_its_number_and_nothing_is_written(finetune, tmp_path):
    for bad, message in [
        (LINES[0][:-1], "is not JSON"),
        ("[" * 100_000, "cannot be read"),
        (json.dumps({"messages": chat("\ud83d", "Half.")}), "cannot be read"),
        (json.dumps(CHATS[0]), 'is no object with a list of "messages"'),
        (line(CHATS[0][:1]), "has no assistant turn"),
        (line(chat("Count.", 3)), "holds {'role': 'assistant', 'content': 3}"),
        (line(chat("Go on.", "On" * 40)), "is too long: it has 92 tokens, and the model takes 64"),
    ]:
        error = finetune("\n".join([LINES[0], "", bad, *LINES]), status=1)
        assert f"line 3 of {tmp_path / 'chats.jsonl'} {message}" in error
    assert "needs two conversations" in finetune(LINES[0], status=1)
    array = json.dumps([{"messages": messages} for messages in CHATS], indent=2)
    assert "line 1 of" in finetune(array, name="chats.json", status=1)
    edit_json(tmp_path / "model/tokenizer_config.json", bos_token="Où")
    assert "gives the token 256" in finetune("\n".join(LINES), status=1)
    (tmp_path / "model/chat_template.jinja").unlink()
    assert "has no chat template" in finetune("\n".join(LINES), status=1)
    assert not (tmp_path / "out").exists()
