import json
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml

from lit_reason.analysis.comparison import compare
from lit_reason.analysis.metrics import summarise
from lit_reason.cli import main
from lit_reason.errors import UserError
from lit_reason.storage.evaluation import read_evaluation

RIGHT = [1] * 300


@pytest.fixture
def command(capsys):
    def command(*arguments):
        try:
            main(["compare", *map(str, arguments)])
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("correct", "tokens", "code", "said"),
    [
        (RIGHT, 60, 0, "\n\nSaving shown: 40% fewer tokens, and accuracy is within 2 points.\n"),
        (RIGHT, 99.7, 0, "Saving shown: 0.3% fewer tokens"),
        (RIGHT, 0.2, 0, "Saving shown: 99.80% fewer tokens"),
        (RIGHT, 100, 4, "Inconclusive: a saving in tokens is not shown, but accuracy is within 2 points.\nNo saving"),
        (RIGHT, 130, 3, "Worse: it spends 30% more tokens."),
        ([0] * 30 + [1] * 270, 60, 3, "Worse: accuracy fell by 10.0 points, which is beyond the margin of 2 points."),
        ([0] * 3 + [1] * 297, 60, 4, "would settle it, if the measured changes hold. It was judged on 300."),
        ([n % 43 > 0 for n in range(300)], 60, 4, "would settle it, if accuracy is really unchanged"),
        ([n % 43 > 0 for n in range(300)], 60, 4, "Inconclusive: 40% fewer tokens, but accuracy may be "),
    ],
)
def test_verdicts_and_exit_codes(store, rows, command, correct, tokens, code, said):
    found, text = command(store("base", rows(RIGHT)), store("tuned", rows(correct, tokens)))
    assert (found, said in text) == (code, True)


def test_a_clear_gain_in_accuracy_is_not_called_within_the_margin(store, rows, command):
    _, text = command(store("base", rows([0] * 60 + [1] * 240)), store("tuned", rows(RIGHT, 60)))
    assert text.endswith("Saving shown: 40% fewer tokens, and accuracy is 20.0 points higher.\n")


def test_a_choice_among_runs_asks_for_twice_the_problems(store, rows, command):
    _, text = command(*(store(str(tokens), rows([1] * 60, tokens)) for tokens in (100, 70, 60)), "--json")
    record = json.loads(text)
    assert record["reasons"][-1].endswith(f"so evaluate about {2 * record['problems_needed']}.")


def test_drafts_that_the_first_release_credited_prove_no_saving(store, rows, command):
    code, text = command(store("base", rows(RIGHT)), store("cut", rows(RIGHT, 40, truncated=True), token_limit=40))
    assert (code, "may be drafts" in text) == (4, True)


def test_a_limit_that_cuts_only_what_follows_the_answer_is_a_saving(store, rows, command):
    cut = store("cut", rows(RIGHT, 40, truncated=True, score=1.0), token_limit=40)
    assert command(store("base", rows(RIGHT, score=1.0)), cut)[0] == 0


def test_a_small_flawless_set_proves_nothing(store, rows, command):
    flawless = np.ones((30, 16))
    nearly = np.where(np.arange(480).reshape(30, 16) == 0, 0, 1)
    for name, correct in (("flawless", flawless), ("nearly", nearly)):
        code, text = command(store("base", rows(flawless)), store(name, rows(correct, 50)))
        assert code == 4
        assert 160 <= int(re.search(r"About (\d+) problems would settle it", text)[1]) <= 200
    assert "can miss a rare failure" in text


def test_a_set_too_small_to_rule_out_a_saving_asks_for_more(store, rows, command):
    code, text = command(store("base", rows([1] * 6)), store("tuned", rows([1] * 6, [20, 50, 90, 110, 160, 200])))
    assert code == 4
    assert "would settle it, if the true saving is 10%. It was judged on 6." in text


def test_one_run_folder_compares_its_first_and_last_finished_evaluations(store, rows, command, tmp_path):
    for step, tokens in ((0, 100), (5, 90), (10, 60), (15, 10)):
        last = store(f"run/eval/step-{step:06}", rows(RIGHT, tokens), step=step)
    (last / "sums.jsonl").write_text("")
    code, text = command(tmp_path / "run")
    assert (code, "-40.0%" in text) == (0, True)
    assert "step-000015 is unfinished, so step-000010 stands in" in text


