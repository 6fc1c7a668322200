"""A resumed run equals an unbroken one, and a run that is stopped says why and loses nothing."""

import errno
import os
import shutil
import signal

import pytest
import torch
import yaml

from lit_reason.evaluation import evaluator
from lit_reason.model.scorer import Scorer
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import Updater
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import EvaluationWriter
from tests.runs.workshop import assert_same_outcome, fit, furnish, last
from tests.tiny import lit_reason, read_metrics

pytestmark = pytest.mark.slow

# Every kind of state. Six steps of three prompts of two go through the five problems several times.
STATEFUL = {
    "data__problems_per_prompt": 2,
    "budget__tokens": "auto",
    "budget__tighten": True,
    "budget__calibration_prompts": 2,
    "reward__alpha": 0.2,
    "pass_ratio__decay": 0.5,
    "loss__kl": 0.1,
    "optim__warmup_steps": 5,
    "optim__prompts_per_update": 2,
    "trainer__val_check_interval": 3,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="module")
def unbroken(config):
    return fit(config, config.parent / "unbroken")


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def before_call(monkeypatch, owner, name, call, action):
    """Do something once, just before a method's nth call."""
    method, calls = getattr(owner, name), []

    def patched(*arguments, **named):
        calls.append(name)
        if len(calls) == call:
            action(*arguments)
        return method(*arguments, **named)

    monkeypatch.setattr(owner, name, patched)


def raising(error):
    def action(*_):
        raise error

    return action


def status_of(work, *arguments, **named):
    with pytest.raises(SystemExit) as stop:
        work(*arguments, **named)
    return stop.value.code


def saved_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    "flags",
    [[], ["--config=qlora", "--optim.eight_bit=true", "--policy.lora_rank=128", "--rollout.dynamic_sampling=true"]],
    ids=["full", "qlora with 8-bit AdamW"],
)
def test_six_steps_equal_three_and_three(config, tmp_path, flags):
    whole = fit(config, tmp_path / "whole", *flags, **STATEFUL, trainer__max_steps=6)
    halves = fit(config, tmp_path / "halves", *flags, **STATEFUL, trainer__max_steps=3)
    lit_reason("fit", ckpt_path=halves / "checkpoints/last.ckpt", trainer__max_steps=6)

    assert_same_outcome(halves, whole)
    rows = read_metrics(halves)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in rows if "val/accuracy" in row] == [0, 3, 6]
    assert [row["train/lr"] for row in rows[1:]] == pytest.approx([0.0006, 0.0012, 0.0018, 0.0024, 0.003, 0.003])
    assert all(row["train/updates"] for row in rows[1:])
    assert rows[4]["train/kl"] > 1e-4, "the reference must still be step 0's"
    assert last(halves)["callbacks"]["BudgetEnforcer"]
    if flags:
        assert any(state["state1"].dtype == torch.uint8 for state in last(halves)["optimizer"].values())
        assert all(".lora_" in name for name in last(halves)["state_dict"])


def test_flags_win_over_the_checkpoint_and_the_rest_is_inherited(copied):
    lit_reason("fit", output=copied, ckpt_path="last", trainer__max_steps=3, optim__lr=0, budget__tokens=5)

    row = read_metrics(copied)[-1]
    assert (row["step"], row["train/lr"], row["budget/tokens"], row["train/groups_sampled"]) == (3, 0, 5, 3)
    assert saved_config(copied)["budget"]["tokens"] == 5
    assert saved_config(copied)["ckpt_path"] is None


def test_a_requeued_command_starts_afresh_and_then_has_nothing_left_to_do(config, unbroken, tmp_path, capsys):
    for _ in range(2):
        run = fit(config, tmp_path / "run", "--trainer.callbacks+=lightning.pytorch.Callback", ckpt_path="last")
        assert_same_outcome(run, unbroken)
    assert "raise --trainer.max_steps" in capsys.readouterr().err
    assert len(saved_config(run)["trainer"]["callbacks"]) == 1
    assert list(tmp_path.iterdir()) == [run]


def test_a_new_run_or_a_branch_leaves_the_old_one_alone(config, copied):
    before = {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}
    fit(config, copied, trainer__max_steps=1, data__val="null")
    lit_reason("fit", output=copied, ckpt_path="best", trainer__max_steps=3)

    assert {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()} == before
    assert [row["step"] for row in read_metrics(copied.with_name("run-2"))] == [1]
    assert [row["step"] for row in read_metrics(copied.with_name("run-3"))] == [3]
    assert (copied.with_name("run-3") / "checkpoints/best.ckpt").is_file()


