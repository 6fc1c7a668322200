"""The records that flow through a step. No field is filled in by a later stage.

Problem -> Prompt -> Rollout -> Group -> rewards -> MicroBatch -> StepReport
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Message = dict[str, Any]  # `role` and `content`, and whatever else a chat template reads
# How a gold is read: a worked answer's box or ####; the cell as it is; the cell as it is, if there clearly is one; the
# same, where the column may be called `reference`; or not at all, since the row has tests.
Golds = Literal["final", "whole", "optional", "reference", "tests"]
MAY_LACK_GOLD = ("optional", "reference", "tests")


@dataclass(frozen=True, slots=True)
class Problem:
    """One question with its gold answer. A multiple-choice question lists its options as `(A) ...` lines."""

    question: str
    gold: str  # empty where the task needs none
    difficulty: float | None = None
    chat: tuple[Message, ...] = field(default=(), hash=False)  # the row's own turns, if it has any; the last one asks
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)  # their JSON schemas
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # every column, as it was read
    source: str = field(default="", compare=False)  # the name of its set
    group_value: str = field(default="", compare=False)  # its cell in --data.group_column
    filed_context: str | None = field(default=None, compare=False, repr=False)  # see `data.chats.filed_context`
    cluster: str = field(default="", compare=False)  # the same for related problems: see `data.clusters`
    instance: str = ""  # tells apart rows with one prompt, for which an environment draws or looks up the task

    @property
    def messages(self) -> list[Message]:
        return list(self.chat) or [{"role": "user", "content": self.question}]

    @property
    def context(self) -> str:
        """All that the model is given besides the question, as JSON. It is empty for a bare question."""
        given = [*self.tools, *(self.chat[:-1] if self.messages[-1]["role"] == "user" else self.chat)]
        if self.instance:
            given.append({"role": "environment", "content": self.instance})
        return json.dumps(given, ensure_ascii=False, default=str) if given else ""

    def observing(self, text: str) -> Self:
        """With what an environment says at its reset, which TRL adds to the last turn."""
        if not text:
            return self
        chat = (*self.chat[:-1], self.chat[-1] | {"content": f"{self.chat[-1]['content']}{text}"}) if self.chat else ()
        return replace(self, question=self.question + text, chat=chat)


def copy_key(question: str, context: str) -> str:
    """Equal for two copies of a problem: whole chats that differ only in spacing and letter case."""
    return "".join((re.sub(r"\\[nrt]", "", context) + question).lower().split())


@dataclass(frozen=True)
class Prompt:
    """N problems in one request. The seed decides its rollouts, whichever rank samples them."""

    problems: tuple[Problem, ...]
    seed: int


@dataclass(frozen=True)
class Chat:
    """A prompt before the chat template."""

    messages: list[Message]
    thinking: bool
    tools: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Turn:
    """One reply of the model in an episode, and what its tools said to it.

    Its context is the context and the tokens of the turn before, less the last `dropped`, and then `given`. Before
    the first turn stands the prompt.
    """

    dropped: int  # above 0 where the chat template rewrites an earlier turn, as when it drops the thinking
    given: ndarray  # what the template and the tools wrote
    length: int  # the tokens that the model wrote
    prompt_length: int  # those that it read
    text: str  # as it was sampled
    message: Message  # without its thinking
    results: tuple[Message, ...] = ()  # one for each call
    errors: int = 0  # the calls that raised, hung or named no tool
    outages: int = 0  # those of them that timed out or could not connect


@dataclass(frozen=True)
class Episode:
    turns: tuple[Turn, ...]  # none if the prompt left no room for a reply
    observation: str = ""  # what the environment added to the prompt
    grade: tuple[float, bool] | None = None  # the score and whether it passes, where that needed the environment

    @property
    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in (turn.message, *turn.results)]

    @property
    def prompt_length(self) -> int:
        """Each turn pays for all that came before it."""
        return sum(turn.prompt_length for turn in self.turns)

    @property
    def counts(self) -> dict[str, int]:
        return {
            "turns": len(self.turns),
            "tool_calls": sum(len(turn.results) for turn in self.turns),
            "tool_errors": sum(turn.errors for turn in self.turns),
            "tool_outages": sum(turn.outages for turn in self.turns),
        }

    def keeping(self, keep: list[bool]) -> Self:
        """With only some of the model's tokens, in later turns' contexts too."""
        turns = []
        waiting = iter(keep)
        stays: list[bool] = []  # for each token of the context after the prompt
        for turn in self.turns:
            own = list(itertools.islice(waiting, turn.length))
            end = max(len(stays) - turn.dropped, 0)
            turns.append(replace(turn, dropped=turn.dropped - stays[end:].count(False), length=sum(own)))
            stays[end:] = [True] * len(turn.given) + own
        while turns and not turns[-1].length:
            turns.pop()
        return replace(self, turns=tuple(turns))


@dataclass(frozen=True)
class Rollout:
    """One sampled reply of L tokens. Of an episode, it holds the model's own tokens from all turns, and no tool's."""

    tokens: ndarray  # [L] exactly as sampled, with the stop token if there was one
    logprobs: ndarray  # [L] after temperature and before top-p; NaN from vLLM when top-p is below 1, as in evaluation
    stopped: bool  # False when the budget cut it, or it was ended in a loop
    version: float | None = None  # under --rollout.lag: the steps that its weights had learned, as a mean over tokens
    episode: Episode | None = None
    unsampled: int = 0  # what was left of its limit when it was ended in a loop. These tokens count as spent

    @classmethod
    def written(cls, tokens: ndarray, stopped: bool) -> Self:
        """Of tokens that were not sampled, so that their log-probs are NaN."""
        return cls(tokens, tokens.astype("float32") * math.nan, stopped)

    @property
    def turn_spans(self) -> list[tuple[int, int]]:
        """Each turn's range of `tokens`. A reply without tools is one turn."""
        lengths = [turn.length for turn in self.episode.turns] if self.episode else [len(self.tokens)]
        return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))

    def keeping(self, keep: ndarray) -> Self:
        """With only the tokens where `keep`, an [L] bool, is true."""
        episode = self.episode and self.episode.keeping(keep.tolist())
        return replace(self, tokens=self.tokens[keep], logprobs=self.logprobs[keep], episode=episode)

    def within(self, limit: int) -> Self:
        """As it would have been under this limit. One that was cut sooner stays as it is."""
        tokens = self.tokens[:limit]
        stopped = self.stopped and len(self.tokens) <= limit
        unsampled = limit - len(tokens) if self.unsampled else 0
        return replace(self, tokens=tokens, logprobs=self.logprobs[:limit], stopped=stopped, unsampled=unsampled)