def test_cost_includes_the_prompt(store, rows, command):
    base, tuned = rows([1, 0] * 5, 400, prompt_tokens=100.0), rows([1] * 8 + [0] * 2, 100, prompt_tokens=200.0)
    _, text = command(store("base", base), store("tuned", tuned), "--input_price=2", "--output_price=10")
    # (100 * 2 + 400 * 10) / 1e6 * 1000 / 0.5 and (200 * 2 + 100 * 10) / 1e6 * 1000 / 0.8
    assert re.search(r"cost of 1,000 correct +8\.40 \[.*\] +1\.75 \[.*\] +-79\.2%", text)


def test_the_problems_that_got_worse_are_listed_as_text(store, rows, command):
    questions = ["Same?", "Slightly\nworse?", "Much \x1b[31mworse?", "Better?"]
    base = store("base", rows([[1, 1], [1, 1], [1, 1], [0, 0]], question=questions))
    tuned = store("tuned", rows([[1, 1], [1, 0], [0, 0], [1, 0]], question=questions))
    assert (
        "2 problems got worse and 1 got better.\n"
        "  sums #2: 2/2 -> 0/2  Much \\x1b[31mworse?\n"
        "  sums #1: 2/2 -> 1/2  Slightly worse?\n"
    ) in command(base, tuned)[1]
    assert "Slightly" not in command(base, tuned, "--worse=1")[1]


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({"brief": True}, 0, "--prompt.brief changed from False to True"),
        ({"brief_text": "Hurry."}, 0, "--prompt.brief_text changed from '' to 'Hurry.'"),
        ({"brief": True, "prompt_format": "other"}, 4, "because the prompt's class, template, instruction or"),
        ({"grader": "Mine"}, 4, "not comparable, because --grader changed from Grader to Mine."),
        ({"task": "json"}, 4, "because --task changed from math to json."),
        ({"thinking": False}, 0, "--prompt.thinking changed from True to False"),
        ({"token_limit": 64}, 0, "--budget.eval_tokens changed from 1000 to 64"),
        ({"seed": 7}, 0, "--seed_everything changed from 0 to 7"),
        ({"temperature": 0.0}, 4, "because --eval.temperature changed from 0.6 to 0.0."),
        ({"top_p": 1.0}, 4, "because --eval.top_p changed from 0.9 to 1.0."),
        ({"lenient": True, "brief": True}, 4, "because --eval.lenient changed from False to True."),
        ({"prompt_format": "other"}, 4, "because the prompt's class, template, instruction or"),
    ],
)
def test_differences_in_settings_are_named(store, rows, command, changes, code, named):
    found, text = command(store("base", rows(RIGHT)), store("tuned", rows(RIGHT, 60), **changes))
    assert (found, named in text) == (code, True)


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        (
            {"made_by": {"prompt": "Mine(tone='dry')"}, "prompt_format": "x"},
            4,
            "because --prompt changed from built-in to Mine(tone='dry').",
        ),
        ({"made_by": {"grader": "Near(digits=1)"}}, 4, "--grader changed from Near(digits=3) to Near(digits=1)."),
        ({"made_by": {"prompt": "", "weights": "b", "problems": "b"}}, 0, "Saving shown"),
        ({}, 0, "Saving shown"),
    ],
)
def test_a_custom_prompts_or_graders_arguments_are_compared(store, rows, command, changes, code, said):
    base = store(
        "base", rows(RIGHT), made_by={"prompt": "", "grader": "Near(digits=3)", "weights": "a", "problems": "a"}
    )
    found, text = command(base, store("tuned", rows(RIGHT, 60), **changes))
    assert (found, said in text, "differ" in text.split("\n\n", 1)[1]) == (code, True, False)


def test_another_instruction_is_named_with_both_values(store, rows, command, tmp_path):
    for run, instruction in (("a", "Box it."), ("b", "Be bold.")):
        store(f"{run}/eval/step-000000", rows(RIGHT), prompt_format=run)
        prompt = {"template": "auto", "instruction": instruction, "example": None}
        (tmp_path / run / "config.yaml").write_text(yaml.safe_dump({"prompt": {"init_args": prompt}}))
    assert "--prompt.instruction changed from 'Box it.' to 'Be bold.'" in command(tmp_path / "a", tmp_path / "b")[1]


