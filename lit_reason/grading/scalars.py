"""Compare two single values: quantities, clock times, ratios, numerals in a base, words and expressions."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

from lit_reason.grading.numerals import NUMBER_WORDS, Number, numbers_match, read_number
from lit_reason.grading.spelling import TEXT, compact
from lit_reason.grading.structure import peel, split
from lit_reason.grading.units import SCALES, Quantity, read_quantity, read_unit, unit_name, units_agree
from lit_reason.grading.words import as_words, has_prose, variables

_CLOCK = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?)?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_BASE = r"\d{1,2}|" + "|".join(list(NUMBER_WORDS)[2:17])
_NUMERAL = re.compile(
    r"(-?)(?:\(|\\overline\{)?([0-9A-F]*\.?[0-9A-F]+)[)}]?"
    rf"(?:_\{{\(?({_BASE})\)?\}}|\(?(?:in)?base({_BASE})\)?)"
)
_DATE = re.compile(r"\d{1,4}([/-])\d{1,2}\1\d{2,4}")
_MEASURED = re.compile(
    r"(?i)nearest|approximat|estimat|\bround(?:ed)? (?:your|to|off)|significant|decimal place|\\mathrm\{~|times ?10\^"
)
_ONLY_ARITHMETIC = re.compile(r"(?:\\(?:frac|sqrt|pi|cdot)|[^\\])*")


class Algebra(Protocol):
    """What only the symbolic stage can tell. All texts are respelled."""

    def value(self, text: str) -> Fraction | None:
        """The real number that the text stands for, to 100 digits."""

    def same_expression(self, answer: str, gold: str, question: str, factor: Fraction) -> bool:
        """Whether answer * factor equals gold for all values of their variables."""

    def same_relation(self, answer: tuple[str, str], gold: tuple[str, str], *, directed: bool) -> bool:
        """Whether left - right differ only by a constant factor, which must be positive if `directed`."""

    def same_region(self, answer: str, gold: str) -> bool:
        """Whether intervals, inequalities and their unions describe the same real numbers."""


@dataclass(frozen=True, slots=True)
class Context:
    question: str
    algebra: Algebra


def same_scalar(answer: str, gold: str, context: Context) -> bool:
    for kind in (_same_time, _same_ratio, _same_numeral):
        if (verdict := kind(answer, gold, context)) is not None:
            return verdict
    if _DATE.fullmatch(compact(gold)):
        return re.sub(r"\b0", "", compact(answer)) == re.sub(r"\b0", "", compact(gold))
    given, wanted = read_quantity(answer), read_quantity(gold)
    given, wanted = _with_unit_of(given, wanted), _with_unit_of(wanted, given)
    if _degrees_and_radians(given, wanted, context.question):
        return context.algebra.same_expression(_in_radians(given), _in_radians(wanted), context.question, Fraction(1))
    if not units_agree(given.unit, wanted.unit):
        return False
    return any(_same_value(given.value, wanted.value, factor, context) for factor in _factors(given, wanted, context))


def _degrees_and_radians(given: Quantity, wanted: Quantity, question: str) -> bool:
    """Whether one angle is in degrees and the other a multiple of pi, and the question is known to ask for neither."""
    degrees, radians = (given, wanted) if given.unit else (wanted, given)
    mixed = degrees.unit == {("°", 1)} and not radians.unit and r"\pi" in radians.value and r"\pi" not in degrees.value
    return mixed and bool(question) and not re.search(r"(?i)degree|radian|convert", question)


def _in_radians(angle: Quantity) -> str:
    return rf"\frac{{({angle.value})\cdot\pi}}{{180}}" if angle.unit else angle.value


def _with_unit_of(quantity: Quantity, other: Quantity) -> Quantity:
    """`5 m` is a length once the other side says so."""
    found = re.fullmatch(r"(.*[\d}]) ?([a-zA-Z].*)", quantity.value)
    if found and other.unit and not quantity.unit and read_unit(found[2]) == other.unit:
        return Quantity(found[1], other.unit)
    return quantity


def _factors(given: Quantity, wanted: Quantity, context: Context) -> list[Fraction]:
    """What the answer's value may be multiplied by to be on the gold's scale."""
    if given.percent != wanted.percent:
        return [Fraction(1), Fraction(1, 100) if given.percent else Fraction(100)]
    factor = Fraction(SCALES.get(given.scale or "", 1), SCALES.get(wanted.scale or "", 1))
    implied = not (given.scale and wanted.scale) and f"{given.scale or wanted.scale}s" in context.question
    return [factor, Fraction(1)] if implied else [factor]


def _same_value(answer: str, gold: str, factor: Fraction, context: Context) -> bool:
    answer, gold = peel(answer), peel(gold)
    if factor == 1 and compact(answer) == compact(gold):
        return True
    given, wanted = read_number(answer), read_number(gold)
    if not (given and wanted):
        if has_prose(answer) or has_prose(gold) or (as_words(answer) and as_words(gold)):
            return not (given or wanted) and _letters(answer) == _letters(gold)
        number, other = given or wanted, gold if given else answer
        if number and variables(other) and _ONLY_ARITHMETIC.fullmatch(other):
            return False
        if number is None or number.last_place is None:
            return context.algebra.same_expression(answer, gold, context.question, factor)
        if (value := context.algebra.value(other)) is None:
            return False
        given, wanted = given or Number(value), wanted or Number(value)
    if given.value * factor == wanted.value:
        return True
    measured = wanted.digits == 2 and bool(_MEASURED.search(context.question))
    return numbers_match(given.scaled(factor), wanted, measured=measured)


def _letters(text: str) -> str:
    text = re.sub(rf"(?<=\d)[ {TEXT}]+([a-zA-Z]+)", lambda found: unit_name(found[1]), text)
    return compact(re.sub(rf"(?<=[a-zA-Z])[.,]|{TEXT}|(?<=\d)(?:st|nd|rd|th)\b", "", text)).casefold()


def _same_time(answer: str, gold: str, context: Context) -> bool | None:
    given, wanted = (_CLOCK.fullmatch(compact(text)) for text in (answer, gold))
    if not (given and wanted and (given[2] or given[4]) and (wanted[2] or wanted[4])):
        return None
    if not (given[4] or wanted[4]) and re.search(r"(?i)\bratio\b", context.question):
        return None
    hours = [int(clock[1]) % 12 + 12 * (clock[4] in "pP") if clock[4] else int(clock[1]) for clock in (given, wanted)]
    # A missing a.m. or p.m. is like a missing unit.
    open_half = bool(given[4]) != bool(wanted[4]) and int((wanted if given[4] else given)[1]) in range(1, 13)
    same_hour = (hours[0] - hours[1]) % (12 if open_half else 24) == 0
    return same_hour and all(int(given[part] or 0) == int(wanted[part] or 0) for part in (2, 3))


def _same_ratio(answer: str, gold: str, context: Context) -> bool | None:
    if ":" not in answer + gold:
        return None
    given, wanted = split(answer, ":"), split(gold, ":")
    if len(given) == len(wanted) == 1:
        return None
    if any(":" in term for term in given + wanted):
        return False
    if sorted((len(given), len(wanted))) != [1, 2] and len(given) != len(wanted):
        return False
    for text in (answer, gold):
        # 7:32 may be a ratio, but nobody leaves one as 3:30 or writes it as 1:05.
        clock = _CLOCK.fullmatch(compact(text))
        if (
            clock
            and clock[2]
            and (clock[4] or len(given) != len(wanted))
            and not re.search(r"(?i)\bratio\b", context.question)
        ):
            terms = [part for part in clock.groups()[:3] if part]
            if clock[4] or math.gcd(*map(int, terms)) != 1 or any(term[0] == "0" for term in terms):
                return False
    pairs = zip(_quotients(given), _quotients(wanted), strict=True)
    return all(same_scalar(first, second, context) for first, second in pairs)


def _quotients(terms: list[str]) -> list[str]:
    return [rf"\frac{{{term}}}{{{terms[-1]}}}" for term in terms[:-1]] or terms


def _same_numeral(answer: str, gold: str, context: Context) -> bool | None:
    """Numerals match digit for digit. The answer may leave out the gold's base, or add one that was asked for."""
    given, wanted = (_NUMERAL.fullmatch(compact(text)) for text in (answer, gold))
    given, wanted = (found if found and re.search(r"\d", found[2]) else None for found in (given, wanted))
    if not (given or wanted):
        return None
    digits = [
        (found[1] + found[2] if found else compact(text)).lstrip("0")
        for found, text in ((given, answer), (wanted, gold))
    ]
    bases = [found and _base(found[3] or found[4]) for found in (given, wanted)]
    asked = bases[1] is None and (bases[0] == 10 or re.search(r"(?i)\bbase\b|binary|octal|hexadec", context.question))
    return digits[0] == digits[1] and bool(bases[0] in (None, bases[1]) or asked)


def _base(text: str) -> int:
    return NUMBER_WORDS.get(text) or int(text)
