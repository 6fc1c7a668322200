"""Asking a judge for yes or no, remembering what it said, and stopping when it fails too often."""

import hashlib
import json
import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from lit_reason.client.endpoints import JUDGE, Refusal
from lit_reason.client.replicas import Call, Replicas, Unanswered
from lit_reason.errors import UserError, require
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.storage.json_lines import append_records, read_records
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

FILE = "verdicts.jsonl"
_PATIENCE = 60.0  # seconds
_WINDOW, _MOST_FAILED, _FEW = 100, 0.2, 5  # of the last requests, the share that may fail, unless they are so few
_MARKS = ThinkingMarks.of(None)
_OPENS = re.compile(r"(?i)\A[\s*\"'`]*(yes|no)[*\"'`]*(?:[.,:;!]| ?[—–]| [-(]|[ \r]*(?:\n|\Z))")
_LABELLED = re.compile(r"(?im)^[ #*\"'`]*(?:final )?(?:verdict|answer)[ *]*:[\s*\"'`]*(yes|no)[ *\"'`.!\r]*$")
_ALONE = re.compile(r"(?im)^[ *\"'`]*(yes|no)[ *\"'`.!\r]*$")
_CLOSES = re.compile(
    r"(?i)(?:\A|[.,\n]|\bso) ?(?:(?:the|my) (?:final )?(?:answer|verdict) is:?|(?:final )?(?:answer|verdict):)"
    r" [*\"'`]*(yes|no)[\s*\"'`.!]*\Z"
)
_REFUSES = re.compile(r"(?i)\b(?:sorry|I(?: can(?:not|['’]t)| won['’]t| will not|(?: am|['’]m) (?:unable|not able)))\b")


@dataclass(frozen=True)
class _Saved:
    key: str  # a hash of the judge's name and all that it was asked
    verdict: bool


class _NoVerdict(Refusal):
    """The judge answered, but not with yes or no."""


class Judge:
    def __init__(self, url: str, model: str | None, concurrency: int, timeout: float, max_tokens: int) -> None:
        self._replicas = Replicas(url, concurrency, timeout, _PATIENCE, JUDGE)
        self.model = model or self._only_model()
        self._settings: dict[str, Any] = {"model": self.model, "temperature": 0, "max_tokens": max_tokens}
        self._known: dict[str, bool] = {}
        self._folder: Path | None = None
        self._failed: deque[bool] = deque(maxlen=_WINDOW)

    def try_out(self, question: str) -> None:
        """Refuse a judge that gives no verdict. Two settings that OpenAI's reasoning models refuse give way here."""
        while isinstance(failure := dict(self._replicas.stream([self._ask(question)]))[0], Refusal):
            if "max_completion_tokens" in failure.said and "max_tokens" in self._settings:
                self._settings["max_completion_tokens"] = self._settings.pop("max_tokens")
            elif "temperature" in failure.said and "temperature" in self._settings:
                log.warning("The judge does not take a temperature of 0, so its verdicts may vary.")
                del self._settings["temperature"]
            else:
                raise UserError(f"the judge {self.model} cannot be used: {_explained(failure)}")

    def verdicts(self, questions: Sequence[str], folder: Path | None) -> dict[str, bool | None]:
        """By question; None where the judge gave none. Each is saved as it comes, so a stop loses nothing."""
        self._move_to(folder)
        keys = {text: hashlib.sha256(json.dumps([self.model, text]).encode()).hexdigest()[:32] for text in questions}
        new, failures = [text for text, key in keys.items() if key not in self._known], list[Refusal]()
        with closing(self._replicas.stream(map(self._ask, new))) as results:
            for index, result in results:
                self._failed.append(isinstance(result, Refusal))
                if isinstance(result, Refusal):
                    failures.append(result)
                    self._stop_above(_MOST_FAILED * _WINDOW, result)
                else:
                    self._remember(_Saved(keys[new[index]], result))
        if failures:
            self._stop_above(max(_MOST_FAILED * len(self._failed), _FEW - 1), failures[-1])
            cause = one_line(failures[-1].cause, 300)
            log.warning(
                f"The judge gave no verdict on {len(failures)} of {len(new)} requests, which get no score: {cause}."
            )
        return {text: self._known.get(key) for text, key in keys.items()}

    def _stop_above(self, most: float, last: Refusal) -> None:
        counts = f"{sum(self._failed)} of its last {len(self._failed)} requests"
        require(
            sum(self._failed) <= most, f"the judge gave no verdict on {counts}, the last because {_explained(last)}"
        )

    async def _ask(self, question: str) -> bool | Refusal:
        body = self._settings | {"messages": [{"role": "user", "content": question}]}
        try:
            return await self._replicas.send(Call("chat/completions", body, _read_verdict, tries_on_500=3))
        except Refusal as failure:
            return failure

    def _only_model(self) -> str:
        try:
            text = self._replicas.ask(Call("models", method="GET", none_on=(400, 403, 404, 405, 501)))
        except Refusal as failure:
            raise UserError(f"the judge cannot be used: {_explained(failure)}") from None
        names = []
        with suppress(ValueError, LookupError, TypeError):
            names = [str(entry["id"]) for entry in json.loads(text)["data"]]
        require(len(names) == 1, f"the judge's server lists {len(names)} models: name one in --task.model")
        return names[0]

    def _move_to(self, folder: Path | None) -> None:
        if folder and folder != self._folder:
            self._folder = folder
            with self._file() as file:
                saved = read_records(file, lambda row: _Saved(**row), lambda *_: None)  # a damaged one is asked again
                self._known = {each.key: each.verdict for _, each in saved if type(each.verdict) is bool}

    def _remember(self, saved: _Saved) -> None:
        self._known[saved.key] = saved.verdict
        if self._folder:
            with self._file() as file:
                append_records(file, [saved])

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        """Every rank writes to it."""
        path = Path(self._folder or "", FILE)
        with FileLock(path.with_name(f".{FILE}.lock")), path.open("a+b") as file:
            yield file


def _read_verdict(reply: Any) -> bool:
    (choice,) = reply["choices"]
    if choice["finish_reason"] == "length":
        raise _NoVerdict("its reply was cut off", "raise --task.args.max_tokens, or give its server a longer context")
    content = choice["message"]["content"] or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    said = _MARKS.standardised(text).rpartition("</think>")[2].strip()
    found = _OPENS.findall(said) + _LABELLED.findall(said)
    if found or not _REFUSES.search(said):  # a refusal may quote the words that it was asked for
        found += _ALONE.findall(said)
        found = found or _CLOSES.findall(said)
    words = set(map(str.lower, found))
    if len(words) != 1:
        raise _NoVerdict(f"it said {one_line(said, 80)!r}, not yes or no", "use a judge that follows instructions")
    return words == {"yes"}


def _explained(failure: Refusal) -> str:
    if isinstance(failure, Unanswered):  # its own cure names a sampler's flags
        return f"{failure.cause}: check the server and --task.url, or lower --task.workers"
    return str(failure)