def copies(problems, times):
    return [
        f"{' ' * copy}What is {n}{' ' * copy}+ 1?".swapcase() if copy % 2 else f"What is {n} +{' ' * copy}1?"
        for copy in range(times)
        for n in range(problems)
    ]


@pytest.mark.parametrize("size", [1, 3])
def test_eight_problems_repeated_thirty_times_show_nothing(store, rows, command, size):
    sides = [store(str(tokens), rows([1] * 240, tokens, size, question=copies(8, 30))) for tokens in (1000, 10)]
    code, text = command(*sides)
    assert (code, "-99.0%" in text, "these 240 problems count as 8." in text) == (4, True, True)


def test_copies_in_any_set_give_the_intervals_of_the_distinct_problems(store, rows):
    correct, tokens, questions = [1, 1, 0, 1] * 5, list(range(20, 220, 10)), copies(20, 3)
    once = summarise(read_evaluation(store("once", rows(correct, tokens))))[0]
    sets = {
        "a": rows(correct * 2, tokens * 2, question=questions[:40]),
        "b": rows(correct, tokens, question=questions[40:]),
    }
    thrice = summarise(read_evaluation(store("thrice", sets)))[0]
    for name in ("accuracy", "tokens", "tokens_per_correct"):
        assert vars(getattr(thrice, name)) == pytest.approx(vars(getattr(once, name)))


def test_one_question_after_other_turns_is_no_copy(store, rows, command):
    chats = {"question": "Why?", "context": [f"Turn {n}" for n in range(300)]}
    code, text = command(store("base", rows(RIGHT, **chats)), store("tuned", rows(RIGHT, 60, **chats)))
    assert (code, "Copies" in text) == (0, False)


def test_a_few_copies_do_not_stop_a_saving_from_being_shown(store, rows, command):
    asked = {"question": copies(280, 2)[:300]}
    code, text = command(store("base", rows(RIGHT, **asked)), store("tuned", rows(RIGHT, 60, **asked)))
    assert (code, "300 problems count as 280" in text) == (0, True)


def test_a_gain_on_repeated_problems_does_not_outweigh_a_loss_on_the_others(store, rows, command):
    asked = {"question": copies(20, 30) + [f"Other {n}" for n in range(200)]}
    base, tuned = rows([0] * 600 + [1] * 200, **asked), rows([1] * 600 + [0] * 30 + [1] * 170, 60, **asked)
    assert command(store("base", base), store("tuned", tuned))[0] == 3


def share(percent):
    return [n % 100 < percent for n in range(400)]


OPTIONS = {"question": [f"Which is {n}?\n(A) one\n(B) two\n(C) three\n(D) four" for n in range(400)], "gold": ""}


@pytest.mark.parametrize(
    ("base", "tuned", "columns", "said"),
    [
        (0, 0, {}, "at or near zero"),
        (3, 4, {}, "at or near zero"),
        (27, 27, OPTIONS, "no better than chance (25%)"),
        (52, 52, {"gold": ["yes", "No"] * 200}, "no better than chance (50%)"),
        (90, 90, {"gold": (["ham"] * 9 + ["spam"]) * 40}, "no better than chance (90%)"),
        (0, 40, {}, None),
        (12, 12, {}, None),
        (25, 60, OPTIONS, None),
        (40, 40, OPTIONS, None),
        (27, 27, {"gold": list(map(str, range(400)))}, None),
        (97, 97, {"gold": (["ham"] * 9 + ["spam"]) * 40}, None),
    ],
)
def test_equal_accuracy_at_zero_or_at_chance_proves_nothing(store, rows, command, base, tuned, columns, said):
    code, text = command(store("base", rows(share(base), **columns)), store("tuned", rows(share(tuned), 10, **columns)))
    assert (code, "the task or the golds are probably misread" in text) == ((4, True) if said else (0, False))
    assert "-90.0%" in text and (said or "") in text


def test_a_misread_set_lends_no_weight_to_a_small_one(store, rows, command):
    def sides(size):
        others = [f"Other {n}" for n in range(size)]
        for tokens in (100, 60):
            sets = {"misread": rows([0] * 1000, tokens), "fine": rows([1] * size, tokens, question=others)}
            yield store(f"{size}-{tokens}", sets)

    assert command(*sides(20))[0] == 4
    code, text = command(*sides(300))
    assert (code, "On misread, both sides are at or near zero" in text) == (0, True)


