"""The records that flow through a step. No field is filled in by a later stage.

Problem -> Prompt -> Rollout -> Group -> rewards -> MicroBatch -> StepReport
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    """One question with its gold answer. A multiple-choice question lists its options as `(A) ...` lines."""

    question: str
    gold: str
    difficulty: float | None = None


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
