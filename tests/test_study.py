import csv
import random
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))

import study
from studying.arms import ARMS
from studying.claims import CLAIMS, claim_rows
from studying.folder import Study
from studying.measures import over_seeds, part_means
from studying.summary import best_trial
from studying.task import LEVELS, Puzzle, draw_puzzle, teacher_thinking
from studying.teaching import build_tokenizer, example

from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.grading.reply import read_reply
from tests.tiny import read_metrics


def test_a_puzzle_worked_by_hand():
    puzzle = Puzzle((1, 7, 3), ("+3", "*7"), answer=1)
    assert puzzle.question == "#3=3, #2=7, #1=1. Do +3, then *7. Which start ends in 8?"  # 42, 70, 28


def test_exactly_one_start_fits():
    rng = random.Random(0)
    for puzzle in (draw_puzzle(rng, level, "train") for level in LEVELS for _ in range(50)):
        first, second = puzzle.operations
        ends = [eval(f"({start}{first}){second}") % 10 for start in puzzle.starts]
        assert [number for number, end in enumerate(ends, 1) if end == puzzle.end] == [puzzle.answer]


def test_no_problem_is_in_two_splits(tmp_path):
    folder = Study(tmp_path, "test", 1, 1, problems_per_level=100)
    splits = [{row["question"] for row in folder._rows(split)} for split in ("train", "val", "tune", "test")]
    assert len(set.union(*splits)) == sum(map(len, splits))
    assert list(map(len, splits[1:])) == [125, 500, 500]


def test_the_teacher_checks_most_on_easy_problems_and_must_try_most_on_hard_ones():
    rng, checks, tries = random.Random(0), [], []
    for level in (LEVELS[0], LEVELS[-1]):
        thoughts = [teacher_thinking(draw_puzzle(rng, level, "train"), rng)[0] for _ in range(2000)]
        first_rounds = (text.partition("None fits")[0] for text in thoughts)
        found = [text.split(" fits.") for text in first_rounds if " fits." in text]
        checks.append(np.mean([parts[1].startswith("\nWait") for parts in found]))
        tries.append(np.mean([parts[0].count("we need") for parts in found]))
    assert checks == pytest.approx([0.75, 0.4], abs=0.04)
    assert tries == pytest.approx([1.5, 3.5], abs=0.2)


def test_the_teachers_replies_are_in_the_products_format():
    tokenizer, rng = build_tokenizer(), random.Random(0)
    encoder = PromptEncoder(PromptFormat(), tokenizer, [tokenizer.eos_token_id])
    for size in [1, 2, 3, 4, 5] * 10:
        prompt, reply = example(encoder, size, rng)
        assert "unknown" not in tokenizer.decode(prompt + reply)
        written = tokenizer.decode(prompt + reply[:-1]).partition("<|assistant|>")[2]
        assert all(answer for answer in read_reply(written, size).answers)
        assert read_reply(written, size).well_formed or size == 1  # some are cut short, to teach forcing


def test_statistics_worked_by_hand():
    estimate = over_seeds([1, 2, 3])
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx((2 - 2.4841, 2, 2 + 2.4841), abs=1e-3)
    assert part_means(np.array([1.0, 5.0]), np.array([3, 1]), parts=2).tolist() == [1, 3]
    assert best_trial({1: (0.90, 30), 2: (0.89, 25), 3: (0.87, 10)}) == 2
    assert best_trial({1: (0.89, 19.01), 2: (0.90, 19.04)}) == 2


def test_a_claim_holds_only_if_its_whole_interval_does():
    def runs(*pairs):
        return {seed: SimpleNamespace(accuracy=a, tokens=t, by_size={}) for seed, (a, t) in enumerate(pairs)}

    results = {"bcr": runs((0.80, 20), (0.90, 21), (0.85, 22)), "hard_cap": runs((0.79, 10), (0.8, 10), (0.84, 10))}
    assert [row[3:] for row in claim_rows(results)] == [
        ["+4.0 (-8.9 to +16.9)", "not shown"],
        ["+110.0 (+85.2 to +134.8)", "failed"],
    ]
    assert {arm for checks in CLAIMS.values() for check in checks for arm in check.arms} <= set(ARMS)


@pytest.mark.parametrize(
    ("flag", "message"), [("--recipes=bcr,ppo", "no recipe ppo"), ("--seeds=-1", "--seeds"), ("--jobs=0", "--jobs")]
)
def test_bad_flags_are_refused(flag, message):
    with pytest.raises(UserError, match=message):
        study.main([flag])


@pytest.mark.slow
def test_a_short_study_shortens_the_model_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    sizes = ["--teaching-steps=600", "--training-tokens=60000", "--problems-per-level=10"]
    flags = ["--seeds=0", "--recipes=brevity", "--jobs=1", f"--output={tmp_path}", *sizes]
    study.main(flags)
    summary = (tmp_path / "summary.csv").read_text()
    base, trained = csv.DictReader(summary.splitlines())
    assert list(base) == ["recipe", "seed", "accuracy", "tokens_per_problem"]
    assert (base["recipe"], trained["recipe"]) == ("base", "brevity")
    assert float(trained["tokens_per_problem"]) < 0.85 * float(base["tokens_per_problem"])
    run = tmp_path / "runs" / "brevity-seed-0"
    rows = read_metrics(run / "fit")
    tokens = [row.get("train/completion_tokens", 0) + 50 * row.get("val/tokens_per_problem", 0) for row in rows]
    assert sum(tokens[:-1]) < 60000 + 50 * rows[-2].get("val/tokens_per_problem", 0) and sum(tokens) >= 60000
    assert {path.stem for path in tmp_path.glob("*.png")} == {"tradeoff", "training", "scaling", "forcing"}

    status = run / "fit" / "run.json"  # as if it was killed just after its last checkpoint
    status.write_text(re.sub("true", "false", status.read_text()))
    shutil.rmtree(run / "validate")
    study.main(flags)
    assert (tmp_path / "summary.csv").read_text() == summary
    assert len(read_metrics(run / "fit")) == len(tokens)
    with pytest.raises(UserError, match="was started with"):
        study.main([*flags, "--training-tokens=1"])
