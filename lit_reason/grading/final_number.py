"""The number that a reply gives as its answer."""

import re
from itertools import pairwise
from typing import NamedTuple

from lit_reason.grading.claims import claims, is_calculation, is_conclusion, readings
from lit_reason.grading.normalise import MAX_ANSWER_CHARACTERS
from lit_reason.grading.numerals import NUMBER_WORDS, read_number
from lit_reason.grading.spelling import DOLLAR, TEXT, respell

_LONG_REPLY = 2000  # characters
_FINISHED = re.compile(r"(?:[.!?。$*]|\\[)\]])[\"')]?\Z")
_OPTION = re.compile(r"\(?[A-J]\)?\.?")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)([^*]+)\*\*")
_BOLD_MARK = re.compile(r"(?<=[\d)])( ?)(\*\*)\1(?=-?[\d(])|\*\*")  # between numbers it is a power
# These patterns read respelled text.
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_FACTOR = (
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+"
    rf"|\\(?:frac|binom|overline|sqrt(?:\[\d\])?)(?: ?{_GROUP})+|\\pi\b|\((?:[-+/\d.,^{{}} ]|\\cdot)+\))"
)
_LETTER = rf"(?!a [a-z])[a-zA-Z](?![a-zA-Z\d])(?:[_^]{_GROUP})*"
_OPERAND = rf"(?:{_FACTOR}(?:{_FACTOR}| (?=\\[fsp]){_FACTOR}|\^{_GROUP})*|{_LETTER})"
# A word takes its digits with it, so that H2O and cm^2 hold no number. A minus after a value subtracts.
_TERM = re.compile(
    rf"(?P<term>(?:(?<![a-zA-Z\d)}}%-])-)?{_OPERAND}(?:(?: ?(?:[-+/]|\\cdot|\\div|\\pm) ?| x |:){_OPERAND})*)"
    r"(?P<scale> (?:hundred|thousand|[mb]illion|trillion)\b)?(?=(?: ?(?P<unit>%|[a-zA-Z]+))?)"
    rf"|\\?[a-zA-Z]+(?:[_^]{_GROUP}|(?<=[A-Z])\d+)*"
)
_WORKING = re.compile(r"(?<=[\d)}]) ?(?:[-+x]|\\cdot|\\div) ?[\d(\\.]")
# A sum whose numbers have units, or that is spelled out.
_OPERATOR = r"(?:\\cdot|\\div|\+|\b(?:times|plus|minus|divided by|multiplied by))"
_OPERATOR_BEFORE = re.compile(rf"(?:{_OPERATOR}|\d [a-z]+ [-x/]) ?$")
_OPERATOR_AFTER = re.compile(rf"(?: [a-z]+)? ?(?:{_OPERATOR}| [-x/]) ?\d")
_OPENS_WITH = re.compile(r"(?:[a-zA-Z] ?=|about|approximately|exactly|\\approx|\W)*")
_NAME = re.compile(r"(?:[^=,]*= ?)?")
_UNIT = re.compile(r"[%°]?(?: [a-zA-Z][a-zA-Z /.]*(?:\^\{\d\})?)?")
_OR = re.compile(r" ?(?:%|[a-zA-Z]+)?[.,]? \(?[Oo]r (?:maybe |perhaps |possibly )?")
_LIST = re.compile(r"(?i)\W*(?:about )?(?:[\d.]+,? (?:and |to )?)+")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:\bnot|n't(?: be)?|(?:instead|half) of|(?:rather|more|less|fewer) than|\\ne|between(?: \S+ and)?) $"
)
_DENIED_AFTER = re.compile(r" is (?:wrong|incorrect|not (?:right|correct|the answer))")
_REASON = re.compile(r"\b(?:because|since|if|when)\b[^,]*$|[\w%] \([^)]*$")
_SETTING = re.compile(
    r"(?i)(?:, with|\b(?:in|for|over|after|per|on|each of|out of|among|across|than))(?: the| all| those)? $"
)


class _Value(NamedTuple):
    text: str
    unit: str  # the word after it
    before: str  # its sentence, up to it
    end: int

    @property
    def phrase(self) -> tuple[str, ...]:
        """With a word beside it, by which a number that is copied from the question is known."""
        return (self.text, self.unit) if self.unit else (self.text, "", *self.before.split()[-1:])


