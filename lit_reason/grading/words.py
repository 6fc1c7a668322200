"""Tell words from products of letters, and compare them."""

import re

from lit_reason.grading.spelling import TEXT

_PHRASE = re.compile(rf"(?:[^\W\d_]|[ ,.!'{TEXT}]|(?<=\w\w)-(?=\w\w))+")
_LETTERS = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]+")
_SUBSCRIPT_OR_ENVIRONMENT = re.compile(r"(?:_|\\begin|\\end)\{[^{}]*\}")
_SAME_WORDS = {"true": "yes", "false": "no"}
_NOTHING = re.compile(
    r"(?:there (?:is|are) )?no (?:(?:real )?solutions?|such \w+)(?: exists?)?|empty(?: set)?|does not exist|dne"
)


def as_words(text: str) -> str | None:
    """The text in lower case without punctuation or a leading article, if it is nothing but words."""
    if text == r"\emptyset":
        return "none"
    if not _PHRASE.fullmatch(text):
        return None
    words = re.findall(r"[^\W\d_]+", text.casefold())
    if words != ["no"] and max(map(len, words), default=0) < 3:
        return None
    phrase = " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)
    return "none" if _NOTHING.fullmatch(phrase) else _SAME_WORDS.get(phrase, phrase)


def is_word(letters: str) -> bool:
    """`apples` is a word; `abcd`, `mgh` and `nRT` are products."""
    lower = letters.lower()
    return len(letters) >= 4 and bool(re.search("[aeiou]", letters)) and not lower.startswith(("abc", "xyz"))


def has_prose(text: str) -> bool:
    """Whether algebra would misread the text by multiplying the letters of a word."""
    text = _SUBSCRIPT_OR_ENVIRONMENT.sub("", text)
    return bool(re.search(rf"{TEXT} ?[a-zA-Z]{{2}}", text)) or any(map(is_word, _LETTERS.findall(text)))


def variables(text: str) -> set[str]:
    """The Latin letters that stand for unknowns."""
    return set(re.sub(r"\\(?:begin|end)\{\w*\}|\\[a-zA-Z]+|[^a-zA-Z]", "", text)) - {"e", "i"}