@dataclass(frozen=True)
class Group:
    """The G rollouts of one prompt of N problems, graded."""

    prompt: Prompt
    prompt_tokens: ndarray  # [P]
    rollouts: tuple[Rollout, ...]
    texts: tuple[tuple[str, ...], ...]  # [G][N] each reply, cut where a segment starts
    answers: tuple[tuple[str | None, ...], ...]  # [G][N]
    correct: ndarray  # [G, N] bool
    reached: ndarray  # [G, N] bool: the rollout has a segment for the problem
    spans: ndarray  # [G, N, 2] each segment's range of tokens, empty when not reached
    lengths: ndarray  # [G] tokens, with those that a loop left unsampled
    well_formed: ndarray  # [G] bool: labelled answers in order, and then the stop
    scores: ndarray = None  # type: ignore[assignment]  # [G, N] NaN where the task gave none; by default `correct`

    def __post_init__(self) -> None:
        if self.scores is None:
            object.__setattr__(self, "scores", self.correct.astype(float))

    @property
    def scored(self) -> ndarray:
        """[G, N] bool."""
        return self.scores == self.scores

    @property
    def outside_tokens(self) -> ndarray:
        """[G] tokens that lie in no segment."""
        return self.lengths - (self.spans[..., 1] - self.spans[..., 0]).sum(1)

    @property
    def segment_tokens(self) -> ndarray:
        """[G, N] each problem's own tokens, plus an equal share of those in no segment."""
        return self.spans[..., 1] - self.spans[..., 0] + self.outside_tokens[:, None] / len(self.prompt.problems)

    @property
    def pass_ratios(self) -> ndarray:
        """[N] the correct share of the rollouts that reached each problem and were scored; 0 where none were."""
        return self.correct.sum(0) / (self.reached & self.scored).sum(0).clip(min=1)


