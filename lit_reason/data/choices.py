"""Multiple choice: options become `(A) ...` lines, and the gold becomes the letter."""

import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from lit_reason.data.cells import Unusable, text_of, unpack
from lit_reason.data.columns import Column, Columns

# The ways in which an answer may point at its option.
_LETTER, _TEXT = "letters", "the options' own text"
POSITIONS = _FROM_ZERO, _FROM_ONE = "positions counted from 0", "positions counted from 1"


def _pointed_at(answer: str, options: list[str], way: str) -> int | None:
    if way == _TEXT:
        return options.index(answer) if answer in options else None
    if way == _LETTER and (found := re.fullmatch(r"\(?([A-Za-z])(?:[).:](?: (.+))?)?", answer)):
        index = LETTERS.index(found[1].upper())
        return index if index < len(options) and found[2] in (None, options[index]) else None
    if way != _LETTER and re.fullmatch("[0-9]{1,2}", answer):
        return index if (index := int(answer) - (way == _FROM_ONE)) in range(len(options)) else None
    return None


def find_option_columns(columns: Columns) -> list[Column]:
    """Columns such as `A`, `B`, `C`, or `option_a`, or `choice1`."""
    free = {column.key: column for column in columns.unused()}
    for prefix in ("option", "choice", "opt", "op", "answer", ""):
        # Sums keep their operands in `a` and `b`, and judges two replies in `answer_a` and `answer_b`.
        is_clear = prefix not in ("op", "answer", "")
        for labels in [LETTERS.lower(), "0123456789", "123456789"] if is_clear else [LETTERS.lower()]:
            found = [free[key] for key in takewhile(free.__contains__, (prefix + label for label in labels))]
            if len(found) >= 2 and (is_clear or _has_letter_answers(columns, found)):
                return found
    return []


def _has_letter_answers(columns: Columns, options: list[Column]) -> bool:
    letters = set(LETTERS.lower()[: len(options)])
    others = [column for column in columns.all[:100] if column not in options]
    return any(
        2 * sum(str(column(row)).strip("() ").lower() in letters for row in columns.sample) > len(columns.sample)
        for column in others
    ) or (len(options) > 2 and all(column.name.isupper() or column.key[1:] for column in options))


def find_pointer(examples: Sequence[tuple[Any, list[str]]]) -> tuple[str, list[str]]:
    """The one way of pointing that fits most (answer, options) examples, and a warning if another fits as many.

    It is chosen for the whole file: in one row, `2` could be the third option, the second, or the one that says 2.
    """
    are_numbers = all(isinstance(answer, int | float) for answer, _ in examples)
    ways = [_FROM_ZERO, _TEXT, _FROM_ONE] if are_numbers else [_LETTER, _TEXT, _FROM_ZERO, _FROM_ONE]
    picks = {way: [_pointed_at(_flat(answer), options, way) for answer, options in examples] for way in ways}
    best = min(picks, key=lambda way: picks[way].count(None))
    rivals = [way for way in picks if picks[way].count(None) == picks[best].count(None) and picks[way] != picks[best]]
    warnings = [f"answers were read as {best}, but could be {way}: write them as letters" for way in rivals[:1]]
    return best, [] if best == _LETTER else warnings


def _flat(value: Any) -> str:
    return " ".join(text_of(value).split())


def options_of(value: Any) -> list[str]:
    """From a list, `{"A": ...}` or `{"label": [...], "text": [...]}`, each on one line and without its own label."""
    value = unpack(value)
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value[key] for key in sorted(value, key=str)]
    if not isinstance(value, list):
        value = _split_at_labels(_flat(value))
    value = [item for item in value if not (isinstance(item, dict) and "finish_reason" in item)]  # a server's reply
    options = [_flat(item.get("text") if isinstance(item, dict) else item) for item in value]
    while options and not options[-1]:  # a row with fewer options than the file has columns
        options.pop()
    if len(options) > len(LETTERS) or not all(options):
        raise Unusable(f"it has an empty option, or more than {len(LETTERS)} options")
    labels = [re.match(rf"\(?{LETTERS[index]}(?:\) ?|[.:] )(?=.)", option) for index, option in enumerate(options)]
    if all(labels):
        return [option[label.end() :] for option, label in zip(options, labels, strict=True) if label]
    return options


def _split_at_labels(text: str) -> list[str]:
    """`A) wood B) iron` as a list."""
    before, *pieces = re.split(r"(?:^|[,;]? )\(?([A-Za-z]) ?[).:] ?", text)
    if text not in ("", "[]") and (before or len(pieces) < 4 or not LETTERS.startswith("".join(pieces[::2]).upper())):
        raise Unusable('its options are not a list (write them as ["first", "second"])')
    return pieces[1::2]


def shuffle_in(right: str, wrong: list[str], question: str) -> tuple[list[str], str]:
    """The options in an order that depends on their text alone, so is the same in every run, and the right letter."""
    options = [_flat(right), *wrong]
    options.sort(key=lambda option: hashlib.sha256(f"{question}\n{option}".encode()).digest())
    return options, LETTERS[options.index(_flat(right))]


def letter_of(answer: str, options: list[str], pointer: str) -> str:
    answer = _flat(answer)
    # A letter or an option's words are clear whatever the other rows use; a number is not.
    for way in (pointer,) if answer.isdigit() else (pointer, _LETTER, _TEXT):
        if (index := _pointed_at(answer, options, way)) is not None:
            return LETTERS[index]
    raise Unusable(f"the answer {answer[:40]!r} is none of its {len(options)} options")


def list_options(question: str, options: list[str]) -> str:
    """The question with its options, unless it lists them itself."""
    labelled, flat = list(zip(LETTERS, options, strict=False)), _flat(question) if options else ""
    if all(any(f"{letter}{mark} {option}" in flat for mark in ").:") for letter, option in labelled):
        return question
    return "\n".join([question, *(f"({letter}) {option}" for letter, option in labelled)])


def has_labels(question: str) -> bool:
    return all(re.search(rf"(?:\b|\\n)[{letters}] ?[).:}}]", question) for letters in ("Aa", "Bb"))


def bare_letter(question: str, gold: str) -> str:
    """`(B)` is `B` where the question lists its options itself."""
    return gold[1] if len(gold) == 3 and re.fullmatch(r"\([A-Z]\)", gold) and f"\n{gold} " in question else gold
