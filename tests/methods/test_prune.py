"""Which passages go, under a starting model whose certainty is set by hand, and what is then learned."""

import re

import numpy as np
import pytest
from transformers import AutoTokenizer

from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.llm import LLM
from lit_reason.methods.passages import Passages
from lit_reason.records import Rollout
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.learner import Learner
from tests.runs.workshop import assert_same_outcome, fit, furnish
from tests.tiny import read_metrics

MARKS = ThinkingMarks.of(None)


def split(text):
    passages = Passages.of(text, MARKS)
    return [passages.passage(number) for number in range(len(passages.spans))]


@pytest.mark.parametrize(
    ("text", "passages"),
    [
        ("It costs 2.50 each. Why?\n\nSo 5", ["It costs 2.50 each. ", "Why?\n\n", "So 5"]),
        ("1. Add them.\n2. Halve it.", ["1. Add them.\n", "2. Halve it."]),
        ("<think>\nA. B.\n</think>\n\nC.", ["A. ", "B.", "C."]),
        ("<|channel|>analysis<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B.", ["A.", "B."]),
        ("Use:\n```python\nx = 1\ny = 2\n```\nDone.", ["Use:", "Done."]),
        ("先加。再减。", ["先加。", "再减。"]),
        ("", []),
    ],
)
def test_a_passage_is_a_sentence_outside_marks_and_code(text, passages):
    assert split(text) == passages
    assert Passages.of(text, MARKS).text == text


@pytest.mark.parametrize(
    ("deleted", "text"),
    [
        ([0], "<think>\nB.\n\nC.\n</think>\n\nD. E."),
        ([2], "<think>\nA. B.\n</think>\n\nD. E."),
        ([0, 1, 2, 4], "<think>\n\n</think>\n\nD."),
    ],
)
def test_the_spacing_around_the_marks_stays(deleted, text):
    passages = Passages.of("<think>\nA. B.\n\nC.\n</think>\n\nD. E.", MARKS)
    for number in deleted:
        passages = passages.without(number)
    assert passages.text == text


def test_a_long_reply_has_a_bounded_number_of_passages():
    assert split("Hm. " * 160) == ["Hm. " * 10] * 15 + ["Hm. " * 9 + "Hm."]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return furnish(tmp_path, max_position_embeddings=512)


def pruned(config, monkeypatch, replies):
    """The texts and weights that are learned, where the starting model is sure only of what it has read before."""
    tokenizer, learned = AutoTokenizer.from_pretrained("model"), []
    real_learn = Learner.learn
    (config.parent / "one.jsonl").write_text('{"question": "Add 2 and 3, and take 1 away.", "answer": "4"}')

    def sample(self, requests, sampling, progress):
        tokens = [np.array([*tokenizer.encode(reply), min(sampling.stop_ids)], np.int32) for reply in replies]
        return [[Rollout(each, np.zeros(len(each), np.float32), True) for each in tokens] for _ in requests]

    def certainty(self, samples, temperature, batch_tokens):
        def of(tokens):
            text = tokenizer.decode(tokens[:-1])
            return [0.0 if re.match(r"\d", text[n]) and text[n] in text[:n] else -3.0 for n in range(len(text))]

        return [np.array([*of(each.rollout.tokens), 0.0]) for each in samples]

    def learn(self, groups, budget):
        taught = [each for group in groups for each in group if each.teaches]
        learned.extend((tokenizer.decode(each.rollout.tokens[:-1]), each.advantage) for each in taught)
        return real_learn(self, groups, budget)

    monkeypatch.setattr(BuiltinSampler, "sample", sample)
    monkeypatch.setattr(LLM, "reference_logprobs", certainty)
    monkeypatch.setattr(Learner, "learn", learn)
    flags = ["--config=prune", "--task=number", "--data.train=one.jsonl", "--data.val=null", "--trainer.max_steps=1"]
    fit(config, "run", *flags, "--data.prompts_per_step=1", "--budget.tokens=200")
    return learned


WORDY = "Let me see. The sum is 5. Nice. From 5 we get 4. So it is 4. Thanks!"


@pytest.mark.parametrize(
    ("replies", "learned"),
    [
        ([WORDY, "It is 7."], [("The sum is 5. From 5 we get 4.", 1.0)]),
        (["Good. It is 4.", WORDY], [("It is 4.", 0.5), ("The sum is 5. From 5 we get 4.", 0.5)]),
        (["It is 7."] * 2, []),
    ],
)
def test_the_step_that_a_later_one_uses_stays_and_each_problem_weighs_the_same(config, monkeypatch, replies, learned):
    assert pruned(config, monkeypatch, replies) == learned


@pytest.mark.slow
def test_a_pruning_run_resumes_exactly(config):
    flags = ["--config=prune", "--config=lora", "--data.val=null", "--data.prompts_per_step=5", "--budget.tokens=24"]
    flags += ["--rollout.group_size=8"]
    rows = read_metrics(fit(config, "whole", *flags, trainer__max_steps=2))
    assert all(row["train/updates"] == 1 and "train/pruned_share" in row for row in rows)
    for steps in (1, 2):
        fit(config, "parts", *flags, ckpt_path="last", trainer__max_steps=steps)
    assert_same_outcome("parts", "whole")