def final_number(reply: str, question: str) -> str | None:
    """A boxed, stated or bold value, else the last one that the reply arrives at. A hedge is None."""
    given = {value.phrase for line in question.splitlines() for value in _values(_in_digits(line))}
    for claim in claims(reply):
        if claim.boxed:
            return _boxed(claim.text)
        if _OPTION.fullmatch(claim.text):
            return None
        values = _values(claim.text)
        if values and _OPENS_WITH.fullmatch(values[0].before) and not (values[1:] and values[0].phrase in given):
            return _unless_hedged(values[0], values)
    # Long working that breaks off in mid-sentence has not arrived at the numbers that it passed.
    broken_off = len(reply) > _LONG_REPLY and not _FINISHED.search(reply[-8:])
    for sentences in readings(reply.rpartition("\n")[2] if broken_off else reply):
        if found := _conclusion(sentences, given):
            return _unless_hedged(*found)
    return None


def _conclusion(sentences: list[str], given: set[tuple[str, ...]]) -> tuple[_Value, list[_Value]] | None:
    """The last sentence with a value of its own, unless a bold one has come since the last calculation."""
    last = restated = None
    for index, sentence in reversed(list(enumerate(sentences))):
        concludes = is_calculation(sentence) or is_conclusion(sentence)
        if (last and not concludes and "**" not in sentence) or not (values := _values(sentence)):
            continue
        bold = {inside[0].text for text in _BOLD.findall(sentence) if len(inside := _values(text)) == 1}
        recent = (value for each in sentences[max(index - 3, 0) : index + 1] for value in _values(each))
        results = {value.text for value in recent if value.before.rstrip().endswith("=")}
        copied = {phrase for phrase in given if phrase[0] not in results}
        best = max(reversed(values), key=lambda value: _merit(value, bold, copied))
        found = best, values
        only_given = values[1:] and {value.text for value in values} <= {phrase[0] for phrase in copied}
        if (best.phrase in copied or only_given) and (not concludes or _SETTING.search(best.before)):
            restated = restated or found
        elif best.text in bold:
            return found
        elif concludes:
            return last or found
        else:
            last = last or found
    return last or restated


def _merit(value: _Value, bold: set[str], copied: set[tuple[str, ...]]) -> tuple[bool, ...]:
    """What makes one of a sentence's values its answer, strongest first."""
    return (
        value.text in bold,
        value.phrase not in copied,
        not _REASON.search(value.before),
        not _SETTING.search(value.before),
        all(value.text != phrase[0] for phrase in copied),
    )


def _values(sentence: str) -> list[_Value]:
    """Its values in order, but for those that it denies and for sums that are yet to be done."""
    if not re.search(r"\d|[¼-¾⅐-⅞π]|\\pi", sentence):
        return []
    text = _plain(sentence)
    values = []
    for found in _TERM.finditer(text):
        term = re.sub(r"^\(([^(),]*)\)$", r"\1", found["term"] or "")
        if not re.search(r"\d|\\pi", re.sub(rf"[_^]{_GROUP}", "", term)):
            continue
        before = text[: found.start()]
        if number := read_number(term):
            if number.value.denominator == 1 and re.search(r"/|\\frac", term):  # 72/8 is a division, and no fraction
                continue
            term = term.replace(",", "")
        elif _WORKING.search(term) and not re.search(r"\\sqrt|\\pi", term):
            continue
        is_operand = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, found.end())
        if not (is_operand or _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(text, found.end())):
            values.append(_Value(term + (found["scale"] or ""), found["unit"] or "", before, found.end()))
    return values


def _plain(sentence: str) -> str:
    text = respell(_BOLD_MARK.sub(r"\2", sentence[-MAX_ANSWER_CHARACTERS:]).replace("<<", " ").replace(">>", "; "))
    text = re.sub(r"\b[Nn]egative (?=\d)", "-", text)
    return re.sub(" +", " ", re.sub(f"[{DOLLAR}€£¥₹{TEXT}]", "", text))


def _in_digits(text: str) -> str:
    return re.sub(r"[A-Za-z-]+", lambda word: str(NUMBER_WORDS.get(word[0].lower(), word[0])), text)


def _boxed(content: str) -> str | None:
    """A number without its name and unit. Other maths stays as it is, and the grader compares it."""
    values = _values(content)
    if not values:
        return None
    value = values[0]
    is_alone = _NAME.fullmatch(value.before) and _UNIT.fullmatch(_plain(content), value.end)
    return value.text if is_alone else content


def _unless_hedged(chosen: _Value, values: list[_Value]) -> str | None:
    """`6 or 7` and `6, 7, 8` are hedges. `90 minutes or 1.5 hours` and `3/4 or 0.75` are one answer, twice."""
    if _LIST.fullmatch(values[-1].before):
        return None
    for first, second in pairwise(values):
        if chosen in (first, second) and _OR.fullmatch(second.before, first.end):
            numbers = [number.value if (number := read_number(each.text)) else each.text for each in (first, second)]
            same_unit = first.unit == second.unit or (first.unit in ("or", "") and second.unit != "%")
            if same_unit and numbers[0] != numbers[1]:
                return None
    return chosen.text
