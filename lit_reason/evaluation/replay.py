"""Full-length rollouts that are sampled once, and then cut at any lower limit."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lit_reason.llm import LLM
from lit_reason.records import Rollout
from lit_reason.sampling.openai_api import has_thought
from lit_reason.sampling.sampler import Request, Sampler, Sampling, TextRollout
from lit_reason.settings import EvalProtocol
from lit_reason.step.episodes.episode import EpisodeRequest
from lit_reason.step.episodes.runner import stream_episodes
from lit_reason.step.episodes.stored import replayed_episode, stored_episode
from lit_reason.step.fingerprints import of_checkpoint, of_episode
from lit_reason.step.replies import ReplyReader
from lit_reason.storage.json_lines import append_records, read_records

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Stored:
    version: int
    key: str
    tokens: list[int]  # empty from a chat server
    stopped: bool
    seconds: float  # its share of the time that sampling took
    thought: bool  # a server's reply shows that the model reasoned
    episode: dict[str, Any] | None = None
    unsampled: int = 0

    def rollout(self) -> Rollout:
        return replace(Rollout.written(np.array(self.tokens, np.int32), self.stopped), unsampled=self.unsampled)


@dataclass
class Replay:
    """`record` and `cut` each take the place of the sampler's `stream`. Each rank has its own file.

    `made_by` says which model samples, so that another's rollouts are never taken for its own.
    """

    folder: Path
    rank: int
    made_by: str
    sampler: Sampler
    reader: ReplyReader

    @classmethod
    def of(cls, llm: LLM, protocol: EvalProtocol, folder: Path) -> Self:
        made_by = [llm.made_by, of_checkpoint(llm.checkpoint), protocol.temperature, protocol.top_p]
        reader = ReplyReader(llm.encoder, llm.source.stop_ids, protocol.lenient)
        return cls(folder, llm.ranks.rank, repr(made_by), llm.sampler, reader)

    def record(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """As `cut`, and what has to be sampled is stored."""
        return self._replayed(requests, functools.partial(self._recorded, sampling=sampling, progress=progress))

    def cut(
        self, requests: Iterable[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        """What the same seeds give under these requests' limits. A rollout that is not stored is sampled."""
        return self._replayed(requests, lambda missing: self._stream(missing, sampling, progress))

    def _stream(
        self, requests: list[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        if any(isinstance(each, EpisodeRequest) for each in requests):
            return stream_episodes(self.sampler, self.reader, requests, sampling, progress)
        return self.sampler.stream(requests, sampling, progress)

    def _replayed(
        self, requests: Iterable[Request], sample: Callable[[list[Request]], Iterator[tuple[int, list[Rollout]]]]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        stored = {each.key: each.episode or each.rollout() for each in self._read()}
        missing: list[tuple[int, Request, list[Rollout | None]]] = []
        for index, request in enumerate(requests):
            found = [_cut(stored.get(self._key(request, seed)), request.limit) for seed in request.seeds]
            if all(found):
                yield index, list(filter(None, found))
            else:
                missing.append((index, request, found))
        rest = [
            replace(request, seeds=tuple(seed for seed, each in zip(request.seeds, found, strict=True) if not each))
            for _, request, found in missing
        ]
        for number, rollouts in sample(rest) if rest else ():
            index, _, found = missing[number]
            new = iter(rollouts)
            yield index, [each or next(new) for each in found]

    def _recorded(
        self, requests: list[Request], sampling: Sampling, progress: Callable[[int], None]
    ) -> Iterator[tuple[int, list[Rollout]]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"rank-{self.rank}.jsonl").open("a+b") as file:
            if file.tell():
                file.write(b"\n")  # an interruption may have torn the last line
            counted = time.perf_counter()
            for index, rollouts in self._stream(requests, sampling, progress):
                request, now = requests[index], time.perf_counter()
                seconds = (now - counted) / len(rollouts)
                counted = now
                own = zip(request.seeds, rollouts, strict=True)
                append_records(file, (self._stored(request, seed, rollout, seconds) for seed, rollout in own))
                yield index, rollouts

    def seconds(self) -> float:
        """How long the first rank took over its share."""
        return sum({each.key: each.seconds for each in self._read("rank-0")}.values())

    def shows_thought(self) -> bool:
        return any(each.thought for each in self._read())

    def _stored(self, request: Request, seed: int, rollout: Rollout, seconds: float) -> _Stored:
        tokens, thought = [] if request.chat else self.reader.tokens_of(rollout).tolist(), False
        if isinstance(rollout, TextRollout):
            thought = has_thought(replace(rollout, text=self.reader.encoder.marks.standardised(rollout.text)), True)
            tokens += sorted(self.reader.stop_ids)[: rollout.stopped and not request.chat]
        episode = stored_episode(rollout, request.limit) if rollout.episode else None
        key = self._key(request, seed)
        return _Stored(FORMAT_VERSION, key, tokens, rollout.stopped, seconds, thought, episode, rollout.unsampled)

    def _key(self, request: Request, seed: int) -> str:
        asked = f"{self.made_by} {seed} {request.chat}".encode(errors="replace") + request.prompt_tokens.tobytes()
        asked += of_episode(request).encode() if isinstance(request, EpisodeRequest) else b""
        return hashlib.sha256(asked).hexdigest()[:24]

    def _read(self, name: str = "rank-*") -> Iterator[_Stored]:
        for path in sorted(self.folder.glob(f"{name}.jsonl")):
            with path.open("rb") as file:
                records = read_records(file, lambda stored: _Stored(**stored), lambda *_: None)
                yield from (each for _, each in records if each.version == FORMAT_VERSION)


def _cut(stored: Rollout | dict[str, Any] | None, limit: int) -> Rollout | None:
    """None if it is not stored as tokens, or was itself cut by a lower limit."""
    if isinstance(stored, dict):
        return replayed_episode(stored, limit)
    if not stored or not len(stored.tokens):
        return None
    return stored.within(limit) if stored.stopped or stored.unsampled or len(stored.tokens) >= limit else None
