"""Cutting an update into forward passes of a bounded number of tokens, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_reason.records import Group, MicroBatch, Rollout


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
    """Fill micro-batches in order, which keeps groups together. A sample over the limit goes alone."""
    shared = shared_prefix_length(_prompts(samples)) if samples else 0
    batches: list[list[TrainingSample]] = []
    used = 0
    for sample in samples:
        same_prompt = bool(batches) and batches[-1][-1].prompt_tokens is sample.prompt_tokens
        used += len(sample.rollout.tokens) + (0 if same_prompt else len(sample.prompt_tokens) - shared)
        if not batches or used > max_tokens:
            batches.append([])
            used = len(sample.prompt_tokens) + len(sample.rollout.tokens)
        batches[-1].append(sample)
    return batches


def deal(samples: Sequence[TrainingSample], max_tokens: int, rank: int, world_size: int) -> list[list[TrainingSample]]:
    """One rank's micro-batches. Filler gives every rank as many, because sharded ranks must step together."""
    batches = split(samples, max_tokens)
    return (batches + [[FILLER]] * (-len(batches) % world_size))[rank::world_size]


def pack(samples: Sequence[TrainingSample], device: torch.device) -> MicroBatch:
    sequences: list[np.ndarray] = []
    ancestors: list[tuple[int, ...]] = []
    places: list[np.ndarray] = []  # where each sequence lies in the row

    def extend(path: tuple[int, ...], tokens: np.ndarray) -> tuple[int, ...]:
        if not len(tokens):
            return path
        places.append(np.arange(len(tokens)) + (places[-1][-1] + 1 if places else 0))
        sequences.append(tokens)
        ancestors.append(path)
        return (*path, len(sequences) - 1)

    prompts = _prompts(samples)
    shared = shared_prefix_length(prompts)
    root = extend((), prompts[0][:shared])
    paths = {id(prompt): extend(root, prompt[shared:]) for prompt in prompts}
    logit_indices = []
    for sample in samples:
        # The prompt's last token predicts the first sampled one, and the last sampled one predicts nothing.
        path = extend(paths[id(sample.prompt_tokens)], sample.rollout.tokens[:-1])
        predicting = np.concatenate([places[index] for index in path])[len(sample.prompt_tokens) - 1 :]
        logit_indices.append(sample.learned(predicting))
    starts = [sum(len(sequences[ancestor]) for ancestor in path) for path in ancestors]

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device, torch.long)

    return MicroBatch(
        tokens=joined(sequences),
        positions=joined([start + np.arange(len(part)) for start, part in zip(starts, sequences, strict=True)]),
        sequence_lengths=tuple(map(len, sequences)),
        ancestors=tuple(ancestors),
        logit_indices=joined(logit_indices),
        targets=joined([sample.learned(sample.rollout.tokens) for sample in samples]),
        lengths=tuple(sample.length for sample in samples),
    )


def _prompts(samples: Sequence[TrainingSample]) -> list[np.ndarray]:
    return list({id(sample.prompt_tokens): sample.prompt_tokens for sample in samples}.values())
