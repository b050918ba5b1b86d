"""Executes the notebooks, and saves them with their outputs.

python -m scripts.run_notebooks           # all of them
python -m scripts.run_notebooks training  # some
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "coalesce_streams": True, "store_widget_state": False}
        NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # A progress bar is a live widget, which a file cannot show.
            cell.outputs = [
                out for out in cell.outputs if "jupyter.widget" not in str(out.get("data"))
            ]
    text = nbformat.writes(notebook).replace(f"{Path(folder).resolve()}/", "")
    path.write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or [path.stem for path in sorted(NOTEBOOKS.glob("*.ipynb"))]:
        execute(NOTEBOOKS / f"{name}.ipynb")
