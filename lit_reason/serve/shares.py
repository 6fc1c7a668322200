"""What each caller may see of a reply. Text whose owner is in doubt goes to nobody."""

import re
from collections.abc import Iterator
from itertools import pairwise

from lit_reason.grading.markers import HEADER, THINK_TAG, find_boxes
from lit_reason.serve.protocol import Said
from lit_reason.tasks import Task
from lit_reason.tasks.fences import blocks
from lit_reason.tasks.maths import MathTask
from lit_reason.tasks.packing import Piece, cut
from lit_reason.tasks.summaries import open_sections
from lit_reason.tasks.tool_calls import tool_calls

_LABEL = re.compile(r"(?i)\b(answer)[ _]?(\d{1,4})(?=\W{0,3}:)")
_MENTION = re.compile(r"(?i)\b(problem|question)[ _#({]{0,4}(\d{1,4})\b")
_AFTER_BOX = re.compile(r"(?:\s{0,2}(?:\\[)\]]|\$)|[*.])*")
_TOOL_CALL = re.compile(r"(?s)<tool_call>.*?</tool_call>")
_QUOTE = 12  # characters; a shorter question may be in any text by chance


def whole(text: str, task: Task, stopped: bool, in_think: bool, has_tools: bool) -> Said:
    """The reply to a prompt of one, all of which is that caller's."""
    ((_, content, _),) = cut(text, 1, stopped, in_think)
    thinking = THINK_TAG.sub("", text.rpartition("</think>")[0] if content else text).strip()
    if has_tools and stopped and (calls := tool_calls(content)):
        remark = _TOOL_CALL.sub("", content).strip() if "<tool_call>" in content else ""
        return Said(remark, thinking, True, tuple(calls))
    if isinstance(task, MathTask):
        content = _unnumbered(re.sub(r"\A#+ ?Problem 1\b:?\s*", "", content), 1)
    return Said(content, thinking, stopped)


def sections(
    text: str, task: Task, questions: list[str], pieces: list[Piece], stopped: bool, in_think: bool
) -> Iterator[Said | None]:
    """Each problem's own section of a packed reply, with no thinking. None for one that must be asked alone."""
    count = len(pieces)
    ((_, spoken, _),) = cut(text, 1, stopped, in_think)
    unended = {each.position + 1: each for each in open_sections(spoken, task, questions, pieces, False, True)}
    headers = _header_numbers(spoken, task.fenced)
    in_order = headers == sorted(set(headers))  # of two equal headers, either may be one that a question asked for
    for number, (_, own, _) in enumerate(cut(spoken, count, stopped, False, task.fenced), 1):
        piece = pieces[number - 1]
        question = questions[number - 1]
        if number in unended:
            own = unended[number].private_text() or ""
        # If the next header is missing, the next problem's answer may stand under this one.
        has_end = number + 1 in [*headers, count + 1]
        if isinstance(task, MathTask):
            label = _LABEL.search(own)
            own = _unnumbered(_up_to_answer(own, piece, label), number)
            has_end = has_end or bool(label)
        mentioned = {int(found[2]) for pattern in (_LABEL, _MENTION) for found in pattern.finditer(own)}
        names_another = any(1 <= each <= count for each in mentioned - {number})
        quotes = any(len(other) >= _QUOTE and other in own and other not in question for other in questions)
        if not (own and in_order and has_end) or piece.error or names_another or quotes:
            yield None
            continue
        (alone,), _ = task.read(own, 1, lenient=True, questions=[question])
        yield Said(own) if alone.answer == piece.answer else None


def _header_numbers(spoken: str, fenced: bool) -> list[int]:
    """A comment in code is no header. One that is repeated at once, as in an echo of the question, counts once."""
    code = blocks(spoken) if fenced else []
    found = [each for each in HEADER.finditer(spoken) if not any(b.start <= each.start() < b.end for b in code)]
    echoes = {
        b for a, b in pairwise(found) if a["number"] == b["number"] and not spoken[a.end() : b.start()].strip("*: \n")
    }
    return [int(each["number"]) for each in found if each not in echoes]


def _up_to_answer(section: str, piece: Piece, label: re.Match[str] | None) -> str:
    """What follows the answer may be a summary of them all."""
    boxes = find_boxes(section, label.start() if label else 0, len(section))
    end = next((box.end for box in boxes if box.content == piece.answer), len(section))
    return section[:end] + _AFTER_BOX.findall(section, end)[0]


def _unnumbered(section: str, number: int) -> str:
    """A caller's place in a prompt means nothing to them."""
    return _LABEL.sub(lambda label: label[1] if int(label[2]) == number else label[0], section)
