import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from lit_reason.cli import main

ROWS = [
    {"id": 1, "gold": "1/2", "response": "so \\boxed{0.5}"},
    {"id": 2, "gold": 25, "response": "The answer is 25."},
    {"id": 3, "gold": "work\n#### 7", "response": "\\boxed{8}"},
    {"id": 4, "gold": None, "response": None},
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def graded(source, *flags):
    output = Path(f"{source}.graded/out.jsonl")
    output.unlink(missing_ok=True)
    main(["grade", str(source), f"--output={output}", *flags])
    with output.open() as lines:
        return [json.loads(line) for line in lines]


def test_rows_come_back_in_order(tmp_path, capsys):
    added = [("0.5", True), (None, False), ("8", False), (None, False)]
    expected = [
        row | {"answer": answer, "correct": correct} for row, (answer, correct) in zip(ROWS, added, strict=True)
    ]
    assert graded(write(tmp_path / "in.jsonl", ROWS)) == expected
    assert capsys.readouterr().out.splitlines() == [
        "1 of 4 correct (25.0%), strict mode",
        "1 wrong, 2 with no answer, 0 stopped at a limit",
        "warning: 1 with no usable gold, counted as not correct, at line 4",
        "Columns: the gold is in 'gold', the response is in 'response'.",
    ]


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("predictions_all_wrong", ["--response_column=reasoning"], ["0 of 6 correct", "gold is in 'original_answer'"]),
        ("eval_rows_n3", [], ["6 of 6 correct"]),
    ],
)
def test_our_own_rows(name, flags, said, capsys):
    main(["grade", str(Path(__file__).parents[1] / f"fixtures/cases/{name}.jsonl"), *flags])
    printed = capsys.readouterr().out
    assert all(words in printed for words in said)


def test_a_packed_prediction_is_read_under_its_own_header(tmp_path):
    row = {"original_answer": "yes", "answer": "no", "tokens": 3, "prompt_tokens": 9}
    rows = [row | {"reasoning": f"<think>Hm.</think>### Problem {n}\n{said}"} for n, said in [(1, "yes"), (3, "no")]]
    found = graded(write(tmp_path / "in.jsonl", rows), "--task=exact")
    assert [(row["answer"], row["correct"]) for row in found] == [("yes", True), ("no", False)]


def test_a_draft_in_another_familys_thinking_is_no_answer(tmp_path):
    rows = [{"gold": "5", "response": "[THINK]Answer1: \\boxed{5}[/THINK]I give up."}]
    assert graded(write(tmp_path / "in.jsonl", rows))[0]["answer"] is None


def test_lenient(tmp_path, capsys):
    assert [row["correct"] for row in graded(write(tmp_path / "in.jsonl", ROWS), "--lenient")] == [
        True,
        True,
        False,
        False,
    ]
    assert "lenient mode" in capsys.readouterr().out


def test_a_spreadsheet_export_with_other_names(tmp_path):
    source = tmp_path / "in.csv"
    source.write_bytes('\ufeffProblem;answer;Said\r\n"Pick.\n(A) red\n(B) blue";B;\\boxed{blue}\r\n'.encode())
    (row,) = graded(source, "--response_column=said")
    assert (row["gold"], row["answer"], row["correct"]) == ("B", "blue", True)


def test_single_backslashes_in_json(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(r'{"gold": "\frac{\tau}{\rho}", "response": "\boxed{\frac{\tau}{\rho}}"}')
    assert [(row["answer"], row["correct"]) for row in graded(source)] == [(r"\frac{\tau}{\rho}", True)]


def test_a_gold_that_points_into_a_list_of_choices(tmp_path):
    picks = [(0, "A"), (1, "blue"), (1, "A"), (1, "1")]
    rows = [{"choices": ["red", "blue"], "answer": gold, "response": f"\\boxed{{{said}}}"} for gold, said in picks]
    assert [row["correct"] for row in graded(write(tmp_path / "in.jsonl", rows))] == [True, True, False, False]


def test_one_list_of_a_document(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({"first": ROWS[:1], "second": ROWS[1:3]}))
    assert [row["id"] for row in graded(tmp_path / "in.json:second")] == [2, 3]


def test_the_output_loses_no_response_and_is_strict_json(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"gold": "5", "answer": "so \\boxed{5}", "logp": [-math.inf, math.nan]}])
    assert graded(source, "--response_column=answer") == [
        {"gold": "5", "response": "so \\boxed{5}", "logp": ["-inf", None], "answer": "5", "correct": True}
    ]


def test_a_number_keeps_its_digits(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"gold": 0.10, "response": "no idea"}\n')
    main(["grade", str(tmp_path / "in.jsonl"), f"--output={tmp_path / 'out.jsonl'}"])
    assert (tmp_path / "out.jsonl").read_text().startswith('{"gold": 0.10, ')


def test_a_terminal_gets_a_bar_with_the_total(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    graded(write(tmp_path / "in.jsonl", ROWS))
    assert "0/4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "output", "message"),
    [
        ([{"gold": "1", "text": "x"}], "out.jsonl", "--response_column"),
        ([{"gold": "1", "Gold": "2", "response": "x"}], "out.jsonl", "could be the gold"),
        ([*ROWS, {"gold": "1", "response": ["a", "b"]}], "out.jsonl", "line 5"),
        (ROWS, "in.jsonl", "is the input file"),
        (ROWS, "out.csv", "JSON Lines"),
        (ROWS, ".", "directory"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, capsys, rows, output, message):
    source = write(tmp_path / "in.jsonl", rows)
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit):
        main(["grade", source, f"--output={tmp_path / output}"])
    assert message in capsys.readouterr().err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_it_imports_no_torch(tmp_path):
    script = "import sys; from lit_reason.cli import main; main(); assert not {'torch', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, "grade", write(tmp_path / "in.jsonl", ROWS)], check=True)


@pytest.mark.parametrize("name", ["notes.jsonl", "link.jsonl"])
def test_the_output_replaces_nothing(tmp_path, capsys, name):
    (tmp_path / "notes.jsonl").write_text("mine")
    (tmp_path / "link.jsonl").symlink_to("notes.jsonl")
    with pytest.raises(SystemExit):
        main(["grade", write(tmp_path / "in.jsonl", ROWS), f"--output={tmp_path / name}"])
    assert "never overwritten" in capsys.readouterr().err
    assert (tmp_path / "notes.jsonl").read_text() == "mine"
