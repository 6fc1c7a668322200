"""Progress on a terminal, and in a log where there is none."""

import math
import shutil
import sys
import time

from tqdm import tqdm

_LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"
_LONGEST_SILENCE = 60  # seconds


class Progress:
    """A bar on a terminal. Elsewhere it prints lines, at least `pause` seconds apart and at least one a minute."""

    def __init__(self, name: str, total: float, done: int, shown: bool, pause: float = 0.0) -> None:
        self.name = name
        self.done = done
        self.shown = shown
        self.pause = pause
        self._figures = ""
        self._drawn = time.monotonic()
        columns, rows = shutil.get_terminal_size()  # tqdm draws nothing where a terminal reports no size
        options = {"bar_format": _LAYOUT, "ncols": columns - 1, "nrows": rows, "leave": False}
        self.bar = tqdm(desc=name, total=total, initial=done, disable=not (shown and sys.stderr.isatty()), **options)

    def show(self, stage: str) -> None:
        """Say what is under way. A count changes with every token, so it is drawn at tqdm's pace."""
        text = ", ".join(filter(None, (stage, self._figures)))
        if self.bar.disable:
            self._print(text, _LONGEST_SILENCE)
        elif stage.isalpha() or time.monotonic() - self._drawn > self.bar.mininterval:
            self.bar.set_postfix_str(text)  # `update(0)` would spoil the time left
            self._drawn = time.monotonic()

    def advance(self, figures: str, count: int = 1) -> None:
        self.done += count
        self._figures = figures
        self.bar.set_postfix_str(figures, refresh=False)
        self.bar.update(count)
        if self.bar.disable:
            self._print(figures, 0 if self.done == self.bar.total else self.pause)

    def _print(self, text: str, pause: float) -> None:
        if self.shown and time.monotonic() - self._drawn >= pause:
            print(f"{self.name} {self.done}/{self.bar.total}: {text}", file=sys.stderr, flush=True)
            self._drawn = time.monotonic()


def figures(accuracy: float, tokens: float, measure: str) -> str:
    scored = "nothing scored" if math.isnan(accuracy) else f"{measure} {accuracy:.1%}"
    return "nothing sampled" if math.isnan(tokens) else f"{scored}, {tokens:.1f} tokens/problem"
