"""What every file format is read into, and the limits that all of them keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lit_reason.errors import UserError

MAX_FILE_BYTES = 8 * 2**30
MAX_DOCUMENT_BYTES = 2**30  # JSON documents and unpacked workbooks, which are parsed whole
MAX_ROW_CHARACTERS = 2**24
MAX_TEXT_CHARACTERS = 1_000_000
MAX_COLUMNS = 16_384
MAX_NESTING = 100
SAMPLE_ROWS = 1000  # columns are chosen from these

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that cannot be used. `line` is its line in a text file, and its row number elsewhere."""

    line: int
    reason: str

    def describe(self, unit: str) -> str:
        return f"{unit} {self.line}: {self.reason}"


Entry = tuple[int, Row] | Skipped


@dataclass
class Table:
    """Numbered rows in the file's order. A damaged row comes as a Skipped, so that the others are not lost."""

    rows: Iterator[Entry]
    unit: str = "row"  # what the numbers count
    notes: list[str] = field(default_factory=list)  # guesses that the user should hear of
    pads: bool = False  # it is Arrow's, where a key that an object lacks is null


class StandIn(str):
    """Text that stands for another value in `Problem.row`: a class label's name, a flattened object or a date."""

    value: Any

    def __new__(cls, text: str, value: Any = None) -> "StandIn":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


@contextmanager
def explained(fault: str, cure: str) -> Iterator[None]:
    """Readers pass on whatever their zip, XML and HTTP libraries raise. Turn all of it into one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{fault} ({str(error.__cause__ or error)[:300]}): {cure}") from error
