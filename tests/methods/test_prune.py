"""Which sentences go, and what is then learned."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.methods.sentences import Sentences
from lit_reason.methods.waste import filler_words, select
from lit_reason.records import Problem, Rollout
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.learner import Learner
from tests.runs.workshop import fit, furnish
from tests.tiny import read_metrics

MARKS = ThinkingMarks.of(None)


@pytest.mark.parametrize(
    ("reply", "texts"),
    [
        ("Mrs. Lee pays 2.50 each. Why?\n\nSo 5", ["Mrs. Lee pays 2.50 each. ", "Why?\n\n", "So 5"]),
        ("1. Add them.\nStep 2: Halve it.", ["Add them.\n", "Halve it."]),
        ("<think>\nA. B.\n</think>\n\nC.", ["A. ", "B.", "C."]),
        ("<|channel|>analysis<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B.", ["A.", "B."]),
        ("Use:\n```python\nx = 1\ny = 2\n```\nDone.", ["Use:", "Done."]),
        ('<think>A. B.</think>\n<tool_call>\n{"name": "f"}\n</tool_call>', ["A. ", "B."]),
        ("### Problem 1\nA. B.", ["A. ", "B."]),
        ("先加。再减。", ["先加。", "再减。"]),
        ("", []),
    ],
)
def test_sentences_lie_outside_marks_and_code(reply, texts):
    assert list(Sentences.of(reply, MARKS).texts) == texts


@pytest.mark.parametrize(
    ("kept", "text"),
    [
        ([1, 2, 3, 4], "<think>\nB.\n\nC.\n</think>\n\nD. E."),
        ([0, 1, 3, 4], "<think>\nA. B.\n</think>\n\nD. E."),
        ([3], "<think>\n\n</think>\n\nD."),
    ],
)
def test_the_spacing_around_the_marks_stays(kept, text):
    assert Sentences.of("<think>\nA. B.\n\nC.\n</think>\n\nD. E.", MARKS).only(kept) == text


def test_filler_is_what_the_model_brings_to_several_problems():
    replies = [("Ann's jars?", "So Ann needs jars."), ("Ann's jars?", "She needs lids."), ("Ann's cups?", "So Ann has")]
    assert filler_words((Problem(question, "1"), reply) for question, reply in replies) == {"so"}


@pytest.mark.parametrize(
    ("gold", "sentences", "choices", "results"),
    [
        ("7", ["Ann has jars.", "So 6 + 4 = 10.", "So 10 jars.", "10 - 3 = 7.", "Check: 7 + 3 = 10."], [[1, 3]], 2),
        ("10", ["Ann has 6.", "So Ann has 6.", "Ann sells 3.", "6 + 4 = 10."], [[0, 3]], 1),  # a fact that is used
        ("7", ["6 + 4 = 10.", "10 - 3 = 7.", "Is it 8?", r"\boxed{7}"], [[0, 1], [0, 1, 3]], 2),
        ("7", ["Try 11.", "Try 12.", "Try 11.", "It is 7."], [[0, 1, 3]], 3),  # a failed try is work too
        ("3", ["Ann sells 3.", "So 6 - 3 = 3.", "So 3."], [[0, 1], [0, 1, 2]], 1),  # the question holds the answer
        ("7", ["So 6 - 3 = 3.", "So 3 + 4 = 7."], [[0, 1]], 2),  # a step with no new number
        ("1000", ["It is 1,000.", "Thanks."], [[0]], 1),
        ("yes", ["So yes?", "Glass breaks.", "Nice day.", "Glass, so yes."], [[0, 1, 3]], 0),
        ("7", [], [], 0),
    ],
)
def test_working_stays_and_what_follows_the_answer_goes(gold, sentences, choices, results):
    assert select(sentences, Problem("Ann has 6 jars, buys 4 and sells 3.", gold), {"so"}) == (choices, results)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return furnish(tmp_path, max_position_embeddings=512)


WORDY = "Let me see. The sum is 5. Nice. From 5 we get 4. So \\boxed{4}. Thanks!"


@pytest.mark.parametrize(
    ("task", "replies", "learned"),
    [
        ("number", [WORDY, "It is 7."], ["The sum is 5. From 5 we get 4."] * 3),
        ("math", [WORDY, "Good. \\boxed{4}"], ["The sum is 5. From 5 we get 4. So \\boxed{4}."] * 3 + ["\\boxed{4}"]),
        ("math", ["So \\boxed{2\n+2}", "No."], ["So \\boxed{2\n+2}"]),  # no shorter form is right
        ("number", ["It is 7."] * 2, []),
    ],
)
def test_the_shortest_right_form_is_learned_and_thrice_if_it_has_steps(config, monkeypatch, task, replies, learned):
    tokenizer, taught, real_learn = AutoTokenizer.from_pretrained("model"), [], Learner.learn
    (config.parent / "one.jsonl").write_text('{"question": "Add 2 and 3, and take 1 away.", "answer": "4"}')

    def sample(self, requests, sampling, progress):
        tokens = [np.array([*tokenizer.encode(reply), min(sampling.stop_ids)], np.int32) for reply in replies]
        return [[Rollout(each, np.zeros(len(each), np.float32), True) for each in tokens] for _ in requests]

    def learn(self, groups, budget):
        taught.extend(tokenizer.decode(each.rollout.tokens[:-1]) for group in groups for each in group if each.teaches)
        return real_learn(self, groups, budget)

    monkeypatch.setattr(BuiltinSampler, "sample", sample)
    monkeypatch.setattr(Learner, "learn", learn)
    flags = ["--config=prune", f"--task={task}", "--data.train=one.jsonl", "--data.val=null", "--budget.tokens=200"]
    run = fit(config, "run", *flags, "--data.prompts_per_step=1", "--optim.prompts_per_update=1")
    assert sorted(taught) == learned
    assert [row["train/updates"] for row in read_metrics(run)] == [len(learned)]
