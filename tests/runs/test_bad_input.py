"""A bad flag costs one line: no weights are loaded and no folder is left."""

import math

import pytest

from lit_reason.errors import UserError
from lit_reason.settings import EvalProtocol, OptimSettings, PolicySettings, RolloutSettings
from tests.tiny import lit_reason


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=bcrr", "neither a file nor a recipe"),
        ("--config=broken.yaml", "broken.yaml"),
        ("--optim.lrr=1", "optim.lrr"),
        ("--reward.alhpa=1", "alhpa"),
        ("--reward.alpha=-1", "--reward.alpha must be 0 or more"),
        ("--reward=no_such_module.Reward", "no_such_module"),
        ("--loss.average=mean", "rollout"),
        ("--rollout.group_size=1", "--rollout.group_size must be 2 or more"),
        ("--budget.tokens=5000", "context window of 2048"),
        ("--data.train=missing.jsonl", "missing.jsonl"),
        ("--policy.name=./empty", "cannot read the model"),
        ("--trainer.precision=bf16-true", "use bf16-mixed"),
        ("--trainer.accumulate_grad_batches=4", "--optim.micro_batch_tokens"),
        ("--ckpt_path=missing.ckpt", "no checkpoint"),
    ],
)
def test_a_bad_flag_is_refused_at_once(tiny_llama, tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.yaml").write_text("optim: [lr: 1\n")
    monkeypatch.setattr("lit_reason.model.loading.load_model", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(SystemExit, match="2"):
        lit_reason("fit", f"--policy.name={tiny_llama}", "--data.train=generated[:20]", flag)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert len(line) < 400
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.yaml", "empty"]


@pytest.mark.parametrize(
    ("group", "settings", "flag"),
    [
        (PolicySettings, {}, "--policy.name"),
        (PolicySettings, {"name": "model", "nf4": True}, "--policy.lora_rank"),
        (RolloutSettings, {"temperature": 0}, "--rollout.temperature"),
        (RolloutSettings, {"temperature": math.inf}, "--rollout.temperature"),
        (RolloutSettings, {"top_p": 90}, "--rollout.top_p"),
        (RolloutSettings, {"max_rounds": 0}, "--rollout.max_rounds"),
        (OptimSettings, {"lr": -1e-6}, "--optim.lr"),
        (OptimSettings, {"lr": math.inf}, "--optim.lr"),
        (OptimSettings, {"prompts_per_update": 0}, "--optim.prompts_per_update"),
        (EvalProtocol, {"samples": 0}, "--eval.samples"),
        (EvalProtocol, {"temperature": math.nan}, "--eval.temperature"),
    ],
)
def test_a_value_out_of_range_names_its_flag(group, settings, flag):
    with pytest.raises(UserError, match=flag):
        group(**settings)
