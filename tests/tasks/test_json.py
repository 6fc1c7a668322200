"""The `json` task: which value is the answer, models' own call syntaxes, and BFCL's golds."""

import json
import math

import pytest

from lit_reason.errors import UserError
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.records import Problem
from lit_reason.tasks import Completion, JsonTask
from lit_reason.tasks.tool_calls import tool_calls, with_json_calls

TYPES = {"room": {"type": "string"}, "guests": {"type": "integer"}, "quiet": {"type": "boolean"}}
TOOLS = ({"type": "function", "function": {"name": "hotel.book", "parameters": {"properties": TYPES}}},)
ARGUMENTS = {"room": "12", "guests": 4, "quiet": True}
CALL = {"name": "hotel.book", "arguments": ARGUMENTS}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
NATIVE = {
    "qwen3.5": "<tool_call>\n<function=hotel.book>\n<parameter=room>\n12\n</parameter>\n<parameter=guests>\n4\n"
    "</parameter>\n<parameter=quiet>\nTrue\n</parameter>\n</function>\n</tool_call>",
    "gpt-oss": "<|channel|>analysis<|message|>Book.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.hotel.book <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}",
    "gpt-oss, in the role": f" to=functions.hotel.book<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}",
    "mistral": f"[TOOL_CALLS]hotel.book[ARGS]{json.dumps(ARGUMENTS)}",
    "older mistral": f"[TOOL_CALLS][{json.dumps(CALL)}]",
    "llama": f"<function=hotel.book>{json.dumps(ARGUMENTS)}</function>",
}


def score(reply, gold, tools=()):
    text = with_json_calls(ThinkingMarks.of(None).standardised(reply), tools)
    (piece,), _ = JsonTask().read(text, 1)
    problem = Problem("?", gold if isinstance(gold, str) else json.dumps(gold), tools=tools)
    return JsonTask().grade([Completion(problem, piece.text, piece.answer)])[0][0]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ('{"a": 1} The answer comes from passage [1].', '{"a": 1}'),
        ("By [3], the list is [1, 2]. See [4].", "[1, 2]"),
        ("They are [1, 2].", "[1, 2]"),
        ('```json\n{"a": 1}\n```\nThe input {"b": 2} has no more.', '{"a": 1}'),
        ('```json\n{"a": 1}\n```\nActually, it is {"a": 2}.', '{"a": 2}'),
        ('```json\n{"a": 1}\n```\nFixed:\n```json\n{"a": 2}\n```', '{"a": 2}'),
        ('It is {"a": 1}. For example, Rome would give:\n```json\n{"a": 2}\n```', '{"a": 1}'),
        ('Here is an example:\n{"a": 1}', '{"a": 1}'),
        ('{"a": 2} or {"a": 1}', None),
        ('{"a": "use <function=f> here"}', '{"a": "use <function=f> here"}'),
    ],
)
def test_the_value_that_a_reply_commits_to(reply, answer):
    assert JsonTask().answer(reply) == answer


@pytest.mark.parametrize("reply", NATIVE.values(), ids=NATIVE)
def test_a_models_own_syntax(reply):
    assert score(reply, CALL, TOOLS) == 1
    assert score(reply.replace("4", "5"), CALL, TOOLS) == 0
    assert score(reply, [CALL, CALL], TOOLS) == 0


@pytest.mark.parametrize("family", ["qwen3.5", "mistral", "llama"])
def test_several_calls_in_a_models_own_syntax(family):
    assert score(NATIVE[family] * 2, [CALL, CALL], TOOLS) == 1


def test_broken_arguments_are_not_no_arguments():
    gold = {"name": "stop", "arguments": ""}
    replies = ["<function=stop>\n</function>", "[TOOL_CALLS]stop[ARGS]{}", '[TOOL_CALLS]stop[ARGS]{"now":']
    assert [score(reply, gold) for reply in replies] == [1, 1, 0]


def test_the_tokenizers_own_parser_comes_first():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    calls = {"open_pattern": r"@(?P<name>[\w.]+)\n", "close": "@end", "repeats": True, "content": "kv-lines"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "bot:", "fields": {"tool_calls": calls, "content": {}}}
    reply = "<think>hm</think>Wait.@hotel.book\nroom: 12\nguests: 4\nquiet: true\n@end"
    assert with_json_calls(reply, TOOLS, tokenizer) == f"<think>hm</think>Wait.\n{TAGGED}"
    assert tool_calls(with_json_calls(NATIVE["mistral"], TOOLS, tokenizer)) == [CALL]


@pytest.mark.parametrize(
    "gold",
    [
        [{"id": "c", "function": CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}}],
        {"type": "function_call", "call_id": "c", "name": CALL["name"], "arguments": json.dumps(ARGUMENTS)},
        {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]},
    ],
)
def test_a_golds_spelling(gold):
    assert (score(TAGGED, gold), score(TAGGED.replace("4", "5"), gold)) == (1, 0)


@pytest.mark.parametrize("calls", [[CALL], [CALL, CALL]])
def test_what_a_gold_has_beside_its_calls_counts(calls):
    replies = [json.dumps({"tool_calls": calls, "intent": intent}) for intent in ("sell", "buy")]
    assert [score(reply, replies[0]) for reply in replies] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        ({"room": "sea-view", "guests": 4.0}, 1),
        ({"room": "12", "guests": 4, "quiet": True, "bed": {"size": "king"}}, 1),
        ({"room": "12", "guests": 4, "bed": {"size": "cot"}}, 0),
        ({"room": "12", "guests": 4, "quiet": 1}, 0),
        ({"room": "12", "guests": 4, "pets": 0}, 0),
        ({"room": 12, "guests": 4}, 0),
        ({"room": "12"}, 0),
    ],
)
def test_bfcls_allowed_values(arguments, right):
    allowed = {"room": ["12", "Sea view"], "guests": [4], "quiet": [True, ""], "bed": ["", {"size": ["King"]}]}
    replies = [{"name": "hotel.book", "arguments": arguments}, [{"hotel_book": json.dumps(arguments)}]]
    assert [score(json.dumps(reply), [{"hotel.book": allowed}], TOOLS) for reply in replies] == [right, right]
    assert score(json.dumps(replies[0]), [{"hotel.book": allowed}]) == 0  # with no such tool, the gold is plain JSON


def test_each_of_bfcls_calls_needs_its_own():
    gold = [{"hotel.book": {"guests": [1, 2]}}, {"hotel.book": {"guests": [1]}}]
    replies = [[{"hotel.book": {"guests": n}} for n in counts] for counts in ([1, 2], [2, 1], [2, 2], [1], [1, 2, 1])]
    assert [score(json.dumps(reply), gold, TOOLS) for reply in [gold, *replies]] == [1, 1, 1, 0, 0, 0]


def test_a_schema_reads_no_other_document(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(UserError, match="put that part in it"):
        JsonTask(schema={"$ref": other.as_uri()}).check([Problem("?", "{}")])
    own = JsonTask(schema={"$ref": "#/$defs/a", "$defs": {"a": {"type": "object"}}})
    assert [own.gradable(Problem("?", gold)) for gold in ("{}", "[]")] == [True, False]


def test_a_gold_in_prose_gives_no_score(caplog):
    assert math.isnan(score("Go away", "You are welcome."))
    assert math.isnan(score("null", "You are welcome."))
    JsonTask().check([Problem("?", gold) for gold in ("{}", "Sorry.", "Which?")])
    assert "No reply can be right on 2 of 3 rows" in caplog.text
