"""Which sentences of a right reply are waste: those that add nothing, and those after the answer."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lit_reason.records import Problem

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_QUANTITY = re.compile(rf"[-+$€£ ]*{_NUMBER.pattern}[%. ]*[A-Za-z]*")
_WORD = re.compile(r"[\u2e80-\U0003ffff]|[^\W\d\u2e80-\U0003ffff]+")  # Chinese and Japanese have no spaces
_RESULT = re.compile(r"=(?= ?\d)")
_FILLER_PROBLEMS = 2
_OPENINGS = (1 / 4, 1 / 2)  # of a reply


class Selection(NamedTuple):
    choices: list[list[int]]  # of sentences to keep, for the task to try in turn
    results: int  # the numbers that the reply works out, up to its answer


def filler_words(replies: Iterable[tuple[Problem, str]]) -> set[str]:
    """The words that the model brings to several problems, and that therefore say nothing of any one."""
    brought = defaultdict[str, set[str]](set)
    for problem, reply in replies:
        brought[_asked(problem)] |= _words(reply)
    counts = Counter(word for asked, words in brought.items() for word in words - _words(asked))
    return {word for word, problems in counts.items() if problems >= _FILLER_PROBLEMS}


def statements(sentences: Sequence[str], problem: Problem) -> list[int]:
    """The sentences that end on a gold that is a number, or that hold any other."""
    if answer := _gold_number(problem):
        return [number for number, each in enumerate(sentences) if _numbers(each)[-1:] == [answer]]
    gold = problem.gold.strip()
    case = re.IGNORECASE if len(gold) > 1 else re.NOFLAG  # the option A is not the article
    held = re.compile(rf"(?<![A-Za-z\d]){re.escape(gold)}(?![A-Za-z\d])", case)
    return [number for number, each in enumerate(sentences) if gold and held.search(each)]


def arrivals(sentences: Sequence[str], problem: Problem) -> list[int]:
    """The statements that may be where the answer is found. A word or an option is often named long before that."""
    stating = statements(sentences, problem) if _gold_number(problem) else []
    return _working_out(stating, sentences, problem) or stating


def closings(sentences: Sequence[str], problem: Problem) -> list[int]:
    """The sentences that could stand for a whole reply. A number tends to come last, and a word first."""
    stating = statements(sentences, problem)
    return stating[-1:] if _gold_number(problem) else stating[:1]


def select(
    sentences: Sequence[str], problem: Problem, filler: set[str], before_last_block: int | None = None
) -> Selection:
    """For a reply with no thinking."""
    if not sentences:
        return Selection([], 0)
    stating = statements(sentences, problem)
    if not stating and before_last_block is not None:  # the block is the answer
        return Selection([list(range(before_last_block))], 0)
    closing = max(stating, default=len(sentences) - 1)
    first = min(_working_out(stating, sentences, problem), default=closing)
    given = _terms(_asked(problem))
    working = [*_adding(sentences[: first + 1], given, filler), first]
    kept = _with_facts(working, sentences, given)
    choices = [kept] if first == closing else [kept, [*kept, closing]]
    if not _gold_number(problem):
        choices = [*_openings(stating, closing), *choices]
    return Selection(choices, _count_results([sentences[number] for number in working], given))


def _openings(stating: list[int], closing: int) -> list[list[int]]:
    """A reply may give its answer first, and then explain it. Where no sentence states the gold, the task must tell."""
    if stating:
        return [[0]] if stating[0] == 0 < closing else []
    counts = sorted({1, *(math.ceil(share * closing) for share in _OPENINGS)})
    return [list(range(count)) for count in counts if 0 < count <= closing]


def _working_out(stating: list[int], sentences: Sequence[str], problem: Problem) -> list[int]:
    """A number that the question holds may be only restated, unless the sentence works it out."""
    answer, given = _gold_number(problem), _terms(_asked(problem))
    return [number for number in stating if answer and {answer, *_calculations(sentences[number])} - given]


def _adding(sentences: Sequence[str], given: set[str], filler: set[str]) -> list[int]:
    """Those before the last whose terms are not all in the question and one earlier sentence."""
    terms = [_terms(each) - filler for each in sentences]
    last_use = {term: number for number, own in enumerate(terms) for term in own}
    kept: list[int] = []
    for number, own in enumerate(terms[:-1]):
        new = {term for term in own - given if not term.isalpha() or last_use[term] > number}
        if new and not any(new <= terms[earlier] for earlier in kept):
            kept.append(number)
    return kept


def _with_facts(working: list[int], sentences: Sequence[str], given: set[str]) -> list[int]:
    """Also the first sentence to restate each given number that the working uses. A small model needs that run-up."""
    unsaid = given & {value for number in working for value in _numbers(sentences[number])}
    kept = []
    for number in range(working[-1] + 1):
        if (said := unsaid & set(_numbers(sentences[number]))) or number in working:
            kept.append(number)
            unsaid -= said
    return kept


def _count_results(working: Sequence[str], given: set[str]) -> int:
    ends = ((value, each) for each in working for value in _numbers(each)[-1:])
    return len({value for value, each in ends if value not in given or "=" in each})


def _terms(sentence: str) -> set[str]:
    return {*_words(sentence), *_numbers(sentence), *_calculations(sentence), *_RESULT.findall(sentence)}


def _calculations(sentence: str) -> list[str]:
    """Each three numbers in a row. A calculation may be new though none of its numbers is."""
    numbers = _numbers(sentence)
    return [" ".join(numbers[start : start + 3]) for start in range(len(numbers) - 2)]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _numbers(text: str) -> list[str]:
    return [number.replace(",", "").removesuffix(".0") for number in _NUMBER.findall(text)]


def _gold_number(problem: Problem) -> str | None:
    return _numbers(problem.gold)[0] if _QUANTITY.fullmatch(problem.gold) else None


def _asked(problem: Problem) -> str:
    return f"{problem.context}\n{problem.question}"
