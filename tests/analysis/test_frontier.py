"""Several runs and the free alternatives."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from lit_reason.analysis.cost import Plan, Prices, training_cost
from lit_reason.analysis.frontier import frontier
from lit_reason.analysis.scores import score
from lit_reason.cli import main
from lit_reason.storage.evaluation import read_evaluation

PROBLEMS = np.arange(400)
VARIED = 1 + PROBLEMS % 7 / 100 - 0.03  # so that tokens have a spread, and a mean of about 1


def right(tenths):
    return tenths > PROBLEMS % 10


@pytest.fixture
def free(store, rows, tmp_path):
    store("free/baselines/base", rows(right(8), 100 * VARIED))
    store("free/baselines/brief", rows(right(4), 20 * VARIED), brief=True)
    store("free/baselines/forced_50", rows(right(3), 60 * VARIED), token_limit=50, force_answer=True)
    return tmp_path / "free"


def verdict_of(capsys, *folders):
    try:
        main(["compare", *map(str, folders), "--json"])
    except SystemExit as exit:
        assert exit.code in (3, 4), capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_the_frontier_leaves_out_what_another_or_a_mix_of_two_beats():
    # The third is beaten by half of the first and half of the second, and the fourth by the second.
    tokens, accuracy = [10, 50, 30, 60, 90, 10, 5], [0.2, 0.8, 0.49, 0.8, 0.81, 0.1, math.nan]
    assert frontier(tokens, accuracy) == [0, 1, 4]
    assert frontier(tokens, [0.2, 0.8, 0.51, *accuracy[3:]]) == [0, 2, 1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tenths", "tokens", "alternative", "standing", "change"),
    [
        (8, 40, {"brief": 0.75, "base": 0.25}, "ahead", 0.3),
        (6, 60, {"brief": 0.5, "base": 0.5}, "level", 0),
        (4, 80, {"brief": 0.25, "base": 0.75}, "behind", -0.3),
        (4, 10, {"brief": 1}, "cheaper", 0),
        (8, 150, {"base": 1}, "dearer", 0),
    ],
)
def test_a_run_is_set_against_the_mix_that_spends_as_much(
    free, store, rows, capsys, tenths, tokens, alternative, standing, change
):
    found = verdict_of(capsys, store("run", rows(right(tenths), tokens * VARIED), step=5), free)
    against = found["free_alternative"]
    assert (against["alternative"], against["standing"], against["problems"]) == (alternative, standing, 200)
    assert against["accuracy_change"]["value"] == pytest.approx(change, abs=1e-9)
    assert found["problems"] == 400 and "free alternative" in found["reasons"][-1]


def test_a_saving_is_still_shown_where_a_prompt_does_better_but_it_says_so(free, store, rows, capsys):
    store("free/baselines/brief_own", rows(right(10), 20 * VARIED), brief_text="Short.")
    store("run/eval/step-000000", rows(right(8), 100 * VARIED))
    found = verdict_of(capsys, free, store("run/eval/step-000005", rows(right(8), 50 * VARIED), step=5).parents[1])
    assert (found["verdict"], found["free_alternative"]["standing"]) == ("shown", "behind")
    assert found["base"]["folder"].endswith("step-000000") and found["frontier"] == ["brief_own"]


def test_the_best_of_several_is_judged_on_problems_that_did_not_choose_it(store, rows, capsys):
    base, steady = store("base", rows(right(8), 100 * VARIED)), store("steady", rows(right(8), 70 * VARIED), step=1)
    lucky = store("lucky", rows(np.where(PROBLEMS < 200, True, right(6)), 50 * VARIED), step=1)
    found = verdict_of(capsys, base, steady, lucky)
    assert (found["verdict"], found["problems"], found["tuned"]["folder"]) == ("worse", 200, str(lucky))
    assert found["accuracy_change"]["value"] == pytest.approx(-0.2)
    assert [each["name"] for each in found["points"]] == ["base", "steady", "lucky"]


def test_the_problems_that_chose_a_run_do_not_judge_it_against_the_alternatives(free, store, rows, capsys):
    def backwards(correct, tokens):  # as another seed would, it puts other problems first
        return [replace(row, prompt=399 - row.prompt) for row in rows(correct, tokens * VARIED)]

    base, steady = store("base", backwards(right(8), 100)), store("steady", backwards(right(8), 100), step=1)
    lucky = store("lucky", backwards(np.where(PROBLEMS < 200, right(6), True), 60), step=1)
    found = verdict_of(capsys, base, steady, lucky, free)
    assert found["free_alternative"]["accuracy_change"]["value"] == pytest.approx(0, abs=1e-9)
    assert [each["name"] for each in found["points"]][:2] == ["base (given)", "base"]


def test_the_report_does_not_take_the_starting_model_for_a_trained_one(free, store, rows, tmp_path):
    runs = [store(name, rows(right(8), n * VARIED), step=step) for name, n, step in (("a", 100, 0), ("b", 40, 5))]
    main(["report", *map(str, [*runs, free]), f"--output={tmp_path / 'page'}"])
    page = (tmp_path / "page/report.html").read_text()
    assert "was chosen from" not in page and page.count("the best free alternative, ") == 1


def test_alternatives_that_were_evaluated_in_another_way_give_no_standing(free, store, rows, capsys):
    start, run = (store(name, rows(right(8), n * VARIED), step=n, temperature=1.0) for name, n in (("a", 99), ("b", 9)))
    found = verdict_of(capsys, start, run, free)
    assert found["free_alternative"] is None and "temperature changed from 0.6 to 1.0" in found["reasons"][-1]


def test_the_report_draws_the_frontier_and_gives_each_runs_standing(free, store, rows, tmp_path):
    runs = [store(name, rows(right(8), n * VARIED), step=5) for name, n in (("<i>a", 40), ("b", 60))]
    main(["report", *map(str, [free, *runs]), f"--output={tmp_path / 'page'}"])
    page = (tmp_path / "page/report.html").read_text()
    assert "ahead of the best free alternative, a mix of brief (75%) and base (25%)" in page
    assert "&lt;i&gt;a was chosen from 2 runs" in page and "<i>" not in page and "answer after 50 tokens" in page
    assert (tmp_path / "page/frontier.png").exists()


def test_the_cost_and_the_payback_by_hand(store, rows):
    base = score(read_evaluation(store("base", rows([[1, 1], [1, 0], [0, 0]], [[100, 60], [120, 20], [150, 150]]))))
    cost = training_cost(base, Plan(steps=10, rollouts=8, problems_per_prompt=1, budget=100, command=""), seconds=60)
    assert cost.tokens == 80 * (100 + 60 + 100 + 20 + 100 + 100) / 6
    assert cost.seconds == pytest.approx(2 * 6400 / 10)
    # 0.356 hours at 3 cost 1.07, and a request saves 50 tokens at 2 a million.
    assert "costs 1.07. If it halves the 100.0 tokens per problem, it pays back in about 11,000" in cost.payback(
        100, Prices(3, 2)
    )