@pytest.mark.parametrize(
    ("correct", "tokens", "code", "verdict"), [(1, 60, 0, "shown"), (1, 130, 3, "worse"), (0, 60, 4, "inconclusive")]
)
def test_json_is_one_strict_object(store, rows, command, correct, tokens, code, verdict):
    sides = store("base", rows([correct] * 300)), store("tuned", rows([correct] * 300, tokens), seed=1)
    found, text = command(*sides, "--json", "--input_price=1", "--output_price=2")
    record = json.loads(text, parse_constant=pytest.fail)
    assert (found, record["verdict"], record["problems"], record["margin"]) == (code, verdict, 300, 0.02)
    assert record["token_ratio"] == pytest.approx(dict.fromkeys(("value", "low", "high"), tokens / 100))
    assert record["accuracy_change"]["low"] < 0 < record["sets"]["sums"]["accuracy_change"]["high"]
    assert (record["base"]["accuracy"]["value"], record["tuned"]["tokens_per_problem"]["value"]) == (correct, tokens)
    assert record["base"]["cost_of_1000_correct"]["value"] == (pytest.approx(0.22) if correct else None)
    assert record["notes"] == ["These settings differ, which is allowed: --seed_everything changed from 0 to 1."]
    assert all(reason in command(*sides)[1] for reason in record["reasons"]) and record["reasons"]


def test_problems_pair_by_their_text(store, rows):
    base = rows([1, 0, 1, 1, 0], question=["a", "b", "a", "c", "d"])
    tuned = rows([0, 1, 1, 0], question=["b", "a", " a\r\n", "c"], gold=["1", "1", "1", "9"])
    found = compare(read_evaluation(store("base", base)), read_evaluation(store("tuned", {"renamed": tuned})), 0.02)
    assert found.pairs.accuracy_change.tolist() == [0, 0, 0]
    assert found.notes == [
        "The verdict leaves out 2 problems that only the base side has.",
        "The verdict leaves out 1 problem that only the tuned side has.",
    ]


def test_problems_pair_by_their_context_unless_a_side_is_too_old_to_have_one(store, rows):
    def paired(name, base):
        found = compare(read_evaluation(store(name, base)), tuned, 0.02).pairs
        return found.accuracy_change.tolist()

    tuned = read_evaluation(store("tuned", rows([1, 0], question="And now?", gold="", context=["x", "y"], score=0.5)))
    assert paired("new", rows([0, 1, 1], question="And now?", gold="", context=["y", "z", "x"], score=0.5)) == [0, 0]
    assert paired("old", rows([1, 1], question="And now?", gold="")) == [0, -1]
    with pytest.raises(UserError, match="share no question"):
        paired("bare", rows([1, 1], question="And now?", gold="", score=0.5))


EASY = [True] * 270 + [False] * 30


