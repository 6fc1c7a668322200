"""The grader on real golds, real responses and other graders' test cases."""

import json

import pytest

from lit_reason.grading.reply import read_reply
from lit_reason.records import Problem
from scripts.benchmark_grading import check_golds, grade_responses, misread_numbers, read_benchmarks, read_responses

pytestmark = pytest.mark.slow

# Lines of verifier_cases.jsonl from Math-Verify on which docs/grading.md states another policy.
OTHER_POLICY = {134, 188, 254, 264}


def test_golds_accept_themselves_and_reject_near_misses(grader, public_data):
    """Every sixteenth gold; scripts/benchmark_grading.py checks them all."""
    rejected, accepted = check_golds(grader, read_benchmarks(public_data)[::16])
    assert [gold for gold in rejected if gold.count("{") == gold.count("}")] == []
    assert [gold for gold, _ in accepted if gold != r"0.56 = 56\%"] == []


def test_number_reads_what_a_reply_marks(public_data):
    rows = [row for rows in read_responses(public_data).values() for row in rows]
    replies, misread, _ = misread_numbers(rows[::4])
    assert misread < 0.003 * replies


def test_hard_answers(grader, public_data):
    rows = read_responses(public_data)["hardverify_answers"]
    _, verdicts = grade_responses(grader, rows)
    accepted = {line: row["label"] for line, row in enumerate(rows, 1) if verdicts[line - 1]}
    assert sum(accepted.values()) >= 92
    assert [line for line, label in accepted.items() if not label] == [54]  # the gold's five roots in another order


def test_lenient_mode_agrees_with_labels(grader, public_data):
    files = read_responses(public_data)
    for name in ("math500_skyt1_long", "minerva_math_skyt1_long"):
        # Their labels miss many right answers, so only the rejections are compared with math-verify's errors.
        rows, (_, verdicts) = files[name], grade_responses(grader, files[name])
        kept = [(row, verdict) for row, verdict in zip(rows, verdicts, strict=True) if row["label"] or not verdict]
        assert sum(row["label"] == ours for row, ours in kept) >= sum(r["label"] == r["math_verify"] for r, _ in kept)
        assert len(rows) - len(kept) <= 30
    # The four AIME replies were cut off before a final answer, and are labelled by a draft or a passing number.
    for name, differing in {"gsm8k_gpt3": 0, "math_qwen_instruct_x8": 9, "aime_think": 4}.items():
        _, verdicts = grade_responses(grader, files[name])
        assert sum(row["label"] != verdict for row, verdict in zip(files[name], verdicts, strict=True)) == differing


def test_choices_and_words_agree_with_exact_match(grader, public_data):
    rows = read_responses(public_data)["bbh_codex_cot"]
    _, verdicts = grade_responses(grader, rows)
    assert verdicts == [row["response"].rstrip().endswith(f"the answer is {row['gold']}.") for row in rows]


def test_math_verifys_own_cases(grader, public_data):
    lines = (public_data / "verifier_cases.jsonl").read_bytes().splitlines()
    cases = {line: case for line, case in enumerate(map(json.loads, lines), 1) if "Math-Verify" in case["source"]}
    answers = [read_reply(case["prediction"], 1, lenient=True).answers[0] for case in cases.values()]
    verdicts = grader.grade(answers, [Problem("", case["gold"]) for case in cases.values()])
    assert {
        line for line, verdict in zip(cases, verdicts, strict=True) if verdict != cases[line]["expected"]
    } == OTHER_POLICY
