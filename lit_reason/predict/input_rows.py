"""The input's rows, from their reading to their lines in `predictions.jsonl`."""

import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import BinaryIO

from lit_reason.analysis.wording import counted
from lit_reason.data.json_text import json_text
from lit_reason.data.questions import QuestionTable
from lit_reason.errors import UserError, require
from lit_reason.predict.solver import Prediction, Questions

_NO_ROW: dict[str, object] = {}
_ADDED = [field.name for field in fields(Prediction)]


class InputRows:
    """Reads a table once. Its cells wait in `spool`, so they take no memory unless a task needs `keep_rows`."""

    def __init__(self, table: QuestionTable, spool: BinaryIO, keep_rows: bool = False, resets: bool = False) -> None:
        """With `resets`, an environment is given each row, so every cell may decide its answer."""
        self.questions, self._spool = Questions(), spool
        names: set[str] = set()
        digest = hashlib.sha256()
        try:
            for each in table:
                self.questions.add(
                    each.problem if keep_rows else replace(each.problem, row=_NO_ROW), each.owner, each.fault
                )
                digest.update(json.dumps([each.problem.context + each.question, each.owner]).encode())
                cells = {name: json_text(value) for name, value in each.row.items()}
                if resets:
                    digest.update(json.dumps(cells).encode())
                pickle.dump(cells, spool)
                names.update(each.row)
            spool.flush()
        except OSError as error:
            raise UserError(
                f"cannot copy the input to {tempfile.gettempdir()} ({error.strerror}): make room, or set TMPDIR"
            ) from error
        faults = self.questions.faults
        require(
            len(faults) < len(self.questions.problems), f"no row has a question ({faults.get(0)}): correct the input"
        )
        self.digest = digest.hexdigest()  # of all that decides the answers
        kept = {"question"} if table.column == "question" else set()
        self.renamed = {name: _free_name(name, names) for name in _ADDED if name in names - kept}

    def warnings(self) -> Iterator[str]:
        if faults := list(self.questions.faults.values()):
            shown = "; ".join(faults[:3]) + "; ..." * (len(faults) > 3)
            yield f"{counted(len(faults), 'row')} cannot be asked, and will have a null answer ({shown})"
        if ownerless := sum(self.questions.owners[row] is None for row in self.questions.rows()):
            yield f"{counted(ownerless, 'row')} with no owner will be asked alone"
        for name, new in self.renamed.items():
            yield f"its column {name!r} will be kept as {new!r}"

    def lines(self, predictions: Iterator[Prediction]) -> Iterator[tuple[Prediction, str]]:
        self._spool.seek(0)
        for prediction in predictions:
            cells = {self.renamed.get(name, name): text for name, text in pickle.load(self._spool).items()}
            cells |= {name: json.dumps(getattr(prediction, name)) for name in _ADDED if name not in cells}
            yield prediction, "{" + ", ".join(f"{json.dumps(name)}: {text}" for name, text in cells.items()) + "}\n"


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"original_{name}"
    return name
