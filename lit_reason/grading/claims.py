"""Where a reply commits to an answer, whatever kind of answer it is."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lit_reason.grading.markers import find_boxes, is_glued
from lit_reason.grading.prose import last_boxes

_MAX_SENTENCE = 1000  # characters
_MAX_STATEMENTS = 8
_ANSWER = r"(?:answer|antwort|respuesta|réponse|resposta|risposta|ответ|答案|答え|정답)"
_STATEMENT = re.compile(
    rf"(?im)(?P<final>final answer\**(?::| is\b:?|(?=\n))|^[ #*]*{_ANSWER}\** ?(?:[:：]|(?=\n))|<answer>)"
    rf"|(?:{_ANSWER}|correct (?:option|choice))[\"*]* ?(?:[:：是为は]|(?:is|ist|es|est|\w+ be)\b:?)"
    r"|(?<!\S)####(?= ?[-$\d])|\nA:(?= ?[-$\d].*\Z)"
)
_MARKED = re.compile(
    r"(?im)<answer>([^<]*)</answer>|^\*\*(?:final )?answer: ([^*\n]+)\*\*$"
    r"|^\**(?:final )?answer(?::\**|\*\*:)\s{0,4}(.+)"
)
_FONT = re.compile(r"\A(?:\\text\{([^{}]*)\}|\*\*([^*]+)\*\*)\Z")
# A sentence that starts with "or" belongs to the one before it.
_SENTENCE_END = re.compile(r"(?:(?<=[.!?]) |(?<=[.!?]\*\*) |[\n。]|</answer>)(?!\s{0,3}[Oo]r\b)")
_NUMBERING = re.compile(r"(?im)^[ #*]*(?:step \d+|\d{1,2}[.)](?=\** +\S))")
_ASIDE = re.compile(
    r"(?i)\W*(?:(?:now|so|to|as|a|quick|sanity|double|let's|let|us|me|this|we|i|you|can|for)\W+){0,4}"
    r"(?:(?:check|verif|confirm)\w*\b(?! (?:how|what))|(?:example|instance|note|explanation|confidence|e\.g)\b)"
    r"|.*\?\W*$"
)
_CALCULATION = re.compile(r"=|\b(?:divided by|times|plus|minus|equals)\b")
_CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence)\b")
_RETRACTION = re.compile(r"(?i)\W*(?:but )?(?:wait|actually|oops|correction|on second thought)\b")
# "Wait" may only begin a check, so it takes more to withdraw a box or a final answer.
_WITHDRAWAL = re.compile(
    r"\b(?:[Ww]ait|Actually|Oops)\W{1,3}(?=no[,.!]|that(?:'s| is) (?:wrong|incorrect)|I made a mistake|the answer is)"
)


class Claim(NamedTuple):
    """A box's content, or the rest of a sentence that says what the answer is."""

    text: str
    boxed: bool = False


def claims(reply: str) -> Iterator[Claim]:
    """Strongest first: the last box or a final answer after it, and then what is called the answer in passing."""
    reply = _WITHDRAWAL.split(reply)[-1]
    boxes = find_boxes(reply, 0, len(reply))
    for found in reversed(list(_STATEMENT.finditer(reply, boxes[-1].end if boxes else 0))[-_MAX_STATEMENTS:]):
        if found["final"]:
            yield Claim(_rest_of_sentence(reply, found.end()))
    if boxes:
        yield Claim("" if is_glued(reply, boxes[-1]) else last_boxes(reply, boxes) or "", boxed=True)
    said = "\n".join(readings(reply)[0])
    for found in reversed(list(_STATEMENT.finditer(said))[-_MAX_STATEMENTS:]):
        yield Claim(_rest_of_sentence(said, found.end()))


def marked_answer(reply: str) -> str | None:
    """Letter for letter, what stands in the last box, in `<answer>` tags, or on a line that starts with `Answer:`."""
    boxes = find_boxes(reply, 0, len(reply))
    marked = _MARKED.findall(reply, boxes[-1].end if boxes else 0)
    answer = "".join(marked[-1]).strip() if marked else last_boxes(reply, boxes)
    return answer and _FONT.sub(r"\1\2", answer)


def readings(reply: str) -> list[list[str]]:
    """The sentences to look in, in turn: those since the model last corrected itself, all but asides, and all."""
    every = [each.strip() for each in _SENTENCE_END.split(_NUMBERING.sub("", reply)) if each.strip()]
    every = [each[-_MAX_SENTENCE:] for each in every]
    main: list[str] = []
    corrected = 0
    in_aside = False
    for sentence in every:
        if _RETRACTION.match(sentence):
            corrected = len(main)
        # A check or an example goes on for as long as it calculates.
        is_prose = bool(re.search(r"[^\\\[\]$]", sentence)) and not is_calculation(sentence)
        goes_on = in_aside and not (is_prose or is_conclusion(sentence))
        in_aside = bool(goes_on or _ASIDE.match(sentence))
        if not in_aside:
            main.append(sentence)
    return [main[corrected:], main, every]


def is_calculation(sentence: str) -> bool:
    return bool(_CALCULATION.search(sentence))


def is_conclusion(sentence: str) -> bool:
    return bool(_CONCLUSION.match(sentence) or _RETRACTION.match(sentence))


def _rest_of_sentence(text: str, start: int) -> str:
    rest = re.sub(r"\A(?:[\s*:]|\\\[|\$\$)*", "", text[start : start + _MAX_SENTENCE])
    return _SENTENCE_END.split(rest, maxsplit=1)[0].strip()
