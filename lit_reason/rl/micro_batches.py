"""Cutting an update into forward passes of a bounded number of tokens, with no padding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lit_reason.records import Group, MicroBatch, Rollout

_Path = tuple[int, ...]  # a sequence of a micro-batch, after its ancestors


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """L tokens to learn from. Samples of one group share their `prompt_tokens` array."""

    key: tuple[int, int] | None  # (group, member); None for filler
    prompt_tokens: np.ndarray
    rollout: Rollout  # its log-probs are NaN if the policy did not sample it
    advantage: np.ndarray | float = 0.0  # [L], or one for all
    weight: float = 0.0  # of each of its tokens in the loss, which the learner sets
    mask: np.ndarray | None = None  # [L] False on tokens that the model did not write; None if it wrote all

    @property
    def length(self) -> int:
        """The tokens that are learned from."""
        return len(self.rollout.tokens) if self.mask is None else int(self.mask.sum())

    @property
    def first_learned(self) -> int:
        return 0 if self.mask is None else int(self.mask.argmax())

    @property
    def size(self) -> int:
        """The tokens that it adds to its prompt in a micro-batch."""
        episode = self.rollout.episode
        return len(self.rollout.tokens) + (sum(len(turn.given) for turn in episode.turns) if episode else 0)

    @property
    def on_policy(self) -> bool:
        return not np.isnan(self.learned(self.rollout.logprobs)).any()

    @property
    def mean_advantage(self) -> float:
        return float(np.mean(self.learned(self.advantage) if np.ndim(self.advantage) else self.advantage))

    @property
    def teaches(self) -> bool:
        return bool(self.learned(self.advantage).any())

    def learned(self, by_token: np.ndarray | float) -> np.ndarray:
        """The values of the tokens that are learned from."""
        values = np.broadcast_to(by_token, len(self.rollout.tokens))
        return values if self.mask is None else values[self.mask]


_NO_TOKENS = np.zeros(0, dtype=np.int32)
_ONE_TOKEN = np.zeros(1, dtype=np.int32)
FILLER = TrainingSample(None, _ONE_TOKEN, Rollout(_ONE_TOKEN, np.zeros(1, dtype=np.float32), True))


def samples_of(groups: Sequence[Group], advantages: Sequence[Iterable[Any]]) -> list[list[TrainingSample]]:
    """Each group's samples. A rollout's advantage is one number, or one for each token."""
    return [
        [
            TrainingSample((index, member), group.prompt_tokens, rollout, advantage)
            for member, (rollout, advantage) in enumerate(zip(group.rollouts, own, strict=True))
        ]
        for index, (group, own) in enumerate(zip(groups, advantages, strict=True))
    ]


def shared_prefix_length(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens all the sequences have in common."""
    shortest = min(map(len, sequences))
    heads = np.stack([sequence[:shortest] for sequence in sequences])
    return int((heads == heads[0]).all(0).cumprod().sum())


def split(samples: Sequence[TrainingSample], max_tokens: int) -> list[list[TrainingSample]]:
    """Fill micro-batches in order, which keeps groups together. A sample over the limit goes alone.

    A limit of 0 is for a model that takes one plain sequence at a time. An episode may then need several.
    """
    if not max_tokens:
        return [[part] for sample in samples for part in _unbranched(sample)]
    shared = shared_prefix_length(_prompts(samples)) if samples else 0
    batches: list[list[TrainingSample]] = []
    used = 0
    for sample in samples:
        same_prompt = bool(batches) and batches[-1][-1].prompt_tokens is sample.prompt_tokens
        used += sample.size + (0 if same_prompt else len(sample.prompt_tokens) - shared)
        if not batches or used > max_tokens:
            batches.append([])
            used = len(sample.prompt_tokens) + sample.size
        batches[-1].append(sample)
    return batches


def deal(samples: Sequence[TrainingSample], max_tokens: int, rank: int, world_size: int) -> list[list[TrainingSample]]:
    """One rank's micro-batches. Filler gives every rank as many, because sharded ranks must step together."""
    batches = split(samples, max_tokens)
    return (batches + [[FILLER]] * (-len(batches) % world_size))[rank::world_size]


def pack(samples: Sequence[TrainingSample], device: torch.device) -> MicroBatch:
    row = _Row()
    has_episodes = any(sample.rollout.episode for sample in samples)
    logit_indices = row.add_episodes(samples) if has_episodes else row.add_replies(samples)
    starts = [sum(len(row.sequences[ancestor]) for ancestor in path) for path in row.ancestors]

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device, torch.long)

    return MicroBatch(
        tokens=joined(row.sequences),
        positions=joined([start + np.arange(len(part)) for start, part in zip(starts, row.sequences, strict=True)]),
        sequence_lengths=tuple(map(len, row.sequences)),
        ancestors=tuple(row.ancestors),
        logit_indices=joined(logit_indices),
        targets=joined([sample.learned(sample.rollout.tokens) for sample in samples]),
        lengths=tuple(sample.length for sample in samples),
    )


