"""Golds that may not be what they seem. They stay as typed, and the user is told."""

import re

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DOUBTFUL = re.compile(
    r"(?P<comma>-?(?:\d+,(?!\d{3}$)\d+|0,\d+))"
    r"|(?P<grouped>-?\d{1,3}(?:[. \u202f]\d{3})+,\d+)"
    r"|(?P<negative>[\d.,]+-|\(\d+(?:\.\d+)?\))"
    rf"|(?P<date>\d\d?-{_MONTH}|{_MONTH}-\d\d)"
)
_CURES = {
    "comma": "may be graded as a list: if it is one number, write a decimal point",
    "grouped": "may be graded as a list: if it is one number, write it as 1234.5",
    "negative": "may not be graded as negative: if it is, put a minus sign before it",
    "date": "may be a fraction that a spreadsheet made a date: if so, format the column as text and retype it",
}
_PROSE_CURE = "if it is a worked solution, put its result in \\boxed{}"
_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")


class Doubts:
    """Remembers the first gold of each doubtful kind."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._notes: dict[str, str] = {}
        self._commas_make_lists = False

    def see(self, line: int, gold: str) -> None:
        if len(gold) <= 40 and (found := _DOUBTFUL.fullmatch(gold)):
            kind = str(found.lastgroup)
            self._notes.setdefault(kind, f"{self._unit} {line}: the answer {gold} {_CURES[kind]}")
        elif len(gold) > 300:
            self._notes.setdefault(
                "long", f"{self._unit} {line}: the answer has {len(gold):,} characters: {_PROSE_CURE}"
            )
        elif not self._commas_make_lists and _POINT_OR_LATEX.search(gold):
            self._commas_make_lists = True

    def notes(self) -> list[str]:
        return [note for kind, note in self._notes.items() if kind != "comma" or not self._commas_make_lists]
