"""Chats with tools, as several trainers and APIs write them, reach the model in one form."""

import copy
import json

import datasets
import pytest

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.holdout import Holdout, rank_of
from lit_reason.data.sources import read_problems
from lit_reason.data.turns import standard_turns
from tests.data.test_cases import CASES

ASKED = {"role": "user", "content": "How many lamps are on the shelf?"}
COUNT = {"name": "shelf_count", "arguments": {"item": "lamps"}}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "shelf_count", "description": "shelf count", "parameters": SCHEMA}}


def history(*ids, content=""):
    calls = [{"id": each, "type": "function", "function": COUNT} for each in ids]
    results = [{"role": "tool", "content": '{"count": 41}', "tool_call_id": each} for each in ids]
    return [ASKED, {"role": "assistant", "content": content, "tool_calls": calls}, *results]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("name", "call_id"), [("openai_history", "call_a"), ("swift_roles", "c00001000"), ("sharegpt_calls", "c00001000")]
)
def test_an_earlier_call_and_its_result(name, call_id, padded):
    path = CASES / f"{name}.jsonl"
    source = datasets.Dataset.from_list(list(map(json.loads, path.read_text().splitlines()))) if padded else path
    problem = read_problems(source).problems[0]
    assert (problem.messages, problem.tools, problem.gold) == (history(call_id), (TOOL,), "41")


RESULT = {"role": "tool_response", "content": {"count": 41}}
CALLED = {"role": "tool_call", "content": json.dumps(COUNT)}
ENCODED = COUNT | {"arguments": json.dumps(COUNT["arguments"])}


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"role": "assistant", "content": "Wait."}, CALLED, CALLED, RESULT, RESULT],
         history("c00001000", "c00001001", content="Wait.")),
        ([{"from": "function_call", "value": f"<think>Hm.</think>\n{json.dumps([COUNT])}"}, RESULT],
         history("c00001000", content="<think>Hm.</think>")),
        ([{"role": "assistant", "function_call": ENCODED}, RESULT | {"role": "function"}], history("c00001000")),
        ([{"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(COUNT)}]}, RESULT],
         history("c00001000")),
        ([{"type": "function_call", "id": "fc", "call_id": "a", **ENCODED},
          {"type": "function_call_output", "call_id": "a", "output": '{"count": 41}'}], history("a")),
    ],
)  # fmt: skip
def test_other_spellings(turns, expected):
    before = copy.deepcopy(turns)
    assert standard_turns([ASKED, *turns]) == expected == standard_turns(expected)
    assert turns == before


def test_what_cannot_be_read_is_kept():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}
    assert standard_turns([picture]) == [picture]
    assert standard_turns([{"from": "function_call", "value": "f(1)"}]) == [{"role": "assistant", "content": "f(1)"}]
    (turn,) = standard_turns([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"cut": '}]}])
    assert turn["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"cut": '}


def test_closing_calls_are_the_gold_and_the_model_sees_none_of_them():
    (problem,) = read_problems([{"messages": [ASKED, CALLED, CALLED]}], golds="whole").problems
    assert (problem.messages, json.loads(problem.gold)) == ([ASKED], [{"type": "function", "function": COUNT}] * 2)


def test_a_null_default_stays_in_a_schema_and_tools_that_are_no_schemas_are_named():
    tool = {"name": "f", "parameters": {"properties": {"due": {"default": None}}}}
    row = {"question": "q?", "answer": "1"}
    assert read_problems([row | {"tools": [tool]}]).problems[0].tools == ({"type": "function", "function": tool},)
    assert "not shown what 'tools' holds" in read_problems([row | {"tools": "def f(): ..."}]).warning()


def test_a_released_checkpoint_ranks_a_chat_as_its_file_spelt_it():
    rows = [json.loads((CASES / "sharegpt_calls.jsonl").read_text().splitlines()[0].replace("lamps", f"no. {n}"))
            for n in range(100)]  # fmt: skip
    held = set()
    for row in rows:
        texts = [turn["value"] for turn in row["conversations"]]
        turns = [
            {"role": role, "content": text} for role, text in zip(("user", "assistant", "tool"), texts, strict=False)
        ]
        if rank_of(texts[0], json.dumps([*json.loads(row["tools"]), *turns])) <= 0.1:
            held.add(texts[0])
    data = ProblemDataModule(train=rows)
    data.setup("fit")
    data.keep_split(Holdout("content", {"problems": 0.1}))
    assert {problem.question for problem in data.eval_sets["holdout"]} == held != set()
