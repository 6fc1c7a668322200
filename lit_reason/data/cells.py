"""A cell's value as text, a gold or a difficulty."""

import ast
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any

from lit_reason.data.json_text import DECODER, json_text
from lit_reason.data.rows import MAX_TEXT_CHARACTERS, StandIn
from lit_reason.grading.markers import find_boxes


class Unusable(Exception):
    """Why a row is skipped."""


# In JSON or Python a single backslash makes `\frac` a form feed and `rac`.
_SWALLOWED_BACKSLASH = re.compile(
    "\f(?=rac|orall)|\b(?=oxed|egin|inom|eta|ar|mod)|\r(?=ight(?:arrow|[)\\]}|\\\\])|(?:ho|floor|ceil)(?![a-z]))"
    "|\t(?=(?:imes|heta|riangle|au)(?![a-z])|(?:ext|extbf|frac){|an(?: ?[\\\\(^]| [a-z](?![a-z])))"
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LETTER_OF = {"\f": r"\f", "\b": r"\b", "\t": r"\t", "\r": r"\r"}

_FLATTENED = re.compile(r"""(?:\[\s*+\{|[\[{])\s*+["']""")
_PROSE = re.compile(r"\n|(?<![\\\w])[A-Za-z]{2,20} [A-Za-z]{1,20} [A-Za-z]{2}|\. [A-Z]")
_BETWEEN_ANSWERS = re.compile(r"[\s$,]*+(?:\\text\{ ?)?(?:and|or)?(?: ?\})?[\s$,]*+")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
NOBODY = frozenset(["", "-", "?", "\\n", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "unknown"])
_LEVELS = {"easy": 1.0, "low": 1.0, "medium": 2.0, "hard": 3.0, "high": 3.0, "top": 4.0}
_LEVELS |= {"introductory": 1.0, "interview": 2.0, "competition": 3.0, "medium_hard": 2.5, "very_hard": 4.0}


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_total(text: str) -> bool:
    return text.casefold().rstrip(":") in ("total", "totals", "grand total", "subtotal", "sum", "average")


def stored(cell: Any) -> Any:
    return cell.value if isinstance(cell, StandIn) else cell


def text_of(value: Any) -> str:
    """Text stays as it was typed, apart from what differs only by the system that saved it."""
    if isinstance(value, str):
        return _clean(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return str(value).removesuffix(".0")  # a column of floats writes 27 as 27.0
    raise Unusable("a list or object stands where text should")


def _clean(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise Unusable(f"a cell has more than {MAX_TEXT_CHARACTERS:,} characters")
    if not text.isascii():
        if _SURROGATE.search(text):
            raise Unusable("it has bytes that are not text (name their encoding with --encoding or --data.encoding)")
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    if not text.isprintable():
        text = restore_commands(text).replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return text.strip()


def restore_commands(text: str) -> str:
    """Put back the backslash of each LaTeX command that was read as an escape."""
    return _SWALLOWED_BACKSLASH.sub(lambda found: _LETTER_OF[found[0]], text)


def unpack(value: Any) -> Any:
    """A list or an object that was flattened to JSON or to Python's notation. `[1, 2]` is an interval, and stays."""
    if not isinstance(value, str) or not _FLATTENED.match(value) or len(value) > MAX_TEXT_CHARACTERS:
        return value
    with suppress(ValueError, RecursionError):
        return DECODER.decode(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # numpy prints no commas. They can be put back between objects, but Python would join its strings into one.
        if not re.search(r"""[^\s,:\[{]['"]\s+['"]""", value):
            with warnings.catch_warnings(action="ignore"):
                found = ast.literal_eval(value.replace("}\n {", "}, {"))
            return found if isinstance(found, list | dict) else value
    return value


def whole_text(value: Any) -> str:
    """A cell as it is. A list or an object is its JSON text, also where a CSV export wrote Python's notation."""
    if isinstance(value, StandIn) and value.startswith(("{'", "[{'")):
        value = value.value
    return json_text(value) if isinstance(value, list | tuple | dict) else text_of(value)


def gold_of(value: Any, *, worked: bool = False) -> str:
    """The final answer in a cell. `worked` says that the column holds solutions, whose prose is no gold."""
    if isinstance(stored(value), date):  # which is what a spreadsheet makes of `1/2` as it is typed
        raise Unusable(f"the spreadsheet has made the answer a date, {value} (format the column as text and retype it)")
    value = unpack(value)
    if isinstance(value, list):
        golds = [gold_of(text_of(item), worked=worked) for item in (value[:1] if worked else value)]
        return ", ".join(filter(None, golds))
    text = text_of(value)
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise Unusable(f"the answer is the spreadsheet error {text}")
    if text.endswith("</answer>") and "<answer>" in text:
        text = text.removesuffix("</answer>").rpartition("<answer>")[2].strip()
    if "####" in text and "\n" not in (last := text.rpartition("####")[2].strip()) and "\\boxed" not in last:
        return last
    if "\\boxed" in text or "\\fbox" in text:
        return _last_boxes(text)
    if worked and (len(text) > 200 or _PROSE.search(text)):
        raise Unusable("its solution has no \\boxed{} or #### answer")
    return text


def _last_boxes(text: str) -> str:
    """The last box, with those that only `and`, `or` or a comma divides from it: they are one answer's parts."""
    boxes = find_boxes(text, 0, len(text))
    if not boxes:
        raise Unusable("its \\boxed{} is empty or not closed")
    first = len(boxes) - 1
    while first and _BETWEEN_ANSWERS.fullmatch(text, boxes[first - 1].end, boxes[first].start):
        first -= 1
    return ", ".join(box.content for box in boxes[first:])


def id_of(value: Any) -> str:
    """The same for 7, 7.0 and "7", as formats differ in which they store. Empty where a table says there is none."""
    text = json_text(value) if isinstance(value, list | tuple | dict) else str(value).strip().removesuffix(".0")
    return "" if text.casefold() in NOBODY else text


def difficulty_of(value: Any) -> float | None:
    """A number, `Level 3`, or a word such as `hard`. Anything else is unrated, and no reason to lose the problem."""
    text = str(value).strip().casefold()
    try:
        number = float(text.removeprefix("level").replace(",", "."))
    except ValueError:
        return _LEVELS.get(text)
    return number if math.isfinite(number) else None