@pytest.mark.parametrize(
    ("number", "owner", "method", "call", "saved_step"),
    [
        (signal.SIGTERM, BuiltinSampler, "stream", 1, 0),
        (signal.SIGINT, BuiltinSampler, "sample", 2, 1),
        (signal.SIGTERM, Learner, "_backward", 1, 1),
        (signal.SIGUSR1, BuiltinSampler, "stream", 2, 2),
    ],
    ids=["first validation", "sampling", "learning", "last validation"],
)
def test_a_signal_saves_and_exits(config, unbroken, tmp_path, monkeypatch, number, owner, method, call, saved_step):
    before_call(monkeypatch, owner, method, call, lambda *_: os.kill(os.getpid(), number))
    handler = signal.getsignal(number)

    assert status_of(fit, config, tmp_path) == 128 + number
    assert last(tmp_path)["global_step"] == saved_step
    assert signal.getsignal(number) == handler
    assert_same_outcome(fit(config, tmp_path, ckpt_path="last"), unbroken)


def test_an_interrupted_validation_is_made_anew_under_new_flags(config, tmp_path, monkeypatch):
    before_call(monkeypatch, BuiltinSampler, "stream", 1, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    status_of(fit, config, tmp_path)
    fit(config, tmp_path, ckpt_path="last", budget__eval_tokens=1, trainer__max_steps=0)
    assert read_metrics(tmp_path)[0]["val/tokens_per_problem"] == 1


def test_a_non_finite_gradient_is_skipped_and_counted(copied, monkeypatch):
    def spoil(updater):
        updater.module.trainer.optimizers[0].param_groups[0]["params"][0].grad[0, 0] = torch.inf

    before = last(copied)
    before_call(monkeypatch, Updater, "update", 1, spoil)
    lit_reason("fit", output=copied, ckpt_path="last", trainer__max_steps=3, data__val="null")

    row = read_metrics(copied)[-1]
    assert (row["step"], row["train/updates"], row["train/non_finite_updates"]) == (3, 0, 1)
    for key in ("state_dict", "optimizer"):
        torch.testing.assert_close(last(copied)[key], before[key], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("owner", "method", "flag"),
    [(BuiltinSampler, "sample", "--sampler.kv_gib"), (Scorer, "forward", "--optim.micro_batch_tokens")],
)
def test_out_of_memory_names_a_flag_and_the_job_can_be_requeued(
    config, unbroken, tmp_path, monkeypatch, capsys, owner, method, flag
):
    before_call(monkeypatch, owner, method, 1, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert status_of(fit, config, tmp_path, budget__eval_tokens=7) == 2
    assert flag in capsys.readouterr().err.splitlines()[-1]
    assert_same_outcome(fit(config, tmp_path, ckpt_path="last"), unbroken)


def test_a_full_disk_leaves_the_previous_checkpoint_whole(copied, monkeypatch, capsys):
    path, full = copied / "checkpoints/last.ckpt", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        before_call(patch, torch, "save", 1, raising(full))
        assert status_of(lit_reason, "fit", ckpt_path=path, trainer__max_steps=3) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert path.read_bytes() == before

    before_call(monkeypatch, EvaluationWriter, "add", 1, raising(full))
    assert status_of(lit_reason, "fit", ckpt_path=path, trainer__max_steps=3) == 2
    assert "make room" in capsys.readouterr().err
    assert [row["step"] for row in read_metrics(copied)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--policy.lora_rank=2", "use the --policy flags of its own run"),
        ("--optim.eight_bit=true", "--optim.eight_bit"),
    ],
)
def test_a_resume_that_cannot_work_is_refused(copied, capsys, flag, message):
    config = (copied / "config.yaml").read_text()
    assert status_of(lit_reason, "fit", flag, output=copied, ckpt_path="last", trainer__max_steps=3) == 2
    assert message in capsys.readouterr().err
    assert (copied / "config.yaml").read_text() == config


def test_a_truncated_checkpoint_is_named_and_not_started_over(config, copied, capsys):
    os.truncate(copied / "checkpoints/last.ckpt", 5000)
    assert status_of(fit, config, copied, ckpt_path="last") == 2
    assert "last.ckpt is truncated" in capsys.readouterr().err
    assert len(read_metrics(copied)) == 3


@pytest.mark.parametrize(("rule", "step"), [("accuracy", 1), ("tokens", 2)])
def test_the_best_checkpoint_survives_a_resume(config, tmp_path, monkeypatch, rule, step):
    # Step 1 is the most accurate, step 2 the shortest above the floor, and step 3 the shortest of all.
    scores = [(0.5, 100), (0.9, 90), (0.6, 50), (0.3, 10), (0.7, 60)]

    def scripted(evaluation):
        return dict(zip(("accuracy", "tokens_per_problem"), scores[evaluation.settings.step], strict=True))

    monkeypatch.setattr(evaluator, "headline", scripted)
    fit(config, tmp_path, checkpoint__best=rule, objective__accuracy_floor=0.55, trainer__val_check_interval=1)
    lit_reason("fit", output=tmp_path, ckpt_path="last", trainer__max_steps=4)

    assert read_checkpoint(tmp_path / "checkpoints/best.ckpt")["global_step"] == step
    assert last(tmp_path)["global_step"] == 4
