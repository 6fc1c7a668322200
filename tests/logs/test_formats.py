"""One exchange, as each logger writes it, gives the same problem and the same counts."""

import csv
import gzip
import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from lit_reason import audit
from lit_reason.cli import main
from lit_reason.data.clusters import clustered
from lit_reason.data.datamodule import ProblemDataModule, default_task
from lit_reason.data.logs import traffic
from lit_reason.data.logs.problems import read_logged
from lit_reason.data.sources import read_problems
from lit_reason.errors import UserError
from lit_reason.tasks import AgreeTask
from tests.logs.entries import WEATHER, call, pair, request, response, save

ASKED = request("Is it wet in Oslo?", "Be kind.", tools=[WEATHER])
ANSWERED = ChatCompletion(**response(None, ending="tool_calls", tool_calls=[call("Oslo")])).model_dump(mode="json")
MESSAGE = ANSWERED["choices"][0]["message"]
GOLD = '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>'
FLAT_TOOL = {"type": "function", **WEATHER["function"]}


def responded(id, *output, **echoed):
    """The client's own class checks the form."""
    usage = {"input_tokens": 10, "output_tokens": 30, "total_tokens": 40}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 20}
    fixed = {"object": "response", "created_at": 1, "model": "m", "parallel_tool_calls": True, "tool_choice": "auto"}
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    made = Response(id=id, status="completed", output=[thought, *output], tools=[], usage=usage, **fixed, **echoed)
    return made.model_dump(mode="json")


