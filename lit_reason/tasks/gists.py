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
from lit_reason.tasks.tool_calls import tool_calls

Kind = Literal["tool call", "JSON", "short answer", "prose"]

_MOST_WORDS = 5
_MOST_CHARACTERS = 200
_CLOSING = 100  # the characters at the end of a reply in which "the answer is" concludes it
# Chinese and Japanese have no spaces, and about two characters to a word. A LaTeX command is no word.
_WORD = re.compile(r"[\u2e80-\U0003ffff]{1,2}|(?<![\\\w])[^\W\d_]{2,}")
_ASKS_QUANTITY = re.compile(
    r"(?i)\bhow (?:many|much|long|far|old|fast|tall|high|deep|wide)\b|\b(?:calculate|compute)\b"
    r"|\bwhat(?:'s| is| was| will be) (?:the (?:total|sum|product|difference|value)\b|[-$\d(])"
)
_CALCULATION = re.compile(r"\d\)? ?= ?\\?\$?-?\d")
_ASKS_MORE = re.compile(r"(?i)\b(?:write|draft|summari[sz]e|translate|describe|explain (?:why|how|what))\b")
_ASKS_FOR_MARK = re.compile(r"(?i)boxed|<answer>|answer:")


class Gist(NamedTuple):
    """`text` is the reference as a problem's gold holds it. Read as a reply, it has the same gist."""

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
    if calls := tool_calls(reply):
        return Gist("tool call", f"[{', '.join(sorted(map(canonical, calls)))}]")
    if value := _json_in(reply):
        return Gist("JSON", value)
    if not (answer := _short_answer(reply, problem)):
        return Gist("prose", reply)
    # A program reads a mark that the prompt asks for, so the same answer without it does not agree.
    needs_mark = marked_answer(reply) and _ASKS_FOR_MARK.search(problem.context + problem.question)
    return Gist("short answer", f"Answer: {answer}" if needs_mark else answer)


def majority(gists: Sequence[Gist]) -> Gist:
    """The commonest, and of several such the first. All prose counts as one."""
    keys = ["" if gist.kind == "prose" else gist.key for gist in gists]
    return gists[keys.index(Counter(keys).most_common(1)[0][0])]


def is_maths(text: str) -> bool:
    return not _WORD.search(text) and bool(re.search(r"[\d\\]", text))


def canonical(value: Any) -> str:
    """1.0 is 1 and true is not, and the order of keys does not matter."""
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(whole, sort_keys=True, ensure_ascii=False)


def _json_in(reply: str) -> str | None:
    """An object or an array that is the whole reply, or that is its one code block and most of it."""
    found = blocks(reply)
    text = found[0].code if len(found) == 1 and 2 * (found[0].end - found[0].start) > len(reply) else reply
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return canonical(value)
    return None


def _short_answer(reply: str, problem: Problem) -> str | None:
    if letters := _picked(reply, problem.question):
        return letters
    if _is_a_sum(reply, problem) and (number := final_number(reply, problem.question)):
        return number
    answer = marked_answer(reply) or stated_answer(reply, len(reply) - _CLOSING) or reply
    is_short = len(answer) <= _MOST_CHARACTERS and "\n" not in answer and len(_WORD.findall(answer)) <= _MOST_WORDS
    return answer.strip(" *`\"'").rstrip(".!。").rstrip("*`\"'") if is_short else None


def _picked(reply: str, question: str) -> str:
    options = written_options(question)
    return ", ".join(picked_letters(reply, options) or ()) if options else ""


def _is_a_sum(reply: str, problem: Problem) -> bool:
    """Whether the reply's last number is its point. Taken from an essay, a number would let the rest be dropped."""
    question = problem.question
    given = f"{question} {problem.messages[-1]['content']}"  # which may be a tool's result
    has_numbers = re.search(r"\d", given) or not NUMBER_WORDS.keys().isdisjoint(_WORD.findall(given.lower()))
    if not has_numbers or "```" in reply or _ASKS_MORE.search(question):
        return False
    return bool(_ASKS_QUANTITY.search(question) or _CALCULATION.search(reply))
