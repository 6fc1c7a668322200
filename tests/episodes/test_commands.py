"""Episodes through the commands."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lit_reason import BudgetEnforcer, EvalProtocol, ProblemDataModule, ReasoningModule, RolloutSettings, compare
from lit_reason.errors import UserError
from lit_reason.sampling.vllm import VllmSampler
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.storage.settings_file import SETTINGS_FILE
from lit_reason.storage.trust import Trust
from tests.episodes import world
from tests.episodes.world import TOOLS, call, save_babbler
from tests.processes import wait_until, working_in
from tests.tiny import lit_reason, read_metrics
from tests.vllm_server import at, servers

WORLD = "tests.episodes.world"
FORMAT = "lit_reason.grading.prompt_format.PromptFormat"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@pytest.fixture(scope="module")
def doubles(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "doubles.jsonl"
    path.write_text("".join(json.dumps({"question": f"Double {n}.", "answer": 2 * n}) + "\n" for n in range(100, 160)))
    return path


def on_stand_in(command, name, data, output, *flags):
    model = f"--sampler={WORLD}.{name}", "--policy.name=m", "--eval.samples=1"
    lit_reason(command, *model, "--task=number", f"--task.tools={WORLD}.TOOLS", *flags, data__val=data, output=output)


def test_a_model_that_thinks_less_and_calls_more_is_worse(doubles, tmp_path, capsys):
    def compared(name, *prices):
        capsys.readouterr()
        try:
            lit_reason("compare", tmp_path / "Careful", tmp_path / name, "--margin=0.1", "--json", *prices)
        except SystemExit as stop:
            return stop.code, json.loads(capsys.readouterr().out)
        return 0, json.loads(capsys.readouterr().out)

    for name in ("Careful", "Brief", "Hasty"):
        on_stand_in("validate", name, doubles, tmp_path / name)
    assert compared("Brief")[0] == 0
    status, found = compared("Hasty")
    assert (status, found["verdict"]) == (3, "worse")
    assert found["token_ratio"]["value"] == pytest.approx(276 / 304)
    episodes = {
        name: [own[side]["value"] for side in ("base", "tuned")] for name, own in [*found["episodes"].items()][2:]
    }
    assert episodes["turns"] == [2, 4] and episodes["prompt_tokens"] == [524, 862]
    assert episodes["cost_of_1000_solved"] == pytest.approx(
        [(0.5 * 524 + 2 * 304) / 1000, (0.5 * 862 + 2 * 276) / 1000]
    )
    assert compared("Hasty", "--input_price=0", "--output_price=1")[0] == 0


def test_a_solved_episode_must_not_cost_more(doubles, tmp_path):
    for name in ("Careful", "Sloppy"):
        on_stand_in("validate", name, doubles, tmp_path / name)
    verdict = compare(tmp_path / "Careful", tmp_path / "Sloppy", margin=0.9).verdict
    assert verdict.outcome.name == "INCONCLUSIVE" and "a solved one costs more" in verdict.reasons[0]


def test_a_tool_that_was_down_for_the_base_shows_no_saving(doubles, tmp_path, monkeypatch):
    on_stand_in("validate", "Brief", doubles, tmp_path / "tuned")
    monkeypatch.setattr(world, "UNREACHABLE", range(100, 120))
    on_stand_in("validate", "Careful", doubles, tmp_path / "base")
    verdict = compare(tmp_path / "base", tmp_path / "tuned", margin=0.1).verdict
    assert verdict.outcome.name == "INCONCLUSIVE"
    assert "could not connect in 33.3% of the base's episodes, and in 0.0%" in verdict.reasons[0]


def test_a_loss_is_found_by_what_the_environment_asked(tmp_path):
    for name in ("Pourer", "ShortPourer"):
        flags = f"--sampler={WORLD}.{name}", "--policy.name=m", f"--task.environment={WORLD}.WordyTank"
        lit_reason("validate", *flags, data__val="resets[:120]", output=tmp_path / name)
    verdict = compare(tmp_path / "Pourer", tmp_path / "ShortPourer", margin=0.5).verdict
    assert verdict.outcome.name == "WORSE" and "brim" in verdict.slices[0].examples[0]


def test_predict_runs_an_exports_environment_on_each_row_and_calls_no_reward(tmp_path):
    task = {"name": "function:theirs.reward", "environment": f"{WORLD}.Tank"}
    (model := tmp_path / "model").mkdir()
    (model / SETTINGS_FILE).write_text(json.dumps({"task": task, "prompt": {"class_path": FORMAT}}))
    (tmp_path / "new.jsonl").write_text('{"question": "Go. ", "mark": 7}\n')
    flags = f"--sampler={WORLD}.Pourer", f"--policy.name={model}", "--trust_code"
    lit_reason("predict", *flags, data__predict=tmp_path / "new.jsonl", output=tmp_path / "run")
    assert json.loads((tmp_path / "run" / "predictions.jsonl").read_text())["answer"] == "It holds 7."
    assert not any(each.name == "lit-reason-tool" for each in threading.enumerate())


def test_baselines_leave_out_packing_and_advise_nothing_that_costs_more(doubles, tmp_path, capsys):
    on_stand_in("baselines", "Obliging", f"{doubles}[:24]", tmp_path / "free", "--margin=0.5")
    printed = capsys.readouterr().out
    assert "No row for forcing or packing" in printed
    assert re.search(r"brief .* 276.0 .* 4.0 ", printed) and "No free alternative is cheaper" in printed
    assert {"base", "brief"} <= {each.name for each in (tmp_path / "free" / "baselines").iterdir()}


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--eval.problems_per_prompt=2", "episodes with tools cannot share a prompt"),
        (f"--task.tools={WORLD}.call", "the tool call cannot be described"),
        (f"--task.environment={WORLD}.Stub", "has no method `reset`"),
    ],
)
def test_bad_settings_are_refused_in_one_line(doubles, tmp_path, capsys, flag, words):
    with pytest.raises(SystemExit):
        on_stand_in("validate", "Careful", doubles, tmp_path / "run", flag)
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert words in line


@pytest.mark.parametrize("named", [{"tools": ["os.system"]}, {"environment": "theirs.Shell"}])
def test_a_strangers_config_may_name_no_tools(named):
    trust = Trust()
    trust.admit(config := {"task": {"name": "exact", **named}}, "export")
    with pytest.raises(UserError, match="names code to run"):
        trust.check(config, scores=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["functions", "environment"])
def test_the_engine_and_the_learner_agree_on_episodes(tmp_path, kind):
    if kind == "functions":
        model = save_babbler(tmp_path / "model", call("double", number=2), call("halve", number=8))
        rows = [{"question": f"What is {n + 4} - {n}?", "answer": 4} for n in range(30)]
        given = {"task": "number", "tools": TOOLS}
    else:
        model = save_babbler(tmp_path / "model", call("pour", litres=1))
        rows, given = "resets[:40]", {"task": {"environment": f"{WORLD}.Tank"}}
    settings = {"budget": BudgetEnforcer(12, 12), "rollout": RolloutSettings(group_size=8), "output": tmp_path / "run"}
    module = ReasoningModule(model, max_turns=4, **given, **settings)
    data = ProblemDataModule(EvalProtocol(samples=4), train=rows, prompts_per_step=8)
    Trainer(max_steps=2, val_check_interval=2, num_sanity_val_steps=0, **QUIET).fit(module, datamodule=data)

    steps = [row for row in read_metrics(tmp_path / "run") if "train/turns" in row]
    assert len(steps) == 2
    for row in steps:
        assert row["train/turns"] > 1.2 and row["train/tool_errors"] == 0 and 0 < row["train/accuracy"] < 1
        assert row["train/sampler_gap"] < 1e-5 and row["train/grad_norm"] > 0
    [rows] = read_evaluation(tmp_path / "run").sets.values()
    assert max(row.turns for row in rows) > 1 and max(row.tokens for row in rows) <= 12
    assert not any(each.name == "lit-reason-tool" for each in threading.enumerate())


@pytest.mark.slow
def test_episodes_go_on_when_vllm_loses_its_weights(tmp_path):
    model = save_babbler(tmp_path / "model", call("double", number=2))
    rows = [{"question": f"What is {n + 4} - {n}?", "answer": 4} for n in range(4)]
    settings = {"budget": BudgetEnforcer(8, 8), "rollout": RolloutSettings(group_size=8), "output": tmp_path / "run"}
    with servers() as start:
        server = start(model)
        server.before = at("/v1/completions", 36, server.restart)
        sampler = VllmSampler([server.url], folder=str(tmp_path / "handed"), concurrency=4)
        module = ReasoningModule(model, task="number", tools=TOOLS, sampler=sampler, **settings)
        data = ProblemDataModule(train=rows, val=None, prompts_per_step=4)
        Trainer(max_steps=1, **QUIET).fit(module, datamodule=data)
    [row] = read_metrics(tmp_path / "run")
    assert 32 * row["train/turns"] > 36 and row["train/sampler_gap"] < 1e-5
    assert len(server.bodies("/update_weight_version")) > 2


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_leaves_no_process(tmp_path):
    """The tool hangs once a checkpoint is there, until the run has been stopped."""
    (tmp_path / "mine.py").write_text(
        "import pathlib, subprocess\n"
        "def ask() -> str:\n"
        '    """Ask."""\n'
        "    if pathlib.Path('hang').exists() and pathlib.Path('run/checkpoints/last.ckpt').exists():\n"
        "        subprocess.run('sleep 600 & echo $! >> ids; wait', shell=True)\n"
        "    return '4'\n"
    )
    (tmp_path / "hang").touch()
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"question": "{n + 4} - {n}?", "answer": 4}}\n' for n in range(9)))
    flags = [
        *("fit", f"--policy.name={save_babbler(tmp_path / 'model', call('ask'))}", "--task=number"),
        *("--task.tools=mine.ask", "--data.train=rows.jsonl", "--data.val=null", "--data.prompts_per_step=2"),
        *("--budget.tokens=12", "--trainer.max_steps=3", "--checkpoint.every_steps=1", "--ckpt_path=last"),
    ]
    paths = os.pathsep.join([str(Path(__file__).parents[2]), str(tmp_path)])

    def start(output):
        command = [sys.executable, "-m", "lit_reason", *flags, f"--output={output}"]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})

    with start("run") as run:
        wait_until(lambda: (tmp_path / "ids").exists() or run.poll() is not None)
        run.send_signal(signal.SIGTERM)
    assert run.returncode == 128 + signal.SIGTERM
    assert (tmp_path / "ids").exists() and not working_in(tmp_path)

    (tmp_path / "hang").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        for output in ("run", "unbroken"):
            lit_reason(*flags, output=output)
    resumed, unbroken = (
        [[row[f"train/{name}"] for name in ("turns", "completion_tokens", "accuracy")] for row in read_metrics(folder)]
        for folder in (tmp_path / "run", tmp_path / "unbroken")
    )
    assert resumed == unbroken and len(resumed) == 3
