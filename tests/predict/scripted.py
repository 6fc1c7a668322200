"""A sampler that doubles numbers by rule, a token for each character, and misbehaves where a question says so."""

import json
import re
from contextlib import nullcontext
from typing import ClassVar

from lit_reason.sampling.sampler import Sampler, TextRollout

PROMPT_TOKENS = 100


def solution(position, number):
    """45 characters for a number of two digits whose double has two."""
    return f"### Problem {position}\nTwice {number} is\nAnswer{position}: \\boxed{{{2 * int(number)}}}\n"


def doubling(listed):
    """The reply to `Problem 1: Double 12 ...`. It skips a `shy` problem unless it is alone, and always a `hard` one."""
    problems = re.findall(r"Problem (\d): Double (\d+) ?(\w*)", listed)
    skipped = {"hard", "shy"} if len(problems) > 1 else {"hard"}
    return "".join(solution(position, n) for position, n, mood in problems if mood not in skipped) or "No idea."


class Scripted(Sampler):
    """Its replies come in reverse order, three at a time, as a server's may."""

    needs_weights = needs_tokenizer = False
    asked: ClassVar[list] = []  # each prompt's numbers, for every instance
    replies_left: ClassVar[int] = -1  # at 0 the user presses Ctrl-C

    def __init__(self, concurrency: int = 3):
        self.concurrency = concurrency

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        return [self._reply(request) for request in requests]

    def stream(self, requests, sampling, progress):
        numbered = list(enumerate(requests))
        for start in range(0, len(numbered), self.concurrency):
            for index, request in reversed(numbered[start : start + self.concurrency]):
                Scripted.replies_left -= 1
                if Scripted.replies_left == -1:
                    raise KeyboardInterrupt
                yield index, self._reply(request)

    def _reply(self, request):
        self.messages, listed = request.chat.messages, request.chat.messages[-1]["content"]
        if len(listed) > 500:
            return []
        self.asked.append([int(number) for number in re.findall(r"Double (\d+)", listed)])
        whole = doubling(listed)
        text = whole[: request.limit]
        return [TextRollout(stopped=text == whole, text=text, length=len(text), prompt_length=PROMPT_TOKENS)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_predictions(run):
    return [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
