"""Which of several options a reply picks: a class label, or a letter of a multiple-choice question."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from string import ascii_uppercase

from lit_reason.grading.claims import claims, readings

# Each mention of an option is first replaced by one private-use character, so that an option's own words, as in
# "not spam" or "Hepatitis B", are never read as the reply's.
_FIRST_MARK = 0xF0000
_MARK = "[\U000f0000-\U000fffff]"
_LIST = re.compile(
    rf"(?i){_MARK}(?:(?:(?: \w+)?(?=,? or\b))?(?:[\s,./]|\b(?:or|and|maybe|perhaps|possibly|an?|option)\b)*{_MARK})*"
)
_DRESS = re.compile(r"\\(?:text|math)[a-z]*|[*`\"“”$\[\](){}\\]")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|never|no|neither|nor|nothing|cannot|anything but|except|than|instead of|unlike|non"
    r"|rules? out|eliminates?|hardly|far from|(?:al)?though|despite)\b|n['’]t\b|不是)"
    r"(?:(?!\b(?:but|so|because)\b)[^,;:，])*$"
)
_DENIED_AFTER = re.compile(
    r"(?i) (?:\w+ )?(?:(?:is|are|was|does|would) (?:also )?(?:not|wrong|incorrect|false|unlikely|out)\b"
    r"|\w+n['’]t|cannot)|\W*(?:wrong|incorrect)\W*$"
)
_CHOSEN_BEFORE = re.compile(
    r"(?i)(?:\b(?:is|it['’]s|be|as|under|pick|choose|select|go with|say|so|therefore|thus|hence),?|[:：是为选])"
    r"(?: +(?:an?|the|most|\w+ly|about|option|choice))* *$"
)
_CHOSEN_AFTER = re.compile(r"(?i)(?:[ :-]+this)? (?:is|seems|fits) (?:the )?(?:correct|right|best|answer|most)\b")
_SUMS_UP = re.compile(
    r"(?i)\boverall\b|^\W*(?:the )?(?:final )?(?:label|category|class|classification|sentiment|intent|topic)(?::| is\b)"
)
_OPENS = re.compile(r"(?i)\W*(?:option|choice)?\W*")
_GOES_ON = re.compile(r" (?!because|since)\w")
# A bare letter may be a word or a variable, as in "A box", "vitamin C" and "x + C", so its neighbours decide.
_BEFORE_LETTER = (
    r"(?<![\w\\'’.-])(?<![\w+] )(?<!frac\{)(?<!\}\{)|(?<=[^\x00-\x7f])|\b(?=[A-Z] or [A-Z]\b)"
    r"|(?i:\b(?:option|choice|answer|is|ist|est?|it['’]s|be|or|and|not|but|so|\w+ly|maybe|perhaps|pick|choose|with) )"
)
_NOT_AFTER_LETTER = r"[A-Za-z\d'’^_=-]| [=+<>]| (?!(?:is|or|and|because|since|as|seems|fits)\b)[a-z]"
_LETTER = (
    r"(?<![\w\\])\((?P<bracketed>[A-Za-z])\)"
    rf"|(?:{_BEFORE_LETTER})(?P<capital>[A-Z])(?!{_NOT_AFTER_LETTER})"
    r"|(?:^|(?<=: )|(?<=is )|(?<=oxed\{|text\{))(?P<small>[a-z])(?=\)|\}|\.?$)"
)
_USUAL_LETTERS = "ABCDEFGHJ"  # where the question lists no options
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
# With no letter, an option's text counts only as a whole phrase.
_START_OF_OPTION = r"(?:^|(?<=: |\. )|(?<=is |or )|(?<=not |the )|(?<= a )|(?<=[{>]))"
_END_OF_OPTION = r"(?=[)*\"$}]*(?:[.,;!]?$|[.,;!] | [-–—] |。|</| (?:is|or|because|since)\b))"


class _Stress(IntEnum):
    """How firmly a sentence picks an option."""

    MENTIONED = 0  # They ask about billing.
    LEADING = 1  # Billing, as they were charged twice.
    CHOSEN = 2  # This is a billing issue.
    OVERALL = 3  # Category: billing
    ALONE = 4  # Billing.


def picked_label(reply: str, labels: Sequence[str]) -> str | None:
    """The one label that the reply gives."""
    marks = {option_key(label): _mark(index) for index, label in enumerate(labels)}
    picks = _picks(re.sub(_any_of(labels), lambda found: marks.get(option_key(found[0]), ""), re.sub(_MARK, "", reply)))
    return labels[picks[0]] if picks and len(picks) == 1 else None


def names_every_label(text: str, labels: Sequence[str]) -> bool:
    return all(re.search(_spellings(label), text) for label in labels)


def picked_letters(reply: str, options: Mapping[str, str]) -> list[str] | None:
    """Empty for a hedge or a denial, and None where the reply's answer is to be compared with the options' values."""
    texts = {letter: text.rstrip(".") for letter, text in options.items() if text.rstrip(".")}
    text = f"(?:{_any_of(texts.values())}){_END_OF_OPTION}"
    pattern = rf"(?m){_START_OF_OPTION}(?P<alone>{text})|(?:{_LETTER})(?:[ ).:,(–—-]+(?P<text>{text}))?"

    def mark(found: re.Match[str]) -> str:
        group = next(name for name in ("alone", "bracketed", "capital", "small") if found[name])
        letters = [] if found["alone"] else [found[group].upper()]
        if letters and letters[0] not in (options or _USUAL_LETTERS):
            return found[0]
        # A letter with another option's text names both.
        said = option_key(found["alone"] or found["text"] or "")
        owners = [letter for letter in texts if option_key(texts[letter]) == said]
        if not set(letters) & set(owners):
            letters += owners
        lead = found.string[found.start() : found.start(group)]
        return lead + " or ".join(_mark(ascii_uppercase.index(letter)) for letter in letters)

    if not options:
        reply = reply.replace("\nA: ", "\nAnswer: ")
    picks = _picks(re.sub(pattern, mark, re.sub(rf"{_MARK}|\*\*", "", reply)))
    return None if picks is None else [ascii_uppercase[index] for index in picks]


def option_key(option: str) -> str:
    """Equal for `tech_support` and `Tech support`."""
    return _BETWEEN_WORDS.sub(" ", option.lower())


def _mark(index: int) -> str:
    return chr(_FIRST_MARK + index)


def _spellings(option: str) -> str:
    words = r"[\s_-]+".join(map(re.escape, _BETWEEN_WORDS.split(option)))
    return rf"(?<![A-Za-z\d\\_])(?<!\d\.)(?<!\B-)(?<!\w['’])(?i:{words})(?![A-Za-z\d_]|\.\d)"


def _any_of(options: Iterable[str]) -> str:
    """The longest that fits. The "no" of "no problem" and the "a" of "a box" are none."""
    longest_first = sorted(options, key=len, reverse=True)
    return rf"(?!(?:[Nn]o|[Aa]|I) (?!is\b|or\b|because\b)[a-z])(?:{'|'.join(map(_spellings, longest_first)) or '(?!)'})"


def _picks(marked: str) -> list[int] | None:
    """Empty for a hedge or a denial. None if no option is named, or if the answer that is claimed is a value."""
    claims_a_value = False
    for claim in claims(marked):
        if found := _in_sentence(f": {claim.text}"):
            return found[1]
        claims_a_value |= claim.boxed or bool(re.match(r"[-\d$\\]", claim.text))
    if claims_a_value:
        return None
    for sentences in readings(marked):
        said = list(filter(None, map(_in_sentence, sentences)))
        for stress in reversed(_Stress):
            picks = [tuple(options) for each, options in said if each == stress]
            if picks and stress in (_Stress.CHOSEN, _Stress.OVERALL):
                return list(picks[-1])
            # A reply that goes through the options names its own once more than the others.
            ranked = Counter(picks).most_common(2)
            if len(ranked) == 1 or (ranked and stress != _Stress.MENTIONED and ranked[0][1] > ranked[1][1]):
                return list(ranked[0][0])
        if said:
            return []
    return [] if re.search(_MARK, marked) else None


def _in_sentence(sentence: str) -> tuple[_Stress, list[int]] | None:
    """The options that it stresses most. There are none if it wavers between them."""
    text = _DRESS.sub("", sentence)
    stressed: dict[_Stress, list[str]] = {}
    for found in _LIST.finditer(text):
        before, after = text[: found.start()], text[found.end() :]
        if _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after):
            continue
        is_leading = _OPENS.fullmatch(before) and not _GOES_ON.match(after)
        if is_leading and not re.search(r"\w", after):
            stress = _Stress.ALONE
        elif _CHOSEN_BEFORE.search(before) or _CHOSEN_AFTER.match(after):
            stress = _Stress.CHOSEN
        else:
            stress = _Stress.LEADING if is_leading else _Stress.MENTIONED
        stressed.setdefault(stress, []).append(found[0])
    if not stressed:
        return None
    named = " or ".join(stressed[max(stressed)])
    options = [ord(each) - _FIRST_MARK for each in dict.fromkeys(re.findall(_MARK, named))]
    wavers = len(options) > 1 and re.search(r"(?i)or|maybe|perhaps|possibly|/", named)
    stress = max(*stressed, _Stress.OVERALL) if _SUMS_UP.search(text) else max(stressed)
    return stress, [] if wavers else options
