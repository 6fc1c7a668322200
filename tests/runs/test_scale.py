import csv

import pytest

from lit_reason.cli.trainer import ReasoningCLI
from lit_reason.data import datamodule
from lit_reason.data.sources import ProblemSet
from lit_reason.model import loading
from lit_reason.preflight.alternatives import BaselineSettings
from lit_reason.records import Problem
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.workflows.machine import checked_llm
from lit_reason.workflows.scale import ScaleSettings
from tests.runs.sums import SumSampler, sum_flags, write_sums
from tests.tiny import lit_reason


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    return write_sums(tmp_path_factory.mktemp("scale") / "sums.csv", 60)


@pytest.fixture(scope="module")
def trained(tiny_llama, sums):
    flags = [*sum_flags(tiny_llama, sums, wrong=1), "--config=lora", "--budget.tokens=60", "--rollout.group_size=2"]
    flags += [f"--data.val={sums}[:4]", f"--data.test={sums}", "--data.prompts_per_step=1", "--budget.eval_tokens=99"]
    lit_reason("fit", *flags, trainer__max_steps=1, output=sums.parent / "run")
    return sums.parent / "run"


def read_curve(run):
    with (run / "scale.csv").open() as file:
        names = ("problems_per_prompt", "budget", "accuracy", "tokens_per_problem")
        return sorted(tuple(float(row[name]) for name in names) for row in csv.DictReader(file))


@pytest.mark.slow
def test_an_interrupted_curve_goes_on_and_ends_in_a_recommendation(tiny_llama, sums, tmp_path, capsys, monkeypatch):
    flags = [*sum_flags(tiny_llama, sums, preamble=59), f"--data.val={sums}", f"--output={tmp_path / 'curve'}"]
    flags += ["--scale.problems_per_prompt=[2,1]", "--scale.budgets=[110,200]", "--margin=0.4"]
    monkeypatch.setattr(SumSampler, "sampled", [])
    monkeypatch.setattr(SumSampler, "calls_left", 3)
    with pytest.raises(SystemExit):
        lit_reason("scale", *flags)
    assert not (tmp_path / "curve" / "scale.csv").exists()
    lit_reason("scale", *flags)
    assert SumSampler.sampled == [200] * 60 + [110] * 60 + [200] * 30 + [110] * 30  # no prompt twice
    # One problem takes 59 + 50 + 1 tokens, and two take 160: a budget of 110 cuts the second off.
    assert read_curve(tmp_path / "curve") == [(1, 110, 1, 110), (1, 200, 1, 110), (2, 110, 0.5, 55), (2, 200, 1, 80)]
    assert f"Recommendation: {tiny_llama} at N = 2 with a budget of 200." in capsys.readouterr().out
    assert (tmp_path / "curve" / "scale.png").read_bytes().startswith(b"\x89PNG")


def test_a_stored_margin_of_scale_or_baselines_becomes_the_margin(tiny_llama, sums, tmp_path):
    for group in ("scale", "baselines"):
        (stored := tmp_path / "old.yaml").write_text(f"margin: 0.02\n{group}: {{margin: 0.4}}")
        groups = {"scale": ScaleSettings, "baselines": BaselineSettings}
        assert (
            ReasoningCLI(
                [group, f"--config={stored}", *sum_flags(tiny_llama, sums)], "validate", groups
            ).settings.margin
            == 0.4
        )


@pytest.mark.slow
def test_each_model_is_loaded_once_and_meets_the_same_prompts(tiny_llama, trained, tmp_path, monkeypatch):
    loaded, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *args: loaded.append(args[1].lora_rank) or load(*args))
    models = f"[{tiny_llama},{trained},{trained / 'checkpoints' / 'last.ckpt'}]"
    lit_reason("scale", scale__models=models, scale__problems_per_prompt="[1,2]", output=tmp_path)
    assert loaded == [0, 16]
    found = [read_evaluation(folder).settings for folder in sorted((tmp_path / "scale").iterdir())]
    assert [(each.step, each.problems_per_prompt) for each in found] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    own = read_evaluation(trained).settings
    assert all((each.prompt_format, each.sets, each.token_limit) == (own.prompt_format, own.sets, 99) for each in found)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--scale.budgets=[0]", "--scale.budgets must list"),
        ("--scale.models=[gone.ckpt]", "no checkpoint at gone.ckpt"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tiny_llama, sums, tmp_path, capsys, flag, message):
    with pytest.raises(SystemExit, match="2"):
        lit_reason("scale", *sum_flags(tiny_llama, sums), flag, output=tmp_path)
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("suite", "sets", "top_p"), [("bcr_suite", 5, 0.9), ("deepcompress_suite", 7, 0.95)])
def test_a_suite_sets_the_protocol_and_leaves_the_model(tiny_llama, trained, monkeypatch, suite, sets, top_p):
    from lit_reason.data.benchmarks import BENCHMARKS

    monkeypatch.setattr(datamodule, "read_problems", lambda name, **_: ProblemSet(name, [Problem("1 + 1?", "2")]))
    cli = ReasoningCLI(["test", "--config", suite, f"--ckpt_path={trained / 'checkpoints' / 'last.ckpt'}"], "test")
    checked_llm(cli.settings, "test")
    assert len(cli.settings.data.eval_sets) == sets and set(cli.settings.data.eval_sets) <= set(BENCHMARKS)
    assert (cli.config.policy.name, cli.config.policy.lora_rank) == (str(tiny_llama), 16)
    assert (cli.config.eval.temperature, cli.config.eval.top_p, cli.config.budget.eval_tokens) == (0.6, top_p, 32768)
