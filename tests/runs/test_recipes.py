import json
import math
import shlex

import pytest
import yaml

from lit_reason import ReasoningModule
from lit_reason.cli import main
from lit_reason.data.sources import read_problems
from lit_reason.data.tables import open_table
from lit_reason.recipes import shipped
from lit_reason.rl.dot import CutOutliers, KLCov
from tests.guesser import fit, save_guesser, save_problems
from tests.tiny import lit_reason, read_metrics

METHODS = ["bcr", "deepcompress", "combined", "grpo", "dapo", "brevity", "shorter_wins"]
RIVALS = ["dler", "dot", "on_policy_sft"]
PROMISED = [
    *(f"train/{name}" for name in ("accuracy", "tokens_per_problem", "completion_tokens", "entropy", "truncated")),
    *("budget/tokens", "pass_ratio/ema", "time/step", "train/sampler_gap"),
]


def keys(recipe):
    groups = yaml.safe_load(shipped()[recipe].read_text())
    return {f"{group}.{name}": value for group, values in groups.items() for name, value in (values or {}).items()}


@pytest.fixture(scope="module", params=["gsm8k_train.jsonl", "math_train_levels.json"])
def real_problems(request, public_data, tmp_path_factory):
    """The file's first problems, and a model that guesses among their answers."""
    source = f"{public_data / 'benchmarks' / request.param}[:3]"
    golds = [problem.gold for problem in read_problems(source).problems]
    return save_guesser(tmp_path_factory.mktemp("guesser"), golds, problems=3, max_position_embeddings=4096), source


@pytest.mark.slow
@pytest.mark.parametrize("names", [*METHODS, "bcr lora", "quickstart"])
def test_every_recipe_takes_steps_on_real_problems(real_problems, tmp_path, names):
    flags = [f"--config={name}" for name in names.split()]
    run = fit(*real_problems, tmp_path, *flags, data__prompts_per_step=1, rollout__group_size=8)
    rows = read_metrics(run)
    assert [row["step"] for row in rows] == [1, 2]
    assert all(name in row for row in rows for name in PROMISED)
    assert max(row.get("train/grad_norm", 0) for row in rows) > 0
    assert max(row["train/accuracy"] for row in rows) > 0
    assert (run / "checkpoints/last.ckpt").is_file()


@pytest.fixture(scope="module")
def always_right(tmp_path_factory):
    """A header, any number of musings, the answer and the stop, at one token each: only length can tell them apart."""
    folder = tmp_path_factory.mktemp("always-right")
    return save_guesser(folder / "model", ["7"], problems=1), save_problems(folder / "train.jsonl", 4)


def recorded(run):
    return list(map(json.loads, (run / "rollouts/step-000001.jsonl").read_text().splitlines()))


def test_difficulty_aware_dler_learns_from_a_limit_of_half_the_budget(always_right, tmp_path):
    flags = ["--config=dler", "--reviser.easy_share=0.5"]
    run = fit(*always_right, tmp_path, *flags, budget__tokens=6, rollout__group_size=16, trainer__max_steps=1)
    (row,) = read_metrics(run)
    assert row["train/rollouts_cut"] > 0 < row["train/grad_norm"]
    assert {(each["tokens"], each["truncated"], each["reward"]) for each in recorded(run)} == {(3, 0, 1), (3, 1, 0)}


def test_dot_learns_from_the_cut_rollout_and_reports_what_was_sampled(always_right, tmp_path):
    flags = ["--config=dot", "--reviser.margin=2", "--reviser.stds=1", "--optim.prompts_per_update=1"]
    run = fit(*always_right, tmp_path, *flags, budget__tokens=30, rollout__group_size=16, trainer__max_steps=1)
    (row,), worst = read_metrics(run), recorded(run)[1]
    assert (row["train/accuracy"], row["train/truncated"], row["train/updates"]) == (1, 0, 2)
    assert row["train/reward"] == pytest.approx(1 - row["train/rollouts_cut"] / 32)
    assert (worst["truncated"], worst["reward"]) == (True, 0)
    assert worst["response"] == "### Problem 1\n" + "hmm1\n" * (worst["tokens"] - 1)
    assert row["train/held_fraction"] > 0 == row["train/clip_fraction"]
    loaded = ReasoningModule.load_from_checkpoint(run / "checkpoints/last.ckpt")
    assert (loaded.config.reviser, loaded.config.loss) == (
        CutOutliers(stds=1, margin=2),
        KLCov(clip_low=math.inf, clip_high=math.inf),
    )