class _Row:
    """A micro-batch's tree of sequences. Adding samples gives the places in the row that predict their tokens."""

    def __init__(self) -> None:
        self.sequences: list[np.ndarray] = []
        self.ancestors: list[_Path] = []
        self._places: list[np.ndarray] = []  # where each sequence lies in the row

    def add_replies(self, samples: Sequence[TrainingSample]) -> list[np.ndarray]:
        prompts = _prompts(samples)
        shared = shared_prefix_length(prompts)
        root = self._extend((), prompts[0][:shared])
        paths = {id(prompt): self._extend(root, prompt[shared:]) for prompt in prompts}
        logit_indices = []
        for sample in samples:
            # The prompt's last token predicts the first sampled one, and the last sampled one predicts nothing.
            path = self._extend(paths[id(sample.prompt_tokens)], sample.rollout.tokens[:-1])
            logit_indices.append(sample.learned(self._along(path)[len(sample.prompt_tokens) - 1 :]))
        return logit_indices

    def add_episodes(self, samples: Sequence[TrainingSample]) -> list[np.ndarray]:
        branches = [branch for sample in samples for branch in _branches(sample)]
        paths = self._merge((), {number: branch.tokens[:-1] for number, branch in enumerate(branches)})
        return [self._along(paths[number])[branch.places - 1] for number, branch in enumerate(branches)]

    def _merge(self, path: _Path, rests: dict[int, np.ndarray]) -> dict[int, _Path]:
        """Each sequence's path, where all go on from `path`. What starts alike is added once."""
        paths = dict.fromkeys(rests, path)
        by_first: dict[int, dict[int, np.ndarray]] = {}
        for number, rest in rests.items():
            if len(rest):
                by_first.setdefault(int(rest[0]), {})[number] = rest
        for alike in by_first.values():
            shared = shared_prefix_length(list(alike.values()))
            stem = self._extend(path, alike[min(alike)][:shared])
            paths |= self._merge(stem, {number: rest[shared:] for number, rest in alike.items()})
        return paths

    def _extend(self, path: _Path, tokens: np.ndarray) -> _Path:
        if not len(tokens):
            return path
        self._places.append(np.arange(len(tokens)) + (self._places[-1][-1] + 1 if self._places else 0))
        self.sequences.append(tokens)
        self.ancestors.append(path)
        return (*path, len(self.sequences) - 1)

    def _along(self, path: _Path) -> np.ndarray:
        return np.concatenate([self._places[index] for index in path])


@dataclass(frozen=True)
class _Branch:
    """Turns that follow each other with nothing dropped between them, so that one pass scores them all."""

    tokens: np.ndarray  # from the start of the prompt
    places: np.ndarray  # where the tokens that are learned from lie in `tokens`
    indices: np.ndarray  # and where they lie in the rollout


def _branches(sample: TrainingSample) -> Iterator[_Branch]:
    rollout = sample.rollout
    edits = [(turn.dropped, turn.given) for turn in rollout.episode.turns] if rollout.episode else [(0, _NO_TOKENS)]
    learned = sample.learned(np.arange(len(rollout.tokens)))
    places = np.zeros(len(rollout.tokens), int)
    tokens = sample.prompt_tokens
    first = 0  # of the branch's tokens in the rollout
    for number, (start, end) in enumerate(rollout.turn_spans):
        dropped, given = edits[number]
        tokens = np.concatenate([tokens[: len(tokens) - dropped], given, rollout.tokens[start:end]])
        places[start:end] = np.arange(len(tokens) - (end - start), len(tokens))
        if number + 1 == len(edits) or edits[number + 1][0]:
            own = learned[(first <= learned) & (learned < end)]
            if len(own):
                yield _Branch(tokens, places[own], own)
            first = end


def _unbranched(sample: TrainingSample) -> list[TrainingSample]:
    """A sample for each branch, in order. They share its key."""
    if not sample.rollout.episode:
        return [sample]
    indices = np.arange(len(sample.rollout.tokens))
    return [replace(sample, mask=np.isin(indices, branch.indices)) for branch in _branches(sample)]


def _prompts(samples: Sequence[TrainingSample]) -> list[np.ndarray]:
    return list({id(sample.prompt_tokens): sample.prompt_tokens for sample in samples}.values())
