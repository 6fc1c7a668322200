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
from lit_reason.storage.ownership import require_apart
from lit_reason.storage.run_folder import RunFolder


def run_of(command: dict[str, Any], output: Path) -> Path:
    """The run that `--ckpt_path=last` means. The same command may have gone to a numbered folder, as its own was taken.

    A run is the command's own if they differ at most in their pace or in --trainer flags.
    """
    own: list[tuple[int, bool, int, Path]] = []
    for folder in itertools.takewhile(lambda each: each.path.exists(), RunFolder(output).candidates()):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            stored = yaml.safe_load(folder.config.read_bytes())
            alike = all(name.startswith("--trainer.") for name in changed_results(stored, command))
            if folder.status().get("command") == "fit" and alike:
                own.append(
                    (len(changed_flags(stored, command)), not folder.is_unfinished("fit"), len(own), folder.path)
                )
    return min(own)[-1] if own else output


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
        require_apart(self.config["data"], folder.results())
        resumed = self.start if self.training and kept_step is not None else None
        if resumed and not (resumed.validated or self._same_config(folder)):
            folder.remove_evaluation(resumed.step)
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
        with suppress(OSError, yaml.YAMLError, AttributeError):
            stored = yaml.safe_load(folder.config.read_bytes())
            same_start = self.training or stored.get("ckpt_path") == self.config["ckpt_path"]
            return same_start and not changed_results(stored, self.config)
        return False