def chunks():
    pieces = [{"name": "weather", "arguments": '{"ci'}, {"arguments": 'ty": "Oslo"}'}]
    choices = [[{"index": 0, "delta": {"tool_calls": [{"index": 0, "function": each}]}}] for each in pieces]
    choices += [[{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], []]
    fixed = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    made = (ChatCompletionChunk(choices=own, usage=None if own else ANSWERED["usage"], **fixed) for own in choices)
    return [each.model_dump(mode="json") for each in made]


CALLED = {"type": "function_call", "call_id": "call_1", **call("Oslo")["function"]}
RESPONSES_REQUEST = {"model": "m", "instructions": "Be kind.", "input": "Is it wet in Oslo?", "tools": [FLAT_TOOL]}
BATCH = [
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": ASKED},
    {"id": "batch_req_1", "custom_id": "a", "response": {"status_code": 200, "body": ANSWERED}, "error": None},
]
LITELLM = {"call_type": "acompletion", "status": "success", "model": "m", "prompt_tokens": 10, "completion_tokens": 30}
LANGFUSE = {"type": "GENERATION", "level": "DEFAULT"}
LANGFUSE_INPUT = {"messages": ASKED["messages"], "tools": [WEATHER]}
LANGFUSE_USAGE = {"input": 10, "output": 10, "output_reasoning_tokens": 20, "total": 40}
LOGS = {
    "pair": [{"request": ASKED, "response": ANSWERED}],
    "pair as text": [{"request": json.dumps(ASKED), "response": json.dumps(ANSWERED), "error": "None"}],
    "flat": [ASKED | {"response": ANSWERED}],
    "stream": [{"request": ASKED, "response": chunks()}],
    "events": [{"request": ASKED, "response": "".join(f"data: {json.dumps(each)}\n\n" for each in chunks())}],
    "responses": [{"request": RESPONSES_REQUEST, "response": responded("resp_1", CALLED)}],
    "batch": BATCH,
    "batch backwards": BATCH[::-1],
    "chat": [{"messages": [*ASKED["messages"], MESSAGE], "tools": [WEATHER], "usage": ANSWERED["usage"]}],
    "litellm": [LITELLM | {"messages": ASKED["messages"], "response": ANSWERED, "model_parameters": ASKED}],
    "litellm spend": [LITELLM | {"messages": "{}", "proxy_server_request": ASKED, "response": json.dumps(ANSWERED)}],
    "langfuse": [
        {"projectId": "p", "bookmarked": False, "input": LANGFUSE_INPUT, "output": MESSAGE},  # its trace
        LANGFUSE | {"traceId": "t", "input": LANGFUSE_INPUT, "output": MESSAGE, "usageDetails": LANGFUSE_USAGE},
    ],
    "langfuse storage": [
        LANGFUSE
        | {"provided_model_name": "m", "input": json.dumps(LANGFUSE_INPUT), "output": json.dumps(MESSAGE)}
        | {"trace_id": "t", "usage_details": LANGFUSE_USAGE}
    ],
}


def read(source, **options):
    return read_logged(source, AgreeTask(), **options)


def require_the_exchange(path):
    (problem,) = read(path).problems
    assert (problem.messages, problem.tools, problem.gold) == (ASKED["messages"], (WEATHER,), GOLD)
    total = audit(path).total
    assert (total.requests, total.prompt_tokens, total.completion_tokens, total.thinking_tokens) == (1, 10, 30, 20)


@pytest.mark.parametrize("name", LOGS)
def test_each_format(name, tmp_path):
    require_the_exchange(save(tmp_path / "log.jsonl", LOGS[name]))


def test_each_kind_of_file(tmp_path):
    (row,) = LOGS["pair"]
    (tmp_path / "app.jsonl.1.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    (tmp_path / "page.json").write_text(json.dumps({"data": LOGS["langfuse"], "meta": {"page": 1}}, indent=1))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(row), map(json.dumps, row.values())])
    for path in list(tmp_path.iterdir()):
        require_the_exchange(path)
    (tmp_path / "batch").mkdir()
    for name, half in zip(("input", "output"), BATCH, strict=True):
        save(tmp_path / "batch" / f"{name}.jsonl", [half])
    require_the_exchange(tmp_path / "batch")
    require_the_exchange(str(tmp_path / "batch/*put.jsonl"))


def test_batches_that_reuse_an_id_are_never_mismatched(tmp_path):
    asked, answered = BATCH
    assert audit(save(tmp_path / "outputs.jsonl", [answered, answered])).total.requests == 2
    assert audit(save(tmp_path / "in_turn.jsonl", BATCH * 2)).total.requests == 2
    with pytest.raises(UserError, match="could belong to several"):
        read(save(tmp_path / "apart.jsonl", [asked, asked, answered, answered]))


def test_a_batch_with_its_file_of_expired_requests_is_one_log(tmp_path):
    expired = {"id": "batch_req_2", "custom_id": "b", "response": None, "error": {"code": "batch_expired"}}
    parts = {"in": [BATCH[0], BATCH[0] | {"custom_id": "b"}], "out": BATCH[1:], "errors": [expired]}
    files = [str(save(tmp_path / f"{name}.jsonl", rows)) for name, rows in parts.items()]
    assert default_task({"train": files}, "compress") == "agree"
    data = ProblemDataModule(train=files)
    data.task = AgreeTask()
    assert [problem.gold for problem in data.read_training()["in"]] == [GOLD]


def test_failed_and_partial_entries_are_counted_and_skipped(tmp_path):
    rows = [
        pair("Yes?", "Yes"),
        {"request": ASKED, "response": {"error": {"message": "Rate limit", "type": "rate_limit_error"}}},
        {"request": ASKED, "status_code": 500},
        LITELLM | {"status": "failure", "messages": ASKED["messages"]},
        {"request": ASKED, "response": chunks()[:2]},
        {"request": ASKED, "response": None},
        {"request": ASKED, "response": {"choices": 3}},
        json.dumps(pair("No?", "No"))[:-9],
    ]
    path = save(tmp_path / "log.jsonl", rows)
    bill, found = audit(path), read(path)
    assert (bill.total.requests, [problem.gold for problem in found.problems], found.unscored) == (1, ["Yes"], 0)
    assert sorted(bill.skips.counts.values()) == [1, 1, 1, 1, 3]
    assert "3 that failed (first at log.jsonl:2)" in found.warning()


def test_each_turn_of_a_chat_is_a_problem_once_and_its_conversation_is_one_cluster(tmp_path):
    turns = [
        {"role": "user", "content": "Is it wet in Oslo?"},
        {"role": "assistant", "content": None, "tool_calls": [call("Oslo")]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
        {"role": "assistant", "content": "<think>Rain is wet.</think>Yes."},
    ]
    other = [{"role": "user", "content": "Is fire cold?"}, {"role": "assistant", "content": "No"}]
    rows = [{"messages": chat, "tools": [WEATHER]} for chat in (turns[:2], turns, other)]
    path = save(tmp_path / "chats.jsonl", rows)
    first, second, third = clustered({"": read(path).problems})[""]
    assert (first.gold, second.gold, third.gold) == (GOLD, "Yes", "No")
    assert [turn["role"] for turn in second.chat] == ["user", "assistant", "tool"]
    assert first.cluster == second.cluster != third.cluster
    assert audit(path).total.requests == 3


def test_the_time_in_a_system_prompt_parts_no_copies_and_no_conversation():
    rows = [pair(text, "Yes", system=f"It is 2025-01-01 09:0{n}.") for n, text in enumerate(["Milk?", *["Tea?"] * 3])]
    rows[3]["request"]["messages"] += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Sure?"}]
    other, *related = (problem.cluster for problem in clustered({"": read(rows).problems})[""])
    assert len(related) == 3 and len(set(related)) == 1 and other not in related


def test_inspect_shows_each_reference(tmp_path, capsys):
    main(["inspect", str(save(tmp_path / "log.jsonl", LOGS["pair"])), "--task=agree", "--jsonl"])
    assert json.loads(capsys.readouterr().out)["answer"] == GOLD


def test_a_response_that_continues_another_gets_its_turns(tmp_path):
    result = {"type": "function_call_output", "call_id": "call_1", "output": "rain"}
    text = {"type": "output_text", "text": "Yes", "annotations": []}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
    rows = LOGS["responses"] + [
        {
            "request": RESPONSES_REQUEST | {"input": [result], "previous_response_id": id},
            "response": responded("r", said),
        }
        for id in ("resp_1", "not in the log")
    ]
    found = read(save(tmp_path / "log.jsonl", rows))
    first, second = clustered({"": found.problems})[""]
    assert [turn["role"] for turn in second.chat] == ["system", "user", "assistant", "tool"]
    assert (second.gold, second.cluster) == ("Yes", first.cluster)
    assert found.unscored == pytest.approx(1 / 3)


def test_the_reference_is_the_majority_and_the_unscored_share_is_of_the_traffic():
    essay = "Well, that depends on a great many things, which I shall now go through."
    rows = [pair("Tea?", reply) for reply in ("No", "yes.", "Yes")]
    rows += [pair("Why?", essay), pair("Why?", essay), pair("Go on", "Then I", ending="length")]
    found = read(rows)
    assert [(problem.question, problem.gold) for problem in found.problems] == [("Tea?", "yes")]
    assert (found.unscored, [problem.gold for problem in found.prose]) == (0.5, [essay])
    with pytest.raises(UserError, match=r"2 that were answered in prose.*--task\.url"):
        read(rows[3:5])


def test_a_route_is_chosen_by_the_name_that_audit_gives_it(tmp_path):
    rows = [pair(f"{day}?", "Yes", system=f"Today is 2025-01-0{day}.") | {"tags": {"team": "a"}} for day in (1, 2)]
    rows += [pair("3?", "No", (1, 1, 0), system="Sort it.") | {"tags": {"team": "b"}, "api_key": "sk-1"}]
    path = save(tmp_path / "log.jsonl", rows)
    assert [problem.question for problem in read(path, route=audit(path).start.route.name).problems] == ["1?", "2?"]
    found = read(path, route="b", route_column="tags.team")
    (problem,) = found.problems
    assert found.unscored == pytest.approx(2 / 3)
    assert problem.row == {"route": "b", "kind": "short answer", "reply": "rare"}
    with pytest.raises(UserError, match=r"no route 'c' \(its largest are a, b\)"):
        read(path, route="c", route_column="tags.team")


def test_the_sample_of_a_large_log_does_not_depend_on_its_order(monkeypatch):
    for module in (traffic.__name__, read_logged.__module__):
        monkeypatch.setattr(f"{module}.MOST_REQUESTS", 10)
    rows = [pair(f"Is {number} odd?", "Maybe") for number in range(60)]
    forwards, backwards = ({problem.question for problem in read(own).problems} for own in (rows, rows[::-1]))
    assert len(forwards) == 10 and forwards == backwards


def test_a_task_that_needs_golds_takes_no_response_for_one():
    rows = [pair("1 + 1?", "2")]
    with pytest.raises(UserError, match="is a log, which has no golds: use --task=agree"):
        read_problems(rows, question_column="request.messages")
    (problem,) = read_problems([rows[0] | {"answer": "3"}], question_column="request.messages").problems
    assert problem.gold == "3"


@pytest.mark.parametrize(
    ("settings", "unscored"),
    [
        ({"reasoning_effort": "low"}, 0.5),
        ({"reasoning": {"effort": "minimal"}}, 0.5),
        ({"thinking": {"type": "disabled"}}, 0.5),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, 0.5),
        ({"reasoning_effort": "high"}, 0),
        ({"reasoning_effort": None}, 0),
    ],
)
def test_no_saving_is_claimed_on_a_request_that_turns_thinking_down(tmp_path, settings, unscored):
    rows = [pair("What is 1 + 1?", "2"), {"request": request("What is 2 + 2?", **settings), "response": response("4")}]
    assert read_logged(save(tmp_path / "log.jsonl", rows), AgreeTask()).unscored == unscored
