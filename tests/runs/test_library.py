"""The module, the data and the callbacks under a user's own Trainer."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_reason import (
    BudgetEnforcer,
    OptimSettings,
    PolicySettings,
    ProblemDataModule,
    ReasoningModule,
    RolloutSettings,
    Source,
)
from lit_reason.analysis.comparison import compare
from lit_reason.analysis.runs import read_metrics
from lit_reason.errors import UserError
from lit_reason.grading.grader import Grader
from lit_reason.rl.advantages import Advantage
from lit_reason.rl.filters import GroupFilter
from lit_reason.rl.losses import Loss
from lit_reason.rl.rewards import Reward
from lit_reason.rl.terms import Term
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation, read_first_and_last
from tests.runs.sorter import mail, save_sorter
from tests.tiny import lit_reason

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sorter(tmp_path_factory):
    return save_sorter(tmp_path_factory.mktemp("sorter"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_right(completions, label, **_):
    return [float(reply[-1]["content"].strip() == gold) for reply, gold in zip(completions, label, strict=True)]


def trainer_for(steps=2, callbacks=(), **flags):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    callbacks = [BudgetEnforcer(tokens=8, eval_tokens=8), *callbacks]
    return L.Trainer(max_steps=steps, callbacks=callbacks, enable_model_summary=False, **quiet | flags)


def data_for(**flags):
    return ProblemDataModule(train=mail(12), val=mail(20, first=50), prompts_per_step=4, **flags)


def module_for(sorter, kind=ReasoningModule, **parts):
    L.seed_everything(0, verbose=False)
    return kind(sorter, **{"task": is_right, "optim": OptimSettings(lr=0.02)} | parts)


@pytest.mark.slow
def test_the_example_of_the_design(sorter):
    model = ReasoningModule(str(sorter), task=is_right, lora_rank=16, optim=OptimSettings(lr=0.01))
    data = ProblemDataModule(train=datasets.Dataset.from_list(mail(12)), val=mail(20, 50), prompts_per_step=8)
    trainer = L.Trainer(max_steps=4, callbacks=[BudgetEnforcer(tokens=8, eval_tokens=8)], accelerator="cpu")
    trainer.fit(model, data)
    (result,) = trainer.validate(model, data)
    trainer.save_checkpoint("mine.ckpt")

    fitted = read_metrics(Path("runs/fit"))
    assert result["val/accuracy"] == fitted["val/accuracy"][4] > fitted["val/accuracy"][0]
    assert result["val/tokens_per_problem"] == fitted["val/tokens_per_problem"][4]
    loaded = ReasoningModule.load_from_checkpoint("mine.ckpt")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert L.Trainer(logger=False, accelerator="cpu").validate(loaded, data, verbose=False) == [result]
    lit_reason("export", "mine.ckpt", dtype="float32", output="model")
    assert Path("model/model.safetensors").is_file()
    Path("val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in mail(20, 50)))
    lit_reason("validate", ckpt_path="mine.ckpt", data__val="val.jsonl", output="again")
    assert read_metrics(Path("again"))["val/accuracy"] == {4: result["val/accuracy"]}


def test_the_users_logger_and_callbacks_see_everything(sorter):
    class Watcher(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            norms.append(sum(p.grad.square().sum() for p in optimizer.param_groups[0]["params"]).sqrt().item())

        def on_train_batch_end(self, trainer, *_):
            rewards.append(trainer.callback_metrics["train/reward"].item())

    norms, rewards, best = [], [], ModelCheckpoint("best", monitor="val/accuracy", mode="max")
    flags = {"logger": CSVLogger("logs", version=0), "enable_checkpointing": True, "val_check_interval": 1}
    trainer = trainer_for(2, [Watcher(), best, EarlyStopping("val/accuracy", mode="max")], **flags)
    trainer.fit(module_for(sorter, optim=OptimSettings(lr=0.002, prompts_per_update=2)), data_for())

    logged = read_metrics(Path("runs/fit"))
    by_step = np.split(np.array(norms), [int(logged["train/updates"][1])])
    assert len(norms) == sum(logged["train/updates"].values()) > 2
    assert [step.mean() for step in by_step] == pytest.approx(list(logged["train/grad_norm"].values()), rel=1e-4)
    assert rewards == pytest.approx(list(logged["train/reward"].values()))
    assert "train/reward" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()
    assert ReasoningModule.load_from_checkpoint(best.best_model_path).task.name.endswith("is_right")


class OwnOptimiser(ReasoningModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.policy.trained_parameters().values(), lr=0.08, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.slow
def test_an_own_optimiser_and_scheduler_are_used_and_resume_exactly(sorter):
    trainer_for(3).fit(whole := module_for(sorter, OwnOptimiser), data_for())
    assert read_metrics(whole.run.path)["train/lr"] == {1: 0.08, 2: 0.04, 3: 0.02}
    (first := trainer_for(1)).fit(module_for(sorter, OwnOptimiser), data_for())
    first.save_checkpoint("one.ckpt")
    trainer_for(3).fit(resumed := module_for(sorter, OwnOptimiser), data_for(), ckpt_path="one.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_validating_first_changes_nothing_and_no_result_is_reused(sorter):
    trainer_for().fit(plain := module_for(sorter, loss=Loss(kl=0.1)), data_for())
    model, data = module_for(sorter, loss=Loss(kl=0.1)), data_for()
    before = (trainer := trainer_for()).validate(model, data, verbose=False)
    trainer.fit(model, data)
    assert list(read_metrics(model.run.path)["val/accuracy"]) == [0, 2]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert trainer_for().validate(model, data, verbose=False)[0]["val/accuracy"] > before[0]["val/accuracy"]


@dataclass
class NoMusing(Term):
    def __call__(self, group, ema, budget):
        return [-"".join(texts).count("hm") for texts in group.texts]


class AnyRight(GroupFilter):
    def __call__(self, group):
        return group.correct.any()


class OnlyRight(Advantage):
    def __call__(self, rewards, groups, divide_by_std):
        return [group.correct.mean(1) for group in groups]


class CrossEntropy(Loss):
    def per_token(self, inputs):
        return {"loss": -inputs.advantage * inputs.new, "surprise": -inputs.new}


def test_a_new_method_is_a_few_small_parts(sorter):
    parts = {"reward": Reward(terms=[NoMusing(0.5)]), "filter": AnyRight(), "advantage": OnlyRight()}
    model = module_for(sorter, loss=CrossEntropy(), rollout=RolloutSettings(dynamic_sampling=True), **parts)
    (trainer := trainer_for(3)).fit(model, data_for())
    logged = read_metrics(model.run.path)
    assert logged["reward/no_musing"][1] < 0 < logged["train/surprise"][1]
    assert logged["val/accuracy"][3] > logged["val/accuracy"][0]
    trainer.save_checkpoint("mine.ckpt")
    loaded = ReasoningModule.load_from_checkpoint("mine.ckpt")
    assert (loaded.config.reward.terms, type(loaded.config.advantage)) == ([NoMusing(0.5)], OnlyRight)


class Mail(ProblemDataModule):
    def __init__(self):
        exact = [Source(mail(count, first), task="exact") for count, first in ((12, 0), (4, 50))]
        super().__init__(train=exact[0], val=exact[1], prompts_per_step=2, answer_column="label")


class ShortBudget(BudgetEnforcer):
    def __init__(self, limit=8):
        super().__init__(limit, limit)
        self.limit = limit


class Polite(Reward):
    def __init__(self, bonus: float = 0.0, **others):
        super().__init__(format_weight=0.0, **others)
        self.bonus = bonus


def test_a_checkpoint_describes_its_training_whatever_was_subclassed_or_validated_since(sorter):
    model = ReasoningModule(PolicySettings(sorter), reward=Polite(0.5, wrong=-1.0))
    trainer = L.Trainer(max_steps=1, callbacks=[ShortBudget()], logger=False, accelerator="cpu")
    trainer.fit(model, Mail())
    trainer.validate(model, ProblemDataModule(val=Source(mail(2), task="exact"), answer_column="label"))
    trainer.save_checkpoint("mine.ckpt")
    stored, loaded = read_checkpoint(Path("mine.ckpt")), ReasoningModule.load_from_checkpoint("mine.ckpt")
    assert (stored["task"]["name"], stored["place"]) == ("exact", 2)
    config = loaded.config
    assert (config.task.name, config.budget.tokens, config.reward.wrong, config.reward.bonus) == ("math", 8, -1, 0.5)
    trainer_for(1).fit(loaded, Mail())
    trainer_for().validate(loaded, Mail())
    assert read_evaluation(loaded.run.path).settings.checkpoint is None


class Counting(Grader):
    def __init__(self, digits=3):
        super().__init__()
        self._tolerance, self.calls = 10.0**-digits, []


def test_what_changes_while_a_run_goes_on_is_no_change_of_its_scoring(sorter):
    class Meddler(L.Callback):
        def on_train_batch_end(self, *_):
            Path("mine.py").write_text("def other():\n    pass\n" + code)
            grader.calls.append(1)

    code, grader = "def score(completions, pay, **_):\n    return [pay] * len(completions)\n", Counting()
    Path("mine.py").write_text(code)
    score = runpy.run_path("mine.py")["score"]
    trainer_for(1, [Meddler()]).fit(module_for(sorter, task=partial(score, pay=1), grader=grader), data_for())
    first, last = (each.settings.made_by for each in read_first_and_last("runs/fit"))
    assert first == last and first["task's code"]
    Path("mine.py").write_text(code)
    trainer_for().validate(module_for(sorter, task=partial(score, pay=0)), data_for())
    assert read_evaluation("runs/validate").settings.made_by["task's code"] != first["task's code"]
    trainer_for().validate(module_for(sorter), ProblemDataModule(val=mail(20, 50)))
    trainer_for().validate(module_for(sorter), ProblemDataModule(val=[row | {"x": 1} for row in mail(20, 50)]))
    assert (
        "no column that your task reads"
        in compare(*map(read_evaluation, Path("runs").glob("validate-*")), 0.02).notes[-1]
    )


class NoCallbacks(ReasoningModule):
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (NoCallbacks, {}, "StepClock.* must be among the callbacks"),
        (ReasoningModule, {"steps": -1, "max_epochs": 1}, "set max_steps"),
        (ReasoningModule, {"precision": "bf16-true"}, "bf16-mixed"),
        (ReasoningModule, {"limit_val_batches": 0.5}, "cannot stop after some batches"),
        (ReasoningModule, {"limit_val_batches": 1}, "cannot stop after some batches"),
    ],
)
def test_a_trainer_that_cannot_work_is_refused_before_anything_is_loaded_or_written(sorter, kind, flags, message):
    with pytest.raises(UserError, match=message):
        trainer_for(**flags).fit(model := module_for(sorter, kind), data_for())
    assert not hasattr(model, "policy")
    assert not list(Path().iterdir())


IMPORTING = """
import csv, gc, logging, os, signal, sys, warnings
import datasets, jsonargparse, lightning, peft, torch, transformers
import lightning.pytorch.cli, peft.tuners.lora, torch.distributed.fsdp

def state():
    loggers = [(each.level, each.handlers[:]) for each in map(logging.getLogger, ("", "lit_reason", "lightning"))]
    return [loggers, dict(os.environ), sys.path[:], gc.get_threshold(), csv.field_size_limit(), warnings.filters[:],
            list(map(signal.getsignal, (2, 14, 15))), torch.get_rng_state().tolist(), torch.get_num_threads(),
            list(transformers.AttentionInterface())]

before = state()
from lit_reason import *
assert state() == before, [(old, new) for old, new in zip(before, state()) if old != new]
"""


@pytest.mark.slow
def test_the_manual_runs_as_a_script_with_no_main_guard_and_importing_changes_nothing(sorter):
    page = (ROOT / "docs/python.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("Qwen/Qwen3-1.7B", str(sorter))
    code = re.sub(r"(max_steps|tokens)=\d+", lambda found: f"{found[1]}={2 if found[1] == 'max_steps' else 8}", code)
    Path("train.py").write_text(f"{IMPORTING}\nopen('ran', 'a').write('once')\n{code}")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    lit_reason("export", "mine.ckpt", output="model")
    assert "__main__.is_right" in Path("model/lit_reason.yaml").read_text()
    assert Path("ran").read_text() == "once"
