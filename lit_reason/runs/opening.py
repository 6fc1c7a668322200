"""Which run folder a command writes to: its own again, or a new one."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_reason.errors import require
from lit_reason.runs.flags import changed_flags, changed_results
from lit_reason.runs.start import Start
from lit_reason.storage.ownership import remove_files, require_apart
from lit_reason.storage.run_folder import RunFolder, evaluation_files


def run_of(command: dict[str, Any], output: Path) -> Path:
    """The run that `--ckpt_path=last` means. The same command may have gone to a numbered folder, as its own was taken.

    A run is the command's own if they differ at most in their pace or in --trainer flags. Of several, it is the
    one with the fewest changes, and then an unfinished one.
    """
    distances: dict[Path, tuple[int, bool]] = {}
    for folder in itertools.takewhile(lambda each: each.path.exists(), RunFolder(output).candidates()):
        stored = _config_in(folder)
        alike = stored and all(name.startswith("--trainer.") for name in changed_results(stored, command))
        if alike and folder.status().get("command") == "fit":
            distances[folder.path] = len(changed_flags(stored, command)), not folder.is_unfinished("fit")
    return min(distances, key=distances.__getitem__, default=output)


@dataclass(frozen=True)
class FolderChoice:
    command: str
    training: bool
    start: Start | None
    asked_for_last: bool
    config: dict[str, Any]
    reopens: bool = False  # the command only adds to its folder, so it goes on in a finished one too

    def choose(self, output: Path) -> tuple[RunFolder, int | None]:
        """The folder, now held by this process, and the last step to keep in it; None if it is new."""
        folder, kept_step = self._find(output)
        require_apart(self.config, folder.results())
        resumed = self.start if self.training and kept_step is not None else None
        if resumed and not (resumed.validated or self._same_config(folder)):
            remove_files(evaluation_files(folder.evaluation(resumed.step)), folder.path)
        return folder, kept_step

    def _find(self, output: Path) -> tuple[RunFolder, int | None]:
        candidates = RunFolder(output).candidates()
        while True:
            folder = next(candidates)
            resumes = self.training and self.start is not None and self.start.is_last_of(folder)
            restarts = self.training and self.start is None and self.asked_for_last
            if not folder.hold():
                # A requeued job must find its folder again, so it never moves to a numbered one.
                require(not (resumes or restarts), f"{folder.path} is in use: end that run, or choose another --output")
            elif folder.claim():
                return folder, None
            elif resumes:
                assert self.start is not None
                return folder, self.start.step
            elif restarts:
                require(
                    folder.is_unfinished(self.command) and not folder.checkpoint("best").exists(),
                    f"{folder.path} holds other work and no last.ckpt to resume from: choose another --output",
                )
                return folder, 0 if self._same_config(folder) else -1
            elif not self.training and self._same_config(folder) and self._goes_on(folder):
                return folder, self.start.step if self.start else 0

    def _goes_on(self, folder: RunFolder) -> bool:
        return folder.is_unfinished(self.command) or (self.reopens and folder.status().get("command") == self.command)

    def _same_config(self, folder: RunFolder) -> bool:
        stored = _config_in(folder)
        same_start = self.training or stored.get("ckpt_path") == self.config["ckpt_path"]
        return bool(stored) and same_start and not changed_results(stored, self.config)


def _config_in(folder: RunFolder) -> dict[str, Any]:
    """Nothing if it is missing or damaged, or empty as after a kill at the very start."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        return dict(yaml.safe_load(folder.config.read_bytes()))
    return {}