def accuracy(groups: Sequence[Group]) -> float:
    """The correct share of the answers that were scored; NaN if none was."""
    scored = sum(group.scored.sum() for group in groups)
    return float(sum(group.correct.sum() for group in groups) / scored) if scored else math.nan


@dataclass(frozen=True)
class MicroBatch:
    """R rollouts with C sampled tokens in all, packed into one row of T tokens with no padding.

    The row is a tree of sequences: the prefix that all prompts share, the rest of each prompt, and each rollout. A
    sequence sees itself and its ancestors, so a prompt is computed once for its group.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequence_lengths: tuple[int, ...]  # they sum to T
    ancestors: tuple[tuple[int, ...], ...]  # for each sequence, the sequences that it continues
    logit_indices: Tensor  # [C] the place in the row that predicts each sampled token
    targets: Tensor  # [C] the sampled tokens
    lengths: tuple[int, ...]  # [R] they sum to C


@dataclass(frozen=True)
class StepReport:
    """What happened in one step, for the callbacks that watch. Every rank has the same one, but for `entropies`."""

    budget: int
    ema: float  # the pass ratio that this step's rewards used
    sampled: list[Group]  # every group as it was sampled, before the reviser and dynamic sampling
    kept: list[Group]  # the groups that were learned from, as revised
    rewards: list[ndarray]  # [G] for each kept group; NaN for a rollout that was not scored
    advantages: list[ndarray]  # [G] for each kept group
    # [L] by (group, member), for the rollouts scored on this rank. Groups count in `kept`, or if it is empty `sampled`.
    entropies: dict[tuple[int, int], ndarray]
    metrics: dict[str, float]

    @property
    def idle(self) -> bool:
        """No rollout has an advantage, so nothing is learned."""
        return not any(values.any() for values in self.advantages)


@dataclass(frozen=True)
class StepPrompts:
    """A training batch."""

    step: int
    prompts: list[Prompt]


@dataclass(frozen=True)
class EvalPrompt:
    """A prompt of an evaluation, with its place in its set."""

    set_name: str
    index: int
    problem_indices: tuple[int, ...]
    prompt: Prompt


@dataclass(frozen=True, slots=True)
class EvalSample:
    """One problem's share of one evaluation rollout: a row of `eval/step-*/SET.jsonl`."""

    problem: int  # its index in the set
    sample: int  # 0..k-1
    prompt: int  # problems that shared a prompt share this; the same for every sample
    position: int  # in the prompt, from 0
    prompt_size: int  # problems in that prompt
    question: str
    gold: str
    difficulty: float | None
    answer: str | None
    correct: bool
    tokens: float  # the rollout's tokens / prompt_size
    segment_tokens: float  # its own segment, plus an equal share of the tokens outside any segment
    prompt_tokens: float  # the prompt's tokens / prompt_size
    truncated: bool  # the rollout met the limit
    response: str  # its segment; a prompt's rows in order of position join to the whole rollout
    context: str = ""  # see `Problem.context`
    score: float | None = None  # the task's; None where it gave none, and in rows from before there were tasks
    scored: bool = True  # False leaves the row out of accuracy
    # Of an episode, whose `tokens` and `prompt_tokens` are sums over its turns. All are 0 without tools.
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    tool_outages: int = 0
    observation: str = ""  # what an environment added to the question

    @property
    def asked(self) -> str:
        return self.question + self.observation
