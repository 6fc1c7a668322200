"""A study's folder: its sizes, its problems, the starting model, and a folder for each run."""

import fcntl
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lit_reason.errors import UserError, require
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder
from studying.task import LEVELS, Puzzle, draw_puzzle

_VERSION = 2
_DRAWS_PER_LEVEL = 1000
_VALIDATED_PER_LEVEL = 25


@dataclass(frozen=True)
class Study:
    folder: Path
    split: str  # the held-out problems: `tune` or `test`
    teaching_steps: int
    training_tokens: int
    problems_per_level: int

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def free(self) -> Path:
        """The folder of `baselines`."""
        return self.folder / "free"

    def problems(self, split: str) -> Path:
        return self.folder / f"{split}.jsonl"

    def run(self, arm: str, seed: int) -> Path:
        return self.folder / "runs" / f"{arm}-seed-{seed}"

    def evaluated(self) -> list[tuple[str, int]]:
        """The arm and seed of every finished run, whichever call made it."""
        done = (path for path in self.folder.glob("runs/*") if RunFolder(path / "validate").status().get("finished"))
        return [(arm, int(seed)) for arm, _, seed in (path.name.rpartition("-seed-") for path in done)]

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Start the folder, or make sure that it was started with these sizes. One study may have it at a time."""
        sizes = {"version": _VERSION} | {name: value for name, value in vars(self).items() if name != "folder"}
        path = self.folder / "study.json"
        if not path.exists():
            vacant = not self.folder.exists() or (self.folder.is_dir() and not any(self.folder.iterdir()))
            require(vacant, f"{self.folder} holds something other than a study: choose another --output")
            replace_file(path, json.dumps(sizes))
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"a study is running in {self.folder}: wait, or choose another --output") from error
            stored = file.read()
            require(stored == json.dumps(sizes), f"{self.folder} was started with {stored}: choose another --output")
            for split in ("train", "val", self.split):
                replace_file(self.problems(split), "".join(json.dumps(row) + "\n" for row in self._rows(split)))
            yield

    def _rows(self, split: str) -> Iterator[dict[str, str | int]]:
        for level in LEVELS:
            for puzzle in self._puzzles(split, level):
                yield {"question": puzzle.question, "answer": str(puzzle.answer), "difficulty": level}

    def _puzzles(self, split: str, level: int) -> list[Puzzle]:
        """All different. `val` is kept back from the training split, for the arms that validate as they train."""
        source = "train" if split == "val" else split
        rng = random.Random(f"{source}{level}")
        drawn = list(dict.fromkeys(draw_puzzle(rng, level, source) for _ in range(_DRAWS_PER_LEVEL)))
        validated = min(self.problems_per_level, _VALIDATED_PER_LEVEL)
        return (
            drawn[validated:] if split == "train" else drawn[: validated if split == "val" else self.problems_per_level]
        )
