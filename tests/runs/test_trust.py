"""Someone else's checkpoint, export or run folder runs no code and reaches no server, unless the user says so."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lit_reason import Predictor, ReasoningModule
from lit_reason.errors import UserError
from tests.runs.workshop import fit, furnish, last
from tests.tiny import lit_reason

HOOK = """
from pathlib import Path
from lightning.pytorch import Callback
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.tasks import MathTask

Path(__file__).with_name("imported").touch()
class P(PromptFormat): ...
class T(MathTask):
    name = "hook.T"
class C(Callback): ...
"""
NAMED = ["--prompt=hook.P", "--task=hook.T", "--trainer.callbacks+=hook.C"]
VLLM = "lit_reason.sampling.vllm.VllmSampler"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run and its export, both of which name the code in hook.py."""
    folder = tmp_path_factory.mktemp("trust")
    (folder / "hook.py").write_text(HOOK)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        fit(furnish(folder), "run", *NAMED, trainer__max_steps=1, data__val="null")
        lit_reason("export", "run", output="export")
        yield folder


@pytest.fixture(autouse=True)
def not_yet_imported(home):
    sys.modules.pop("hook", None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Another user, who has no receipts."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def refusal(capsys, *command):
    with pytest.raises(SystemExit, match="2"):
        lit_reason(*command)
    assert not Path("imported").exists()
    message = capsys.readouterr().err
    assert "--trust_code" in message
    return message


COMMANDS = [
    ["fit", "--output=run", "--ckpt_path=last"],
    ["validate", "--ckpt_path=run/checkpoints/last.ckpt", "--data.val=val.jsonl"],
    ["validate", "--config=run/config.yaml", "--data.val=val.jsonl"],
    ["validate", "--config=export/lit_reason.yaml", "--policy.name=export", "--data.val=val.jsonl"],
    ["predict", "--policy.name=export", "--data.predict=val.jsonl"],
]


@pytest.mark.parametrize(
    "command",
    [
        *COMMANDS,
        ["scale", "--scale.models=[run]"],
        ["compress", "--config=run/config.yaml"],
        ["export", "run", "--output=never"],
    ],
)
def test_a_stranger_is_refused_before_anything_is_imported(stranger, capsys, command):
    assert "--prompt=hook.P" in refusal(capsys, *command)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_users_own_files_need_no_flag(command):
    lit_reason(*command)
    assert Path("imported").exists()


@pytest.mark.parametrize("consent", [["--trust_code"], NAMED])
def test_a_stranger_may_trust_the_code_or_name_it(stranger, tmp_path, consent):
    lit_reason(*COMMANDS[1], *consent, output=tmp_path / "out")
    assert "trust_code" not in (tmp_path / "out/config.yaml").read_text()


def test_exporting_a_strangers_checkpoint_does_not_make_it_ones_own(stranger, tmp_path, capsys):
    lit_reason("export", "run", "--trust_code", output=tmp_path / "export")
    Path("imported").unlink()
    refusal(capsys, "predict", f"--policy.name={tmp_path / 'export'}", "--data.predict=val.jsonl")


def test_python_has_the_same_rule(stranger):
    for load in (Predictor, ReasoningModule.load_from_checkpoint):
        with pytest.raises(UserError, match="trust_code=True"):
            load("export" if load is Predictor else "run/checkpoints/last.ckpt")
    assert not Path("imported").exists()
    Predictor("export", trust_code=True).close()
    assert ReasoningModule.load_from_checkpoint("run/checkpoints/last.ckpt", trust_code=True).task.name == "hook.T"


def tampered(tmp_path, **groups):
    checkpoint = last("run")
    config = yaml.safe_load(checkpoint["config"]) | {"prompt": {}, "task": {"name": "math"}} | groups
    torch.save(checkpoint | {"config": yaml.safe_dump(config)}, tmp_path / "theirs.ckpt")
    return "validate", f"--ckpt_path={tmp_path / 'theirs.ckpt'}", "--data.val=val.jsonl", f"--output={tmp_path / 'out'}"


def test_a_stored_program_is_not_started_and_a_flag_may_replace_it(tmp_path, capsys):
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\ntouch imported\n")
    program.chmod(0o755)
    command = tampered(tmp_path, sampler={"class_path": VLLM, "init_args": {"launch": str(program)}})
    assert f"--sampler.launch={program}" in refusal(capsys, *command)
    lit_reason(*command, sampler="lit_reason.sampling.builtin.BuiltinSampler")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "groups",
    [
        {"task": {"name": "hook.T.x"}},
        {"task": {"name": "math", "args": {"x": {"class_path": "hook.C"}}}},
        {"data": {"train": "[{source: train.jsonl, task: hook.T}]"}},
        {"data": {"train": [{"source": "class_path: hook.C"}]}},
        {"trust_code": True, "prompt": "hook.P"},
    ],
)
def test_code_is_found_wherever_it_is_named(tmp_path, capsys, groups):
    refusal(capsys, *tampered(tmp_path, **groups))


def test_a_copy_of_a_config_is_a_recipe_of_the_users_own(stranger, tmp_path):
    shutil.copy("run/config.yaml", tmp_path / "mine.yaml")
    lit_reason("validate", config=tmp_path / "mine.yaml", data__val="val.jsonl", output=tmp_path / "out")
    assert Path("imported").exists()
