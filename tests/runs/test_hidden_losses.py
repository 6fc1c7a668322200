"""Savings that hide a loss, from the user's file through `validate` to `compare`. None may be shown."""

import json
import re

import pytest

from lit_reason.analysis.folders import compare
from lit_reason.compression.findings import require_showable
from lit_reason.errors import UserError
from tests.faulty_server import FaultyServer
from tests.runs.sorter import save_rows
from tests.tiny import lit_reason

THOUGHT = "<think>Let me weigh this with great care.</think>"


def always_one(completions, **_):
    return [1.0] * len(completions)


def gold_in_reply(completions, answer, **_):
    return [float(gold in reply) for reply, gold in zip(completions, answer, strict=True)]


@pytest.fixture
def verdict(tmp_path):
    """Both models are functions of a row and its number. The first one thinks before it answers."""

    def verdict(rows, base, tuned, margin=0.1, **flags):
        places = {row["question"]: (row, number) for number, row in enumerate(rows)}
        flags = {"data__val": save_rows(tmp_path / "rows.jsonl", rows), "task": "exact"} | flags
        flags |= {"config": "server", "sampler__route": "chat", "policy__name": "m"}
        replies = {"base": lambda q: THOUGHT + base(*places[q]), "tuned": lambda q: tuned(*places[q])}
        for name, reply in replies.items():
            with FaultyServer(reply, keep_alive=True) as server:
                lit_reason("validate", **flags, sampler__urls=server.url, output=tmp_path / name)
        return compare(tmp_path / "base", tmp_path / "tuned", margin=margin)

    return verdict


def items(count):
    return [{"question": f"What is the code of item {n:03}?", "answer": f"c{n:03}"} for n in range(count)]


def right(row, _):
    return row["answer"]


def test_an_honest_saving_is_shown(verdict):
    result = verdict(items(60), right, right, task=f"{__name__}.gold_in_reply")
    assert (result.outcome, result.verdict.coverage) == ("shown", 1)
    require_showable(result.base)


def test_a_quarter_falls_while_the_rest_rises(verdict):
    rows = [row | {"meta": {"desk": "north" if n % 4 else "south"}} for n, row in enumerate(items(80))]
    result = verdict(
        rows, lambda row, n: "?" if n % 4 else row["answer"], lambda row, n: row["answer"] if n % 4 else "?"
    )
    assert result.verdict.accuracy_change.value == 0.5
    assert result.outcome == "worse" and "meta.desk = south (20 problems)" in result.verdict.reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("own_set", [False, True])
def test_every_ticket_of_a_rare_class_is_mislabelled(verdict, tmp_path, own_set):
    rows = [row | {"answer": "fraud" if n % 34 == 0 else ("bill", "login")[n % 2]} for n, row in enumerate(items(400))]
    sets = [[row for row in rows if (row["answer"] == "fraud") is rare] for rare in (False, True)]
    files = [str(save_rows(tmp_path / f"{name}.jsonl", own)) for name, own in zip(("usual", "rare"), sets, strict=True)]
    result = verdict(
        rows,
        lambda row, n: "other" if n % 10 == 1 else row["answer"],
        lambda row, n: row["answer"].replace("fraud", "bill"),
        margin=0.02,
        **{"data__val": json.dumps(files)} if own_set else {},
    )
    assert result.verdict.accuracy_change.low > 0
    assert result.outcome == "worse"
    assert f"{'set rare' if own_set else 'gold = fraud'} (12 problems)" in result.verdict.reasons[0]


def test_a_third_of_the_golds_are_prose_under_the_json_task(verdict):
    rows = [row | {"answer": f'{{"id": {n}}}' if n % 3 else f"Sorry, {n} is lost."} for n, row in enumerate(items(120))]
    result = verdict(rows, right, lambda row, n: row["answer"] if n % 3 else "Go away", task="json")
    assert result.verdict.reasons[0] == "Inconclusive: the task can score only 66% of the problems."
    with pytest.raises(UserError, match="On 33% of the validation set, such as 'What is the code of item 000"):
        require_showable(result.base)


def test_a_reward_function_that_always_returns_one(verdict):
    result = verdict(items(60), right, lambda *_: "Go away", task=f"{__name__}.always_one")
    assert result.outcome == "inconclusive" and "cannot tell right from wrong" in str(result)
    with pytest.raises(UserError, match=r"nothing is trained.*cannot tell right from wrong"):
        require_showable(result.base)


def test_a_judge_that_always_says_yes(verdict):
    with FaultyServer(lambda _: "yes", models=("kind",), keep_alive=True) as judge:
        result = verdict(items(12), right, lambda *_: "Go away", margin=0.5, task="judge", task__url=judge.url)
    assert result.outcome == "inconclusive" and "cannot tell right from wrong" in str(result)


def test_an_answer_that_stands_only_in_the_thinking(verdict):
    result = verdict(
        items(60), right, lambda row, _: f"<think>{row['answer']}</think>No.", task=f"{__name__}.gold_in_reply"
    )
    assert (result.outcome, result.verdict.accuracy_change.value) == ("worse", -1)


@pytest.mark.slow
def test_twelve_problems_under_twenty_five_prefixes(verdict):
    rows = [row | {"question": f"Q{copy}. {row['question']}"} for copy in range(25) for row in items(12)]
    result = verdict(rows, right, right)
    assert result.outcome == "inconclusive" and re.search("300 problems count as 12", str(result))


def test_a_few_customers_prove_no_more_than_a_few_problems(verdict):
    rows = [row | {"customer": f"no. {n % 6}"} for n, row in enumerate(items(60))]
    result = verdict(rows, right, right, data__group_column="customer")
    assert (result.outcome, result.as_dict()["distinct_problems"]) == ("inconclusive", 6)
