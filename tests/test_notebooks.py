"""Executes the notebooks in a real Jupyter kernel."""

import copy
import math
import re

import pytest

from flax_extra.model import load_pretrained
from flax_extra.weights import load_weights
from tests.model.tiny_models import TEXT, write_tiny_gpt2
from tests.toys import ROOT

nbformat = pytest.importorskip("nbformat")
NotebookClient = pytest.importorskip("nbclient").NotebookClient

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    for name in ("XLA_FLAGS", "IDX_FOLDER", "VISDOM_SERVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def execute(notebook):
        """Returns what each code cell printed or showed."""
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
        return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]

    return execute


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def printed(outputs):
    return "".join(output.get("text", "") for cell in outputs for output in cell)


@pytest.mark.slow
def test_training(execute):
    notebook = read("training")
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source = cells[0].source.replace("# ", "")  # Two devices.

    def with_init(start, strategy):
        again = copy.deepcopy(cells[1:])
        source = re.sub(r"(?m)^    init=", "    # init=", again[2].source)
        source = source.replace(f"# init={start}", f"init={start}")
        again[2].source = source.replace('"jit"', f'"{strategy}"')
        return again

    reruns = [("CheckpointFileReader", "jit"), ("Lowest", "jit"), ("model.init", "pmap")]
    notebook.cells = cells + [cell for rerun in reruns for cell in with_init(*rerun)]
    for number, cell in enumerate(notebook.cells):
        cell.id = str(number)
    outputs, n = execute(notebook)[1:], len(cells) - 1
    first, again, from_best, afresh = (printed(outputs[i * n : i * n + n]) for i in range(4))

    for text in (first, afresh):
        assert "Total number of trainable weights: 328960 ~ 1.2 MB." in text
        steps, losses = zip(*re.findall(r"Step +(\d+): train +loss \| (\S+)", text), strict=True)
        assert steps == ("1", "6", "10")
        assert float(losses[0]) == pytest.approx(math.log(256), abs=0.02)
        assert float(losses[0]) > float(losses[1]) > float(losses[2])
    for text in (again, from_best):
        assert "Resuming at step 10" in text
        assert "train steps" not in text


@pytest.mark.slow
def test_advanced(execute):
    accuracies = re.findall(r"test accuracy ([\d.]+)", printed(execute(read("advanced"))))
    assert float(accuracies[-1]) > 0.9


@pytest.mark.slow
def test_cross_validation(execute):
    outputs = execute(read("cross_validation"))
    n_wrong = re.search(r"(\d+) of 1797 are wrong", printed(outputs))[1]
    assert int(n_wrong) < 0.05 * 1797
    assert any("image/png" in output.get("data", {}) for output in outputs[2])  # The live curves.


@pytest.mark.slow
def test_finetune(execute, tmp_path):
    write_tiny_gpt2(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    notebook = read("finetune")
    settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
    settings.source += "\nMODEL, TEXT_FILE = 'tiny', 'text.txt'"
    text = printed(execute(notebook))
    before, after = map(float, re.findall(r"Held-out perplexity: (\S+)", text))
    assert after < 0.99 * before
    assert "learning_rate" in text
    assert "terms_per_second" in text
    out = tmp_path / "runs/finetune-notebook"
    assert set(load_weights(out / "adapter.safetensors")["block_0"]["attention"]) == {
        "lora_a",
        "lora_b",
    }
    assert load_pretrained(out / "merged")[0].n_layers == 1
