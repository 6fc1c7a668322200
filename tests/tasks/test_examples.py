"""People copy the manual's reward functions, so each is run on right and wrong replies."""

import ast
import json
import re
from pathlib import Path

import pytest

from lit_reason.records import Problem
from lit_reason.tasks import Completion, FunctionTask, Task

ROOT = Path(__file__).parents[2]
CHAT = ({"role": "user", "content": "?"},)
# Right replies, and wrong ones.
NUMBER = ["72", "72.", "So 6 x 12 = **72**.", "72.0"], ["172", "7.72", "-72", "1,072", "720", "72, no, 73", "None."]
LABEL = ["spam", "Spam."], ["ham", "not spam", "spam or ham", "spammy", "."]
COUNTRY = ["France", "It is in France."], ["Italy", "France or Italy", "Francesca knows."]
# By the first of these names that an example uses.
CASES = {
    "ground_truth": (Problem("?", "spam", chat=CHAT, row={"label": "spam"}), *LABEL),
    "label": (Problem("?", "spam", chat=CHAT, row={"label": "spam"}), *LABEL),
    "country": (Problem("?", "", chat=CHAT, row={"country": "France"}), *COUNTRY),
    "answer": (Problem("?", "72", row={"answer": "72"}), *NUMBER),
}


def examples():
    cells = json.loads((ROOT / "docs/compress.ipynb").read_text("utf-8"))["cells"]
    sources = [("compress.ipynb", "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        sources += [(page.name, code) for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))]
    for page, source in sources:
        if re.search(r"def \w+\((?:completions|data_source)|\(Task\):", source):
            body = ast.parse(source).body
            imports = [node for node in body if isinstance(node, ast.Import) and node.names[0].name == "re"]
            for node in body:
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    yield pytest.param(
                        ast.unparse(ast.Module([*imports, node], [])), node.name, id=f"{page} {node.name}"
                    )


@pytest.mark.parametrize(("source", "name"), list(examples()))
def test_an_example_tells_right_from_wrong(source, name):
    exec(source, scope := {"__name__": "example", "Task": Task, "CITIES": {"France": [], "Italy": []}})
    task = scope[name]() if isinstance(scope[name], type) else FunctionTask(scope[name])
    problem, right, wrong = CASES[next(name for name in CASES if name in source)]
    for thinking in ("", f"<think>Is it {wrong[0]} or {right[0]}?</think>\n"):
        pieces = [task.read(thinking + reply, 1)[0][0] for reply in right + wrong]
        verdicts = task.grade([Completion(problem, piece.text, piece.answer) for piece in pieces])[1]
        assert [reply for reply, verdict in zip(right + wrong, verdicts, strict=True) if verdict] == right
