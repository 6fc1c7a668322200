"""Real benchmark files, each in its publisher's layout, load by path with no flags."""

import json

import pytest

from lit_reason.data.sources import read_problems

# file: problems, skipped rows, the first gold
EXPECTED = {
    "aime24.jsonl": (30, 0, "204"),
    "aime25.jsonl": (30, 0, "70"),
    "amc23.jsonl": (40, 0, "27"),
    "bbh_date_understanding.json": (250, 0, "B"),
    "bbh_navigate.json": (250, 0, "No"),
    "gsm8k_test.jsonl": (1319, 0, "18"),
    "gsm8k_train.jsonl": (7473, 0, "72"),
    "math500.jsonl": (500, 0, r"\left( 3, \frac{\pi}{2} \right)"),
    "math_train_levels.json": (7470, 4, "0"),
    "minerva_math.jsonl": (272, 0, "1.6"),
    "mmlu_stem.jsonl": (3018, 0, "C"),
    "olympiadbench.jsonl": (675, 0, "2"),
    "svamp.jsonl": (1000, 0, "145"),
    "verl_deepscaler_sub.parquet": (1208, 1, r"\frac{3}{7}"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_counts(public_data, name):
    found = read_problems(str(public_data / "benchmarks" / name))
    assert (len(found.problems), len(found.skipped), found.problems[0].gold) == EXPECTED[name]
    assert not found.notes
    assert not any("step by step and output" in problem.question for problem in found.problems)


@pytest.mark.parametrize(
    ("name", "agrees"),
    [
        ("aime24", lambda row, p: p.gold == row["answer"]),
        ("gsm8k_train", lambda row, p: row["answer"].endswith(f"\n#### {p.gold}")),
        ("math500", lambda row, p: (p.gold, p.difficulty) == (row["answer"], row["level"])),
        ("minerva_math", lambda row, p: f"\\boxed{{{''.join(p.gold.split())}}}" in "".join(row["solution"].split())),
        ("mmlu_stem", lambda row, p: p.gold == "ABCD"[row["answer"]] and p.question.splitlines()[-4][:4] == "(A) "),
        ("olympiadbench", lambda row, p: p.gold == row["final_answer"][0].strip()),
        ("svamp", lambda row, p: p.question == f"{row['Body']}\n{row['Question']}" and float(p.gold) == row["Answer"]),
    ],
)
def test_every_row_agrees_with_the_file(public_data, name, agrees):
    path = public_data / "benchmarks" / f"{name}.jsonl"
    rows = map(json.loads, path.read_bytes().splitlines())
    assert [row for row, p in zip(rows, read_problems(str(path)).problems, strict=True) if not agrees(row, p)] == []
