"""Every reply of a prediction, a line each, in the order in which they came. Only their places stay in memory."""

import functools
import json
import logging
import os
from array import array
from dataclasses import dataclass
from typing import BinaryIO

from lit_reason.predict.attempts import Attempt

log = logging.getLogger(__name__)


@dataclass
class Spent:
    """The totals of every reply so far."""

    prompts: int = 0
    tokens: int = 0
    prompt_tokens: int = 0
    retries: int = 0  # of `prompts`
    retry_tokens: int = 0  # of `tokens`


class Journal:
    """`file` is open to read and to append. What it holds from before an interruption is taken up."""

    def __init__(self, file: BinaryIO, rows: int) -> None:
        self.file, self.spent = file, Spent()
        self.settled = bytearray(rows)  # 1 for a row that has its answer, or has had its last chance
        self._places = [array("q", [-1]) * rows for _ in range(2)]  # of each row's first attempt, and of its retry
        self._read = functools.lru_cache(maxsize=4)(self._read_at)  # neighbours often share a line
        self._take_up()

    def add(self, attempts: list[Attempt], retry: bool, last: bool) -> None:
        line = json.dumps({"retry": retry, "last": last, "attempts": list(map(vars, attempts))}) + "\n"
        place = self.file.seek(0, os.SEEK_END)
        self.file.write(line.encode())
        self.file.flush()
        self._register(place, attempts, retry, last)

    def was_tried(self, row: int) -> bool:
        return any(places[row] >= 0 for places in self._places)

    def attempts(self, row: int) -> list[Attempt]:
        return [self._read(places[row])[row] for places in self._places if places[row] >= 0]

    def _read_at(self, place: int) -> dict[int, Attempt]:
        self.file.seek(place)
        return {attempt.row: attempt for attempt in _parse(self.file.readline())[0]}

    def _take_up(self) -> None:
        place, damaged = self.file.seek(0), 0
        for line in self.file:
            if not line.endswith(b"\n"):
                break  # torn by an interruption
            try:
                attempts, retry, last = _parse(line)
                if not all(attempt.row in range(len(self.settled)) for attempt in attempts):
                    raise ValueError("no such row")
                self._register(place, attempts, retry, last)
            except (ValueError, KeyError, TypeError):
                damaged += 1
            place += len(line)
        self.file.truncate(place)
        if damaged:
            log.warning(f"{damaged:,} of the saved replies cannot be read, and are sampled again.")

    def _register(self, place: int, attempts: list[Attempt], retry: bool, last: bool) -> None:
        tokens, prompt_tokens = sum(each.tokens for each in attempts), sum(each.prompt_tokens for each in attempts)
        spent = self.spent
        spent.prompts, spent.retries = spent.prompts + 1, spent.retries + retry
        spent.tokens, spent.retry_tokens = spent.tokens + tokens, spent.retry_tokens + tokens * retry
        spent.prompt_tokens += prompt_tokens
        for attempt in attempts:
            self._places[retry][attempt.row] = place
            self.settled[attempt.row] |= last or attempt.answer is not None


def _parse(line: bytes) -> tuple[list[Attempt], bool, bool]:
    stored = json.loads(line)
    return [Attempt(**attempt) for attempt in stored["attempts"]], bool(stored["retry"]), bool(stored["last"])