@pytest.mark.parametrize(
    ("base", "tuned", "code", "said"),
    [
        ({"scored": EASY}, {"scored": EASY}, 0, "30 unscored samples of the base side"),
        ({}, {"scored": EASY}, 4, "samples that only one side left unscored may hide a loss of 1"),
        ({"scored": EASY}, {}, 4, "samples that only one side left unscored may hide a loss of 1"),
        ({"scored": EASY}, {"scored": EASY, "tokens": np.where(EASY, 100, 1)}, 4, "a saving in tokens is not shown"),
        ({"scored": False}, {"scored": False}, 4, "no problem was scored on both sides"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_unscored_problems_neither_count_as_wrong_nor_hide_a_loss(store, rows, command, base, tuned, code, said):
    sides = (
        store("base", rows(RIGHT if not base else EASY, **base)),
        store("tuned", rows(EASY, **{"tokens": 60} | tuned)),
    )
    found, text = command(*sides, "--input_price=1", "--output_price=1")
    assert (found, said in text) == (code, True)
    assert re.search(r"accuracy +(100\.0% \[.*\] +100\.0%|n/a +n/a)", text)


def test_leaving_only_the_wrong_samples_unscored_shows_nothing(store, rows, command):
    tuned = rows([[1, 0]] * 300, 60, scored=[[True, False]] * 300)
    code, text = command(store("base", rows([[1, 1]] * 300)), store("tuned", tuned))
    assert (code, "may hide a loss of 50." in text) == (4, True)


def test_no_prompt_of_either_side_is_split_by_the_resampling(store, rows):
    def compared(order):
        base = read_evaluation(store("base", rows([1] * 60, problems_per_prompt=2)))
        return compare(base, read_evaluation(store(str(order[0]), rows([1] * 60, 50, 3, order))), 0.02)

    aligned = compared(range(60))
    assert [np.unique(block).size for block in aligned.pairs.blocks().reshape(10, 6)] == [1] * 10
    assert aligned.pairs.bootstrap().prompts == 10
    shuffled = compared(np.random.default_rng(0).permutation(60))
    assert shuffled.pairs.bootstrap().prompts < 5
    assert "grouped problems differently" in shuffled.notes[-1]


def test_a_loss_on_one_set_is_not_hidden_by_a_gain_on_another(store, rows, command):
    base = {"easy": rows([0] * 100 + [1] * 200), "hard": rows([1] * 50, truncated=True)}
    tuned = {"easy": rows(RIGHT, 50), "hard": rows([0] * 25 + [1] * 25, 50)}
    code, text = command(store("base", base), store("tuned", tuned))
    assert (code, "accuracy fell by 50.0 points on one slice, set hard (50 problems)" in text) == (3, True)
    assert "The base side reached its limit of 1,000 tokens in 14% of samples" in text


@pytest.mark.parametrize(
    ("difficulty", "harmed"),
    [
        ([1] * 150 + [2] * 100 + [3] * 50, {"difficulty 3": -0.6}),
        (list(range(300)), {"difficulty 240 to 299": -0.5}),
        ([None] * 200 + [1] * 40 + [2] * 60, {"difficulty 2": -0.5}),
        ([2] * 100 + [1] * 200, {"difficulty 1": -0.15}),
    ],
)
def test_a_loss_at_one_difficulty_is_not_hidden_by_a_gain_at_another(store, rows, command, difficulty, harmed):
    asked = {"difficulty": difficulty, "question": [f"Question {n:03}?" for n in range(300)]}
    base, tuned = rows([0] * 100 + [1] * 200, **asked), rows([1] * 270 + [0] * 30, 50, **asked)
    code, text = command(store("base", base), store("tuned", tuned), "--json")
    worst = json.loads(text)["slices"][0]
    assert (code, worst["state"], {worst["name"]: worst["accuracy_change"]["value"]}) == (3, "harmed", harmed)


@pytest.mark.parametrize("problems", [1, 2, 6])
@pytest.mark.parametrize("tokens", [(0, 0), (0, 5), (5, 0), (5, 3)])
@pytest.mark.parametrize("margin", [0, 0.02])
@pytest.mark.filterwarnings("error")
def test_degenerate_evaluations_are_inconclusive_or_worse(store, rows, command, problems, tokens, margin):
    sides = [store(side, rows([0] * problems, count)) for side, count in zip("ab", tokens, strict=True)]
    code, text = command(*sides, f"--margin={margin}", "--input_price=1", "--output_price=1")
    assert code in (3, 4)
    assert "nan" not in text.split("\n\n", 1)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "both sides are"),
        (["a", "a"], "both sides are"),
        (["a", "missing"], "is not a folder"),
        (["a", "other"], "share no question"),
        (["a", "b", "--margin=2"], "0.02 is two points"),
        (["a", "b", "--margin=nan"], "margin"),
        (["a", "b", "--output_price=1"], "give both"),
        (["a", "b", "--input_price=-1", "--output_price=5"], "negative"),
    ],
)
def test_bad_input_exits_with_2(store, rows, command, monkeypatch, tmp_path, arguments, message):
    store("a", rows([1])), store("b", rows([1])), store("other", rows([1], question="Another?"))
    monkeypatch.chdir(tmp_path)
    code, text = command(*arguments)
    assert (code, text.count("\n"), message in text) == (2, 1, True)


def test_the_commands_load_nothing_heavy_before_they_need_it():
    code = "import sys, lit_reason.cli.compare, lit_reason.cli.report; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "lightning", "matplotlib", "sympy", "scipy", "pandas"} & set(loaded)
