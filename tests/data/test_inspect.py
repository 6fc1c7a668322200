import json
import subprocess
import sys

import pytest

from lit_reason.cli import main


@pytest.fixture
def path(tmp_path):
    text = 'Task,Answer,Level\n"Red \x1b[31m,\nor é?",025,Level 2\nNone given?,,\nHalf?,1/2,\n'
    (tmp_path / "mine.csv").write_text(text, encoding="utf-8")
    return str(tmp_path / "mine.csv")


def test_summary(path, capsys):
    main(["inspect", path, "--question_column=task", "--show=1"])
    assert capsys.readouterr().out.splitlines() == [
        "mine: 2 problems, 1 skipped",
        "  question from: Task",
        "  answer from: Answer",
        "  difficulty from: Level",
        "  1 rated, from 2 to 2",
        "",
        "Problem 1 (difficulty 2)",
        r"  Red \x1b[31m,",
        "  or é?",
        "Answer: 025",
        "",
        "warning: skipped 1 of 3 rows",
        "  line 4: no answer",
    ]


def test_jsonl_is_only_problems_and_reads_back_the_same(path, tmp_path, capsys):
    main(["inspect", path, "--jsonl", "--question_column", "Task"])
    out, err = capsys.readouterr()
    assert list(map(json.loads, out.splitlines())) == [
        {"question": "Red \x1b[31m,\nor é?", "answer": "025", "difficulty": 2},
        {"question": "Half?", "answer": "1/2"},
    ]
    assert "line 4: no answer" in err
    (tmp_path / "again.jsonl").write_text(out)
    main(["inspect", str(tmp_path / "again.jsonl"), "--jsonl"])
    assert capsys.readouterr() == (out, "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "--question_column"), (["--question_column=Task", "--answer_column=typo"], "no column 'typo'")],
)
def test_errors_are_one_line(path, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", path, *flags])
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), cause in err) == ("", 1, True)


def test_a_text_file_imports_nothing_heavy(path):
    heavy = {"torch", "datasets", "pandas", "pyarrow", "openpyxl", "sympy"}
    code = f"import sys; from lit_reason.cli import main; main(); sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    run = subprocess.run([sys.executable, "-c", code, "inspect", path, "--question_column=Task"], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_closed_pipe_is_not_an_error(tmp_path):
    (tmp_path / "big.csv").write_text("question,answer\n" + "What is 1 + 1?,2\n" * 20_000)
    command = [sys.executable, "-m", "lit_reason", "inspect", str(tmp_path / "big.csv"), "--jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["answer"] == "2"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
