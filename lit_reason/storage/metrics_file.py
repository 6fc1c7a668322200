"""`metrics.csv`: a row for each step. Lightning's CSVLogger would delete it on a resume."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_reason.storage.files import replace_csv
from lit_reason.storage.run_folder import RunFolder


class MetricsFile(Logger):
    name = "metrics"
    version = ""

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run = run
        self._rows: dict[int, dict[str, str]] = {}
        self._unsaved = False

    def keep_until(self, step: int) -> None:
        """Go on from the saved rows, without those of the steps that a resumed run will take again."""
        self._rows = {number: row for number, row in self.run.read_metrics().items() if number <= step}
        self._unsaved = self.run.metrics.is_file()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = self._rows.setdefault(step or 0, {})
        row |= {name: f"{value:.10g}" for name, value in metrics.items() if name not in ("step", "epoch")}
        self._unsaved = True

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def save(self) -> None:
        """Written anew each time, because a validation adds columns, and cells to the last row."""
        if self._unsaved:
            names = sorted({name for row in self._rows.values() for name in row})
            rows = [[step, *map(row.get, names)] for step, row in sorted(self._rows.items())]
            replace_csv(self.run.metrics, [["step", *names], *rows])
            self._unsaved = False
