"""SFT, self-distillation and methods in turn, against plain transformers."""

import json

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_reason.methods.method import Method, method_at
from lit_reason.methods.self_distill import SelfDistill
from lit_reason.step.learner import Learner
from tests.runs.workshop import assert_same_outcome, fit, furnish, last
from tests.tiny import lit_reason, read_metrics

RIGHT = {"3 - 1?": "So.\nAnswer 1: \\boxed{2}", "4 - 3?": "\nAnswer 1: \\boxed{1}"}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [*RIGHT.items(), ("5 - 3?", "Answer 1: \\boxed{9}"), ("8 - 7?", "Answer 1: \\boxed{1}")]  # wrong; held out
    text = "".join(json.dumps({"question": question, "response": reply}) + "\n" for question, reply in rows)
    (tmp_path / "replies.jsonl").write_text(text)
    return furnish(tmp_path)


@pytest.fixture
def learned(monkeypatch):
    """The samples of each step."""
    steps, learn = [], Learner.learn

    def watched(self, groups, budget):
        steps.append([sample for group in groups for sample in group])
        return learn(self, groups, budget)

    monkeypatch.setattr(Learner, "learn", watched)
    return steps


def logprobs(model, prompt, tokens):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), list(tokens)]


def test_each_step_belongs_to_one_method():
    methods = [Method(steps=2), Method(steps=1), Method(steps=5)]
    found = [method_at(methods, step) for step in (0, 1, 2, 3, 20)]
    assert found == [(methods[0], 0), (methods[0], 1), (methods[1], 0), (methods[2], 0), (methods[2], 17)]


@pytest.mark.slow
def test_sft_takes_the_cross_entropy_of_the_right_replies_to_training_problems(config, learned):
    flags = ["--config=sft", "--methods.replies=replies.jsonl", "--trainer.max_steps=1", "--optim.max_grad_norm=1e9"]
    [_, row] = read_metrics(fit(config, "run", *flags))
    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    prompts = {tokenizer.decode(each.prompt_tokens): each.prompt_tokens for each in learned[0]}
    assert len(prompts) == 3 and not any("8 - 7?" in text for text in prompts)
    losses = [
        -logprobs(model, tokens, [*tokenizer.encode(reply), tokenizer.eos_token_id])
        for question, reply in RIGHT.items()
        for text, tokens in prompts.items()
        if question in text
    ]
    (loss := torch.cat(losses).mean()).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert "train/sampler_gap" not in row


@pytest.mark.slow
def test_sft_learns_from_the_rollouts_of_an_evaluation(config, learned):
    lit_reason("validate", config=config, data__val="train.jsonl", eval__samples=8, output="stored")
    fit(
        config, "run", "--config=sft", "--methods.replies=stored", "--trainer.max_steps=1", "--data.prompts_per_step=99"
    )
    rows = list(map(json.loads, open("stored/eval/step-000000/train.jsonl")))  # noqa: PTH123, SIM115
    tokenizer = AutoTokenizer.from_pretrained("model")
    taught = {tokenizer.decode(each.rollout.tokens[:-1]) for each in learned[0] if each.teaches}
    right = {row["response"] for row in rows if row["correct"] and not row["truncated"]}
    # The tiny model's random bytes are not all text.
    assert {text for text in taught if text.isascii()} == {text for text in right if text.isascii()} and right


@pytest.mark.slow
@pytest.mark.parametrize("right_only", [False, True])
def test_a_token_is_favoured_by_how_much_likelier_the_brief_starting_model_finds_it(config, learned, right_only):
    flags = ["--config=self_distill", f"--methods.right_only={right_only}", "--trainer.max_steps=2", "--data.val=null"]
    rows = read_metrics(fit(config, "run", *flags, "--rollout.group_size=4", "--config=lora"))
    tokenizer, start = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    taught = [each for each in learned[1] if each.teaches]  # the policy has moved by then, and the teacher has not
    assert len(taught) == round(len(learned[1]) * (rows[1]["train/accuracy"] if right_only else 1)) > 0
    for sample in taught:
        brief = f"\n\n{SelfDistill.brief_text}<|end|>".join(tokenizer.decode(sample.prompt_tokens).rsplit("<|end|>", 1))
        teacher = logprobs(start, tokenizer.encode(brief), sample.rollout.tokens).detach().numpy()
        assert sample.advantage == pytest.approx(teacher - sample.rollout.logprobs, abs=1e-4)
    assert rows[1]["train/teacher_kl"] == pytest.approx(-np.concatenate([each.advantage for each in taught]).mean())


@pytest.mark.slow
def test_methods_take_turns_and_a_run_resumes_in_any_of_them(config, tmp_path):
    methods = [
        {"class_path": "lit_reason.methods.sft.SFT", "init_args": {"steps": 2, "lr": 0.01, "replies": "replies.jsonl"}},
        {"class_path": "lit_reason.methods.self_distill.SelfDistill", "init_args": {"steps": 2, "right_only": False}},
        {"class_path": "lit_reason.methods.rl.RL", "init_args": {"lr": 0.002}},
    ]
    (tmp_path / "turns.yaml").write_text(yaml.safe_dump({"methods": methods, "data": {"val": None}}))
    rows = read_metrics(fit(config, "whole", "--config=turns.yaml", trainer__max_steps=6))
    assert [row["train/lr"] for row in rows] == [0.01, 0.01, 0.003, 0.003, 0.002, 0.002]
    assert ["train/teacher_kl" in row for row in rows] == [False, False, True, True, False, False]
    assert ["train/reward" in row for row in rows] == [False] * 4 + [True] * 2
    for steps in (1, 3, 4, 5, 6):
        fit(config, "parts", "--config=turns.yaml", ckpt_path="last", trainer__max_steps=steps)
    assert_same_outcome("parts", "whole")
    assert last("parts")["global_step"] == 6
