"""Multiple choice: the options of a question, and the letter that an answer picks."""

import re
from functools import lru_cache
from string import ascii_uppercase

from lit_reason.grading.spelling import TEXT, respell, trim

# Each with the fewest options that it takes: prose may well end one sentence in "A." and the next in "B.".
_OPTION_STYLES = (
    (re.compile(r"^[ \t]*\(?([A-Z])[).:][ \t]", re.MULTILINE), 2),
    (re.compile(r"(?:\\(?:text|math)[a-z]{0,2} ?\{ ?|(?<!\w))\(([A-Z])\)(?: ?\})?"), 2),
    (re.compile(r"(?<!\S)([A-Z])[).]"), 3),
)
_PICK = re.compile(r"(?i:(?:option|choice|answer):? )?(?:\( ?([A-Za-z]) ?\)[.:]?|([A-Za-z])(?:[).:](?= |$)|$)) ?(.*)")
_ANOTHER_CHOICE = re.compile(
    r"\( ?[A-Za-z] ?\)|(?<![\w\\])[A-J](?!\w)|^[^(]* [a-j]\)|^(?:or|and|[,;/+*^])|\b(?:not|wrong|incorrect)\b"
)
_MAX_OPTION_CHARACTERS = 1000


@lru_cache(maxsize=1024)
def options_of(question: str) -> dict[str, str]:
    """Each option's respelled text by its letter."""
    return {letter: respell(text) for letter, text in written_options(question).items()}


@lru_cache(maxsize=1024)
def written_options(question: str) -> dict[str, str]:
    """From lines or a run of `(A) ...`, `A) ...` or `A. ...`."""
    for style, fewest in _OPTION_STYLES:
        marks: list[re.Match[str]] = []
        for mark in style.finditer(question):
            if mark[1] == "A":
                marks = [mark]
            elif marks and len(marks) < len(ascii_uppercase) and mark[1] == ascii_uppercase[len(marks)]:
                marks.append(mark)
        if len(marks) >= fewest:
            ends = [*(mark.start() for mark in marks[1:]), len(question)]
            texts = (question[mark.end() : end].strip().split("\n\n")[0] for mark, end in zip(marks, ends, strict=True))
            return {mark[1]: text[:_MAX_OPTION_CHARACTERS] for mark, text in zip(marks, texts, strict=True)}
    return {}


def read_pick(text: str) -> tuple[str, str] | None:
    """The capital letter and the rest of `B`, `(b)`, `B. Paris` or `Option B`."""
    found = _PICK.fullmatch(re.sub(f"[ {TEXT}]+", " ", text))
    return ((found[1] or found[2]).upper(), trim(found[3])) if found else None


def same_picks(answer: str, gold: str, question: str) -> bool:
    """Whether both name the same several options, as `ACD` and `A, C, D` do."""
    given, wanted = (re.sub(rf"[ ,;(){TEXT}]|and", "", text) for text in (answer, gold))
    if not (len(wanted) > 1 and wanted.isupper() and set(wanted) <= options_of(question).keys()):
        return False
    return given == wanted or (sorted(given) == list(wanted) and not re.search("(?i)order|arrang|sequence", question))


def names_another_choice(rest: str) -> bool:
    """Whether the words after a picked letter hedge with a second one."""
    return bool(_ANOTHER_CHOICE.search(rest))
