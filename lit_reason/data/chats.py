"""The conversation and the tools in a row's cells."""

import json
import re
from typing import Any

from lit_reason.data.cells import Unusable, text_of, unpack
from lit_reason.data.json_text import json_text
from lit_reason.data.turns import SHAREGPT_KEYS, role_of, standard_tools, standard_turns
from lit_reason.records import Message, Problem

_PADDING = re.compile(r'(?<!"default)": null')  # a schema has no other use for a null value
# What verl's preprocessing scripts and DAPO's data add. The maths prompt asks for the format itself.
_INSTRUCTION = re.compile(
    r"Solve the following math problem step by step\. The last line of your response should be of the form "
    r"Answer: \$Answer \(without quotes\) where \$Answer is the answer to the problem\."
    r"|(?:Let's think step by step and output|Please reason step by step,? and put) (?:the|your) final answer "
    r"(?:within \\boxed\{+\}+|after \"####\")\.?\Z|Remember to put your answer on its own line after \"Answer:\"\.\Z"
)


def turns_of(value: Any) -> list[Message]:
    """Every message in a cell, or nothing if it holds something else."""
    return standard_turns(_filed_turns(value))


def _filed_turns(value: Any) -> list[Message]:
    turns = listed if isinstance(listed := unpack(value), list | tuple) else []
    turns = turns[0] if len(turns) == 1 and isinstance(turns[0], list) else turns  # BFCL lists a chat's rounds
    if not all(isinstance(turn, dict) and role_of(turn) for turn in turns):
        return []
    # Only padding gives the user's turn null keys. In any other chat, a null argument was meant.
    is_padded = any(cell is None for turn in turns if role_of(turn) in ("user", "human") for cell in turn.values())
    return without_nulls(turns) if is_padded else list(turns)


def without_nulls(value: Any) -> Any:
    """Arrow pads each object with the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def text_in(turn: Message) -> str:
    if isinstance(turn["content"], list):
        raise Unusable("its message is not all text")
    return text_of(turn["content"])


def question_of(value: Any) -> str:
    """Of chat messages, the user's last one, without the instruction that another trainer has added."""
    if not (turns := turns_of(value)):
        return text_of(value)
    if not (asked := [text_in(turn) for turn in turns if turn["role"] == "user"]):
        raise Unusable("its messages have none from the user")
    return _INSTRUCTION.sub("", asked[-1]).strip()


def answer_of(value: Any) -> Any:
    """Of chat messages, the assistant's closing text or tool calls. Any other value is itself the answer."""
    if not (turns := turns_of(value)):
        return value
    if turns[-1]["role"] != "assistant":
        return None
    if not (calls := turns[-1].get("tool_calls")):
        return text_in(turns[-1])
    # A reward function gets `tool_calls` as the file has them.
    without_ids = [{key: call[key] for key in call if key != "id"} for call in calls]
    return json_text(unpack(_filed_turns(value)[-1].get("tool_calls")) or without_ids)


def tools_of(value: Any) -> tuple[dict[str, Any], ...]:
    tools = _filed_tools(value)
    is_padded = tools and _PADDING.search(json.dumps(tools, default=str))
    return standard_tools(without_nulls(tools) if is_padded else tools)


def _filed_tools(value: Any) -> list[dict[str, Any]]:
    tools = listed if isinstance(listed := unpack(value), list | tuple) else ()
    return [tool for tool in map(unpack, tools) if isinstance(tool, dict)]


def filed_context(chat: Any, system: str, tools: Any) -> str:
    """`Problem.context` as it was before turns had one form. A stored holdout by content ranks problems by it."""
    roles = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "model", "function_call"), "assistant")
    turns = without_nulls(_filed_turns(chat))
    turns = [turn if "role" in turn else {SHAREGPT_KEYS.get(key, key): turn[key] for key in turn} for turn in turns]
    turns = [turn | {"role": roles.get(role_of(turn), role_of(turn))} for turn in turns]
    return Problem("", "", chat=tuple(asking(turns, system, "")), tools=without_nulls(_filed_tools(tools))).context


def asking(turns: list[Message], system: str, question: str) -> list[Message]:
    """What the model is given: the turns up to its own answer, after the row's system message if they have none."""
    while turns and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    if system and not (turns and turns[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *(turns or [{"role": "user", "content": question}])]
    return turns
