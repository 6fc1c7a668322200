"""The gist of a reply: what it does, without the words around that. Two replies agree if their gists do."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from lit_reason.grading.choices import written_options
from lit_reason.grading.claims import marked_answer
from lit_reason.grading.final_number import final_number
from lit_reason.grading.numerals import NUMBER_WORDS
from lit_reason.grading.picks import picked_letters
from lit_reason.grading.prose import stated_answer
from lit_reason.records import Problem
from lit_reason.tasks.fences import blocks
from lit_reason.tasks.tool_calls import tool_calls, with_json_calls

Kind = Literal["tool call", "JSON", "short answer", "prose"]

# By the word with which a prompt asks for a mark, what stands before and after an answer that has it.
_MARKS = {"boxed": ("\\boxed{", "}"), "<answer>": ("<answer>", "</answer>"), "answer:": ("Answer: ", "")}
_MOST_WORDS = 5
_MOST_CHARACTERS = 200
_CLOSING = 100  # the characters at the end of a reply in which "the answer is" concludes it
# Chinese and Japanese have no spaces, and about two characters to a word. A LaTeX command is no word.
_WORD = re.compile(r"[\u2e80-\U0003ffff]{1,2}|(?<![\\\w])[^\W\d_]{2,}")
_ASKS_QUANTITY = re.compile(
    r"(?i)\bhow (?:many|much|long|far|old|fast|tall|high|deep|wide)\b|\b(?:calculate|compute)\b"
    r"|\bwhat(?:'s| is| was| will be) (?:the (?:total|sum|product|difference|value)\b|[-$\d(])"
)
_ASKS_HOW_MANY = re.compile(r"(?i)\bhow (?:many|much)\b")
_CALCULATION = re.compile(r"\d\)? ?= ?\\?\$?-?\d")
_DATE_OR_CODE = re.compile(r"\d-\d|\d/\d+/\d|(?<![\d.,])0\d")
_ASKS_MORE = re.compile(
    r"(?i)\b(?:(?:re)?write|draft|create|generate|summari[sz]e|translate|describe|explain (?:why|how|what))\b"
)
_TAGGED_CALL = re.compile(r"(?s)<tool_call>(.*?)</tool_call>")
# Mistral, Granite and Phi write a mark before their calls, and Llama writes the object alone.
_OPENED_CALLS = re.compile(
    r'(?s)(?:\[TOOL_CALLS\]|<\|(?:tool_call|python_tag)\|>|\Afunctools|\A(?=\{[^{]*"parameters":))(.*)'
)


class Gist(NamedTuple):
    """`text` is the reference as a problem's gold holds it."""

    kind: Kind
    text: str

    @property
    def key(self) -> str:
        """Equal for two gists that differ only in how they are written."""
        if self.kind != "short answer":
            return self.text
        return " ".join(unicodedata.normalize("NFKC", self.text).casefold().split())


def gist_of(reply: str, problem: Problem) -> Gist:
    """`reply` holds no thinking."""
    reply = reply.strip()
    if calls := calls_made(reply):
        return Gist("tool call", "".join(f"<tool_call>{call}</tool_call>" for call in sorted(map(canonical, calls))))
    if value := _json_in(reply):
        return Gist("JSON", value)
    if not (answer := _short_answer(reply, problem)):
        return Gist("prose", reply)
    before, after = _asked_mark(reply, problem) or ("", "")
    return Gist("short answer", before + answer + after)


def split_mark(text: str) -> tuple[str, str]:
    """The text of a short answer's gist, as the opening of its mark and the answer itself."""
    for before, after in _MARKS.values():
        if text.startswith(before) and text.endswith(after):
            return before, text.removeprefix(before).removesuffix(after)
    return "", text


def calls_made(reply: str) -> list[dict[str, Any]]:
    """Only those that a server would run. Else training would save tokens by dropping the marks around them."""
    text = with_json_calls(reply)
    tagged = (tool_calls(body) or [{"name": "", "arguments": body}] for body in _TAGGED_CALL.findall(text))
    opened = map(tool_calls, _OPENED_CALLS.findall(text))
    return [call for calls in tagged for call in calls] or [call for calls in opened for call in calls]


def majority(gists: Sequence[Gist]) -> Gist:
    """The commonest, and of several such the first. All prose counts as one."""
    keys = ["" if gist.kind == "prose" else gist.key for gist in gists]
    return gists[keys.index(Counter(keys).most_common(1)[0][0])]


def is_maths(text: str) -> bool:
    return bool(re.search(r"[\d\\]", text)) and not (_WORD.search(text) or _DATE_OR_CODE.search(text))


def canonical(value: Any) -> str:
    """1.0 is 1 and true is not, and the order of keys does not matter. No text in it can pass for a tag."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True, ensure_ascii=False).replace("tool_call>", "tool_call\\u003e")


def _json_in(reply: str) -> str | None:
    """An object or an array that is the whole reply, or that is its one code block and most of it."""
    found = blocks(reply)
    text = found[0].code if len(found) == 1 and 2 * (found[0].end - found[0].start) > len(reply) else reply
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return canonical(value)
    return None


def _asked_mark(reply: str, problem: Problem) -> tuple[str, str] | None:
    """A program reads the mark that the prompt asks for, so the same answer with another or none does not agree."""
    asked, said = (problem.context + problem.question).lower(), reply.lower()
    marks = [mark for word, mark in _MARKS.items() if word in asked and word in said]
    return marks[0] if marks and marked_answer(reply) else None


def _short_answer(reply: str, problem: Problem) -> str | None:
    answer = reply
    if not _is_wanted_whole(reply, problem):
        if letters := _picked(reply, problem.question):
            return letters
        number = final_number(reply, problem.question) if _is_a_sum(reply, problem) else None
        answer = number or marked_answer(reply) or stated_answer(reply, len(reply) - _CLOSING) or reply
    is_short = len(answer) <= _MOST_CHARACTERS and "\n" not in answer and len(_WORD.findall(answer)) <= _MOST_WORDS
    is_lead_in = answer != reply and answer.rstrip("*").endswith(":")  # the point is in what follows it
    return answer.strip(" *`\"'").rstrip(".!。").rstrip("*`\"'") if is_short and not is_lead_in else None


def _picked(reply: str, question: str) -> str:
    options = written_options(question)
    return ", ".join(picked_letters(reply, options) or ()) if options else ""


def _is_wanted_whole(reply: str, problem: Problem) -> bool:
    """Taken from an essay or a program, a short answer would let the rest be dropped."""
    asked = " ".join([*(str(turn["content"]) for turn in problem.chat if turn["role"] == "system"), problem.question])
    return bool(("```" in reply or _ASKS_MORE.search(asked)) and not _asked_mark(reply, problem))


def _is_a_sum(reply: str, problem: Problem) -> bool:
    """Whether the reply's last number is its point."""
    question = problem.question
    given = f"{question} {problem.messages[-1]['content']}"  # which may be a tool's result
    has_numbers = re.search(r"\d", given) or not NUMBER_WORDS.keys().isdisjoint(_WORD.findall(given.lower()))
    asks_several = max(question.count("?"), len(_ASKS_HOW_MANY.findall(question))) > 1
    if asks_several or not has_numbers:
        return False
    return bool(_ASKS_QUANTITY.search(question) or _CALCULATION.search(reply))
