"""A cheap canonical form of an answer."""

import re

from lit_reason.grading.numerals import read_number
from lit_reason.grading.spelling import DOLLAR, compact, respell
from lit_reason.grading.words import as_words

MAX_ANSWER_CHARACTERS = 2000  # a longer answer is wrong unless it is the gold, character for character


def answer_key(answer: str) -> str:
    """Equal for answers that differ only in spelling, such as `0.5` and `x = \\dfrac12`. It does no algebra."""
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return answer
    text = re.sub(rf"^[a-zA-Z] ?= ?(?=[^a-zA-Z=]*$|\\frac[^a-zA-Z=]*$)|^{DOLLAR}|°$", "", respell(answer)).strip()
    if number := read_number(text):
        return str(number.value)
    if choice := re.fullmatch(r"\(([A-Z])\)", compact(text)):
        return choice[1]
    return as_words(text) or compact(text)
