"""Python gets what the command line has."""

from dataclasses import dataclass

import lightning as L
import pytest
import torch
from transformers import AutoModelForCausalLM

import lit_reason
from lit_reason import BudgetEnforcer, ProblemDataModule, ReasoningModule
from lit_reason.errors import UserError
from lit_reason.methods.prune import Prune
from lit_reason.rl.losses import Loss
from tests.guesser import fit, save_guesser, save_problems
from tests.runs.workshop import last
from tests.tiny import read_metrics


@pytest.mark.slow
def test_a_recipe_trains_in_python_as_on_the_command_line_and_is_compared_and_exported(tmp_path):
    model, train = save_guesser(tmp_path / "model", problems=1), save_problems(tmp_path / "train.jsonl", 40)
    fit(model, train, tmp_path / "cli", "--config=brevity", data__val="holdout", rollout__group_size=8)
    budget = BudgetEnforcer(12, 12)
    module = ReasoningModule.from_recipe("brevity", model, budget=budget, output=tmp_path / "python")
    trainer = L.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, ProblemDataModule(train=train, prompts_per_step=2))
    torch.testing.assert_close(module.state_dict(), last(tmp_path / "cli")["state_dict"], atol=0, rtol=0)

    assert lit_reason.compare(tmp_path / "python").as_dict()["verdict"] == lit_reason.compare(tmp_path / "cli").outcome
    exported = lit_reason.export(tmp_path / "cli", output=tmp_path / "export", dtype="float32")
    head = AutoModelForCausalLM.from_pretrained(exported.folder).lm_head.weight
    torch.testing.assert_close(head, module.state_dict()["lm_head.weight"])


def test_the_recommended_recipe_ends_after_its_one_step_in_any_trainer(tmp_path):
    model, train = save_guesser(tmp_path / "model", problems=1), save_problems(tmp_path / "train.jsonl", 8)
    own = {"methods": [Prune(problems=4)], "budget": BudgetEnforcer(12, 12), "output": tmp_path / "run"}
    trainer = L.Trainer(max_steps=5, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(ReasoningModule.from_recipe("recommended", model, **own), ProblemDataModule(train=train, val=None))
    assert [(row["step"], row["train/lr"]) for row in read_metrics(tmp_path / "run")] == [(1, 4e-4)]


def test_a_loaded_model_or_an_unknown_argument_gets_its_cure(tiny_llama):
    with pytest.raises(UserError, match=r"LlamaForCausalLM.*save_pretrained"):
        ReasoningModule(AutoModelForCausalLM.from_pretrained(tiny_llama))
    with pytest.raises(UserError, match="has no argument data"):
        ReasoningModule(tiny_llama, data=ProblemDataModule())


def test_a_loss_that_would_be_ignored_is_refused():
    @dataclass
    class Called(Loss):
        def __call__(self, *_):
            pass

    with pytest.raises(UserError, match="override per_token"):
        Called()