def test_on_policy_sft_imitates_the_rollouts_that_fit(always_right, tmp_path):
    run = fit(*always_right, tmp_path, "--config=on_policy_sft", budget__tokens=3, trainer__max_steps=1)
    (row,) = read_metrics(run)
    # Of the three tokens of a rollout that fits, one had even odds and the others were sure.
    assert row["train/loss"] == pytest.approx(math.log(2) / 3, abs=1e-3)
    assert row["train/grad_norm"] > 0 < row["train/truncated"]


def test_validate_runs_on_math500(tiny_llama, public_data, tmp_path):
    source = f"{public_data / 'benchmarks/math500.jsonl'}[:50]"
    lit_reason("validate", policy__name=tiny_llama, data__val=source, budget__eval_tokens=2, output=tmp_path)
    assert len((tmp_path / "eval/step-000000/math500.jsonl").read_text().splitlines()) == 50
    assert read_metrics(tmp_path)[0]["val/math500/accuracy"] == 0


def test_method_files_and_hardware_files_set_different_keys():
    methods = {key for name in METHODS + RIVALS for key in keys(name)}
    hardware = {(name, key) for name, path in shipped().items() if path.parent.name == "hardware" for key in keys(name)}
    assert ("lora", "policy.lora_rank") in hardware
    # A CPU cannot afford the steps that the methods take on a GPU.
    assert {(name, key) for name, key in hardware if key in methods} == {("cpu", "data.prompts_per_step")}


def test_a_baseline_differs_from_its_method_only_in_the_method():
    assert keys("deepcompress") == keys("dapo") | {"reward.alpha": 0.2, "pass_ratio.decay": 0.99}
    batching = {"data.problems_per_prompt": 3, "data.prompts_per_step": 8, "budget.tokens": 5120}
    assert keys("bcr") == keys("grpo") | batching


def test_a_later_file_beats_an_earlier_one_and_a_flag_beats_both_wherever_it_stands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--print_config", "--budget.tokens=99", "--config", "bcr", "--config", "dapo"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["budget"]["tokens"], config["loss"]["init_args"]["kl"]) == (99, 0)


@pytest.mark.slow
def test_the_documented_command_lines_work_together(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_guesser(tmp_path / "Qwen/Qwen3-1.7B", max_position_embeddings=8192)  # both stand in for the Hub
    mine = save_problems(tmp_path / "mine.jsonl", 20)
    monkeypatch.setattr("lit_reason.data.sources.read_dataset", lambda *_: open_table(mine, None, []))
    commands = [
        "fit --config bcr --config lora --policy.name=Qwen/Qwen3-1.7B --data.train=mine.jsonl --output=runs/a"
        " --trainer.max_steps=1 --data.prompts_per_step=1",
        "validate --config runs/a/config.yaml --ckpt_path=runs/a/checkpoints/last.ckpt --output=runs/a-eval",
        "validate --policy.name=Qwen/Qwen3-1.7B --data.val=math500 --output=runs/base",
        "export runs/a --output=my-model",
    ]
    for command in commands:
        main(shlex.split(command))
    trained, (evaluated,) = read_metrics("runs/a")[-1], read_metrics("runs/a-eval")
    assert (trained["budget/tokens"], trained["train/groups_sampled"]) == (5120, 1)
    assert evaluated["step"] == 1
    assert list(tmp_path.glob("my-model/*.safetensors"))
    assert evaluated.items() <= trained.items()
    with pytest.raises(SystemExit, match="4"):  # two problems settle nothing
        main(["compare", "runs/base", "runs/a-eval"])
    assert "inconclusive" in capsys.readouterr().out.lower()
