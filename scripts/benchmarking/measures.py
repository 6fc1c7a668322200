"""What a trainer's process measures about itself."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch


@dataclass
class Step:
    seconds: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)
    prompts: list[list[int]] = field(default_factory=list)  # the tokens of each group's prompt
    lengths: list[list[int]] = field(default_factory=list)  # of each group's rollouts
    peak_bytes: int = 0  # since the process started

    def note_rollouts(self, prompts: list[list[int]], completions: list[list[int]], group_size: int) -> None:
        """From flat lists, with an entry for each rollout."""
        self.prompts = prompts[::group_size]
        self.lengths = [list(map(len, completions[i : i + group_size])) for i in range(0, len(prompts), group_size)]

    def finish(self, started: float) -> None:
        self.seconds, self.peak_bytes = now() - started, _peak_bytes()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_bytes() -> int:
    """Allocated on a GPU. On a CPU, resident in this process and its children, such as the grader's workers."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(FileNotFoundError):  # getrusage will not do: a process inherits its parent's peak
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", status)))
    return total
