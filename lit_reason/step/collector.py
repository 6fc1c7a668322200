"""From prompts to graded groups, for training and evaluation alike."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from lit_reason.grading.grader import Grader
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.grading.reply import Reading, read_reply
from lit_reason.model.policy import Policy
from lit_reason.records import Group, Prompt, Rollout
from lit_reason.sampling.sampler import Request, Sampler, Sampling
from lit_reason.seeds import derive_seed
from lit_reason.step.ranks import Ranks
from lit_reason.step.stages import Stages


class Collector:
    def __init__(self, encoder: PromptEncoder, sampler: Sampler, grader: Grader, ranks: Ranks, stages: Stages) -> None:
        self.encoder, self.sampler, self.grader, self.ranks, self.stages = encoder, sampler, grader, ranks, stages

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        with ExitStack() as stack:
            with self.stages("sync"):
                stack.enter_context(self.sampler.serving(policy))
            yield

    def collect(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        limit_for: Callable[[int], int],
        sampling: Sampling,
        lenient: bool = False,
    ) -> list[Group | None]:
        """Each prompt's group, on every rank. `limit_for` takes a prompt's length; where it gives 0 there is None."""

        def work(share: Sequence[Prompt]) -> list[Group | None]:
            requests = [self._request(prompt, group_size, limit_for) for prompt in share]
            fitting = [request for request in requests if request.limit]
            with self.stages("sample"):
                progress = functools.partial(self._progress, len(fitting) * group_size)
                sampled = iter(self.sampler.sample(fitting, sampling, progress))
            with self.stages("grade"):
                return [
                    self._grade(prompt, request.prompt_tokens, next(sampled), lenient) if request.limit else None
                    for prompt, request in zip(share, requests, strict=True)
                ]

        return self.ranks.map(work, prompts)

    def take_grader_failures(self) -> int:
        """The answers that met the grader's limits on all ranks since the last call."""
        failures, self.grader.failures = self.grader.failures, 0
        return sum(self.ranks.gather(failures))

    def _request(self, prompt: Prompt, group_size: int, limit_for: Callable[[int], int]) -> Request:
        tokens = np.array(self.encoder.encode([problem.question for problem in prompt.problems]), dtype=np.int32)
        seeds = tuple(derive_seed(prompt.seed, member) for member in range(group_size))
        return Request(tokens, seeds, limit_for(len(tokens)))

    def _progress(self, total: int, finished: int) -> None:
        self.ranks.cancel_if_signalled()
        self.stages.show(f"sample {finished}/{total}")

    def _grade(self, prompt: Prompt, prompt_tokens: np.ndarray, rollouts: list[Rollout], lenient: bool) -> Group:
        self.ranks.cancel_if_signalled()
        count = len(prompt.problems)
        texts = [self._decode(rollout.tokens[: len(rollout.tokens) - rollout.stopped]) for rollout in rollouts]
        readings = [
            read_reply(text, count, in_think=self.encoder.starts_in_think(rollout.stopped), lenient=lenient)
            for text, rollout in zip(texts, rollouts, strict=True)
        ]
        answers = [answer for reading in readings for answer in reading.answers]
        correct = self.grader.grade(answers, prompt.problems * len(rollouts))
        return Group(
            prompt=prompt,
            prompt_tokens=prompt_tokens,
            rollouts=tuple(rollouts),
            texts=tuple(map(_cut_at_segments, texts, readings)),
            answers=tuple(reading.answers for reading in readings),
            correct=np.array(correct, dtype=bool).reshape(-1, count),
            reached=np.array([[span is not None for span in reading.spans] for reading in readings]),
            spans=np.array(list(map(self._token_spans, rollouts, texts, readings))),
            lengths=np.array([len(rollout.tokens) for rollout in rollouts]),
            well_formed=np.array([r.stopped and read.well_formed for r, read in zip(rollouts, readings, strict=True)]),
        )

    def _decode(self, tokens: np.ndarray) -> str:
        return self.encoder.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)

    def _token_spans(self, rollout: Rollout, text: str, reading: Reading) -> list[tuple[int, int]]:
        """Map each segment's characters back to the sampled tokens. Encoding the text again could give other tokens."""
        tokens, counts = rollout.tokens, range(len(rollout.tokens))

        @functools.cache
        def edge(character: int) -> int:
            if character == len(text):  # the stop token goes with the last segment
                return len(tokens)
            # Not by length: the first byte of a character already decodes to a placeholder for it.
            before = text[:character]
            return bisect.bisect_left(counts, True, key=lambda count: self._decode(tokens[:count]).startswith(before))

        return [(edge(span[0]) if span[0] else 0, edge(span[1])) if span else (0, 0) for span in reading.spans]


def _cut_at_segments(text: str, reading: Reading) -> tuple[str, ...]:
    """A piece for each problem. Text in no segment stays with the piece before it, so the pieces join to the whole."""
    starts = [span[0] if span else len(text) for span in reading.spans[1:]]
    cuts = [0, *reversed(list(itertools.accumulate(reversed(starts), min))), len(text)]
    return tuple(text[start:end] for start, end in itertools.pairwise(cuts))
