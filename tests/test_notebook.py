"""docs/compress.ipynb, in a real kernel, with a tiny model in place of its first cell's."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.guesser import save_chain
from tests.tiny import CHAT_TEMPLATE

ROOT = Path(__file__).parents[1]
# The toy learns each country apart, so a step must meet nearly all ten.
TOY = ["--methods.problems=64", "--optim.lr=0.01", "--budget.eval_tokens=32", "--baselines.allowance=1"]


def read_notebook():
    notebook = nbformat.read(ROOT / "docs/compress.ipynb", as_version=4)
    return notebook, [cell for cell in notebook.cells if cell.cell_type == "code"]


def save_geographer(folder, cities):
    """A model that dawdles and then names the right country. Its chat template looks the city up for it."""
    follows, lookup = {}, ""
    for n, (country, own) in zip("abcdefghij", cities.items(), strict=True):
        follows |= {f"hmm{n}\n": {f"hmm{n}\n": 0.7, country: 0.3}, country: {"<|end|>": 1.0}}
        lookup += f"{{% for city in {own} if city in messages[-1].content %}}hmm{n}\n{{% endfor %}}"
    save_chain(folder, {"<|end|>": 1.0}, follows)
    template = f"{CHAT_TEMPLATE}{{% if add_generation_prompt %}}{lookup}{{% endif %}}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_it_stores_no_outputs():
    assert not any(cell.outputs or cell.execution_count for cell in read_notebook()[1])


@pytest.mark.slow
def test_it_ends_with_a_verdict_plots_and_the_exported_model(tmp_path, monkeypatch):
    notebook, (parameters, rows, *_, verdict, plots, trial) = read_notebook()
    exec(f"{parameters.source}\n{rows.source}", names := {})
    model = save_geographer(tmp_path / "model", names["CITIES"])
    flags = [*names["FLAGS"], *TOY, "--trainer.accelerator=cpu"]  # the notebook's own flags must parse too
    parameters.source = f"MODEL, ROWS, MARGIN, OUTPUT, FLAGS = {str(model)!r}, 200, 0.3, 'run', {flags}"
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    def printed(cell):
        return "".join(output.get("text", "") for output in cell.outputs)

    assert "Saving shown" in printed(verdict)
    shown = sum("image/png" in output.get("data", {}) for output in plots.outputs)
    assert shown == len(list(tmp_path.glob("run/report/*.png"))) > 0
    assert "Japan" in printed(trial)
