"""`compress` sizes a run from the replies that it has measured."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.compression.hardware import fitting_settings
from lit_reason.compression.limit import measured_limit, require_few_cut
from lit_reason.errors import UserError
from lit_reason.evaluation.replay import Replay
from lit_reason.evaluation.suite import Suite
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.llm import LLM
from lit_reason.model.source import read_source
from lit_reason.preflight import fitting, memory
from lit_reason.records import Problem, Rollout
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.loops import is_looping
from lit_reason.sampling.sampler import Sampler
from lit_reason.settings import EvalProtocol, Limits, OptimSettings, PolicySettings
from lit_reason.tasks import NumberTask
from tests.tiny import byte_tokenizer, save_tiny_model

LOOPS = -1


class OfLengths(Sampler):
    """The reply to "Write N" has N tokens, and that to a negative N loops."""

    def __init__(self):
        self.sampled = 0

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        return [[self._rollout(request, seed) for seed in request.seeds] for request in requests]

    def _rollout(self, request, seed):
        length = int(byte_tokenizer().decode(request.prompt_tokens).split("Write ")[1].split()[0])
        tokens = np.arange(request.limit) % 9 if length < 0 else np.random.default_rng(seed).integers(90, size=length)
        self.sampled += len(tokens := tokens[: request.limit].astype(np.int32))
        return Rollout(tokens, np.zeros(len(tokens)), 0 <= length <= request.limit)


def study(folder, lengths, limit=32768):
    model = save_tiny_model(folder / "model", max_position_embeddings=20_000)
    llm = LLM.open(PolicySettings(str(model)), PromptFormat(), OfLengths(), Limits(limit))
    problems = [Problem(f"Write {length} #{n}", "1") for n, length in enumerate(lengths)]
    suite = Suite({"val": problems}, NumberTask(), {}, EvalProtocol(), 0)
    return llm, suite, Replay.of(llm, suite.protocol, folder / "rollouts")


@pytest.mark.parametrize(
    ("lengths", "limit", "sampled"),
    [
        ([100] * 10, 512, 1000),
        ([100] * 8 + [LOOPS] * 2, 512, 800 + 1024),  # more room would not help those
        ([100] * 5 + [700] * 5, 1536, 500 + 5 * 512 + 5 * 700),
        ([3000] * 2, 6144, 2 * (512 + 2048 + 3000)),
    ],
)
def test_the_limit_rises_until_the_replies_end(tmp_path, lengths, limit, sampled):
    llm, suite, replay = study(tmp_path, lengths)
    assert measured_limit(llm, suite, replay) == limit
    require_few_cut(llm.limited(tokens=limit), suite, replay)
    assert llm.sampler.sampled == sampled


def test_a_limit_that_cuts_many_of_the_starting_replies_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"50% .* cut off at 512 tokens.*raise --budget\.eval_tokens"):
        require_few_cut(*study(tmp_path, [100, 700], limit=512))


def test_a_loop_that_counts_up_is_still_a_loop():
    counting = [token for number in range(40) for token in (*range(20), 100 + number)]
    assert is_looping(counting) and not is_looping(np.random.default_rng(0).integers(50, size=900))


@pytest.mark.slow
def test_a_t4_gets_plain_lora_for_the_replies_that_were_measured(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    save_tiny_model(tmp_path)
    config = Qwen3Config(**sizes, num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=40960)
    config.save_pretrained(tmp_path)

    def run(tokens, gigabytes):
        budget = BudgetEnforcer("follow", tokens)
        parts = read_source(str(tmp_path)), PolicySettings(str(tmp_path), 16), OptimSettings(), BuiltinSampler(), budget
        return memory.Run(*parts, fitting.card(gigabytes, torch.float32, 1), False, False, 200, 24, 8, 64)

    assert "policy.nf4" not in fitting_settings(run(2048, 16), ())[0]
    assert fitting_settings(run(2048, 8), ())[0]["policy.nf4"]
    for too_large, fixed in [(run(32768, 16), ()), (run(2048, 8), ["policy.nf4"])]:
        with pytest.raises(UserError, match="does not fit by our estimate"):
            fitting_settings(too_large, fixed)
