import shutil

import torch

from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.workflows import fit
from tests.tiny import lit_reason, read_metrics

SMALL = ["--data.train=generated[:4]", "--data.val=generated[:2]", "--budget.tokens=3", "--budget.eval_tokens=3"]


def test_a_checkpoint_on_another_base_is_pointed_out(tiny_llama, tmp_path, capsys):
    lit_reason("fit", "--config=lora", *SMALL, policy__name=tiny_llama, trainer__max_steps=1, output=tmp_path / "a")
    other, last = shutil.copytree(tiny_llama, tmp_path / "other"), tmp_path / "a/checkpoints/last.ckpt"
    lit_reason("validate", ckpt_path=last, output=tmp_path / "same")
    assert "was trained with" not in capsys.readouterr().err
    lit_reason("validate", ckpt_path=last, policy__name=other, output=tmp_path / "b")
    assert f"was trained with --policy.name={tiny_llama}" in capsys.readouterr().err


def test_a_model_that_is_only_evaluated_stays_in_the_compute_type(tiny_llama, tmp_path):
    flags = [*SMALL, f"--policy.name={tiny_llama}", "--trainer.precision=bf16-mixed"]
    lit_reason("fit", *flags, trainer__max_steps=1, output=tmp_path / "a")
    last = tmp_path / "a/checkpoints/last.ckpt"
    cli = ReasoningCLI(["validate", *flags, f"--ckpt_path={last}", f"--output={tmp_path / 'b'}"], "validate")
    module, trainer = fit.build(cli.settings, "validate")
    with fit.opened(module, trainer, "validate"):
        fit.run_loop(module, trainer, "validate")
    assert {parameter.dtype for parameter in module.policy.parameters()} == {torch.bfloat16}
    assert read_metrics(tmp_path / "b")[0]["step"] == 1
