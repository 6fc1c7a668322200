"""`metrics.csv`: a row for each step. Lightning's CSVLogger would delete it on a resume."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_reason.errors import UserError
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder


class MetricsFile(Logger):
    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run = run
        self._rows: dict[int, dict[str, str]] = {}
        self._unsaved = False

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> str:
        return ""

    def keep_until(self, step: int) -> None:
        """Go on from the saved rows, without those of the steps that a resumed run will take again."""
        if not self.run.metrics.is_file():
            return
        try:
            with self.run.metrics.open(newline="", encoding="utf-8-sig") as file:
                self._rows = {int(row["step"]): row for row in csv.DictReader(file) if int(row["step"]) <= step}
            if any(None in row for row in self._rows.values()):
                raise ValueError("a row is longer than the header")
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise UserError(f"{self.run.metrics} is damaged: restore it, or move it away and resume") from error
        self._unsaved = True

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = self._rows.setdefault(step or 0, {"step": str(step or 0)})
        row |= {name: f"{value:.10g}" for name, value in metrics.items() if name != "step"}
        self._unsaved = True

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def save(self) -> None:
        """Written anew each time, because a validation adds columns, and cells to the last row."""
        if not self._unsaved:
            return
        text = io.StringIO()
        names = sorted({name for row in self._rows.values() for name in row} - {"step"})
        writer = csv.DictWriter(text, ["step", *names], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for _, row in sorted(self._rows.items()))
        replace_file(self.run.metrics, text.getvalue())
        self._unsaved = False
