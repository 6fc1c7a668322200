"""A file of sums, and a sampler that answers them by rule, so that a test knows every figure beforehand."""

import re
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Sampler

SEGMENT = 50  # tokens of a problem's segment, with the byte tokenizer; the stop token is one more


def write_sums(path, count):
    path.write_text("question,answer\n" + "".join(f"What is {100 + n} + 7?,{107 + n}\n" for n in range(count)))
    return path


class SumSampler(Sampler):
    """Answers in the right format. The first `wrong` rollouts of each group are wrong, and a preamble is paid once."""

    sampled: ClassVar[list] = []  # the limit of each prompt, for every instance
    calls_left: ClassVar[int] = -1  # at 0 the user presses Ctrl-C

    def __init__(self, wrong: int = 0, preamble: int = 0):
        self.wrong, self.preamble = wrong, preamble

    @contextmanager
    def serving(self, policy):
        self.tokenizer = policy.source.tokenizer
        yield

    def sample(self, requests, sampling, progress):
        SumSampler.calls_left -= 1
        if SumSampler.calls_left == 0:
            raise KeyboardInterrupt
        self.sampled.extend(request.limit for request in requests)
        return [[self._rollout(request, member) for member in range(len(request.seeds))] for request in requests]

    def _rollout(self, request, member):
        numbers = re.findall(r"What is (\d+) \+ 7", self.tokenizer.decode(request.prompt_tokens.tolist()))
        text = "\n" * self.preamble
        for i, number in enumerate(numbers, 1):
            start, end = f"### Problem {i}\n", f"\nAnswer{i}: \\boxed{{{int(number) + 7 + (member < self.wrong)}}}\n"
            text += start + "." * (SEGMENT - len(start + end)) + end
        whole = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        tokens = np.array(whole[: request.limit], dtype=np.int32)
        return Rollout(tokens, np.full(len(tokens), -6, dtype=np.float32), len(whole) <= request.limit)


def sum_flags(model, data, wrong=0, preamble=0):
    sampler = ["--sampler=tests.runs.sums.SumSampler", f"--sampler.wrong={wrong}", f"--sampler.preamble={preamble}"]
    common = [f"--data.train={data}", "--prompt.instruction=Add.", "--trainer.accelerator=cpu", "--trainer.devices=1"]
    return [*([f"--policy.name={model}"] if model else []), *sampler, *common]
