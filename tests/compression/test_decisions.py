"""What `compress` decides without a model: sizes, sets, hardware, time, and whose a folder is."""

import json
import math
from contextlib import ExitStack

import numpy as np
import pytest

from lit_reason.analysis.intervals import Bootstrap
from lit_reason.cli.compress import _parse
from lit_reason.compression.clock import Clock, seconds_of
from lit_reason.compression.folder import State, open_folder
from lit_reason.compression.outlook import split_lines
from lit_reason.compression.sets import count, split_sets
from lit_reason.compression.sizes import Size, judging_size
from lit_reason.errors import UserError
from lit_reason.recipes import shipped
from lit_reason.records import Problem
from lit_reason.settings import EvalProtocol
from lit_reason.workflows.compressing.job import Job
from tests.guesser import save_problems
from tests.runs.test_released import RELEASED


def problems(numbers, text="What is {}?"):
    return [Problem(text.format(n), "1") for n in numbers]


def keys(sets):
    return {problem.question.lower() for own in sets.values() for problem in own}


@pytest.mark.parametrize(
    ("available", "margin", "size"),
    [
        (10**6, 0.1, Size(229, 1)),  # 7.84 * 0.25 / 0.01 + 3.22 / 0.1
        (10**6, 0.02, Size(5061, 1)),
        (100, 0.1, Size(100, 4)),  # 3 samples would need 108 problems, and 4 need 93
        (100, 0.02, Size(100, 8)),
        (10**6, 0, Size(40_000, 1)),
    ],
)
def test_the_judging_set_follows_the_margin(available, margin, size):
    assert judging_size(available, margin, range(1, 9)) == size


@pytest.mark.parametrize("size", [Size(229, 1), Size(60, 8)])
def test_the_real_intervals_show_the_planned_margin_most_of_the_time(size):
    rng, bootstrap, shown = np.random.default_rng(0), Bootstrap(np.arange(size.problems), np.zeros(size.problems)), 0
    for _ in range(50):  # at a pass rate of 0.85, a quarter of the pairs disagree
        before, after = rng.binomial(size.samples, 0.85, (2, size.problems)) / size.samples
        lowest = min(bootstrap.share_change(after - before).low, bootstrap.worst_share_change(after - before))
        shown += lowest > -size.margin
    assert shown >= 38


def test_the_three_sets_share_no_problem_and_ignore_the_order_of_the_file():
    train = problems(range(1000)) + problems(range(1000), "WHAT IS {}?")
    split, again = (split_sets({"a": own}, {}, {}, True, 0.1, EvalProtocol()) for own in (train, train[::-1]))
    sets = [keys(each) for each in (split.training, split.choosing, split.judging)]
    assert list(map(len, sets)) == [707, 64, 229]
    assert len(set().union(*sets)) == 1000
    assert count(split.training) == 2 * 707
    assert [keys(each) for each in (again.training, again.choosing, again.judging)] == sets
    assert not keys(split.holdout.split({"a": train})[1]) & sets[0]


def test_an_own_validation_set_is_split_and_its_copies_leave_training():
    train, val, test = ({"x": problems(numbers)} for numbers in (range(100), range(90, 140), range(5)))
    split = split_sets(train, val, test, False, 0.02, EvalProtocol())
    assert (split.choosing_size, split.judging_size) == (Size(10, 5), Size(40, 8))
    assert keys(split.choosing) | keys(split.judging) == keys(val)
    assert keys(split.training) == keys({"x": problems(range(5, 90))})
    assert "40 problems x 8 samples can show a margin of about 14.6 points" in list(split_lines(split, 0.02))[1]


def test_only_data_that_cannot_be_split_is_refused():
    split = split_sets({"a": problems(range(3))}, {}, {}, True, 0.02, EvalProtocol(temperature=0))
    assert (count(split.training), split.choosing_size, split.judging_size) == (1, Size(1, 1), Size(1, 1))
    with pytest.raises(UserError, match="has 2 distinct"):
        split_sets({"a": problems([1, 2, 2])}, {}, {}, True, 0.02, EvalProtocol())


def test_a_time_limit_needs_its_unit():
    assert list(map(seconds_of, ["90s", "1.5h", None])) == [90, 5400, math.inf]
    for bad in (30, "0m", "soon"):
        with pytest.raises(UserError, match="with its unit"):
            seconds_of(bad)


def test_a_folder_belongs_to_one_set_of_settings(tmp_path, monkeypatch):
    def take(output="runs/compress", weights="a", **config):
        with ExitStack() as locks:
            return open_folder(output, State({"margin": 0.1, "time_limit": None} | config, {"weights": weights}), locks)

    monkeypatch.chdir(tmp_path)
    folder, state = take(margin=0.5)
    folder.claim(state, "free")
    folder.free.mkdir()
    (folder.free / "baselines.csv").touch()
    folder, state = take()  # nothing was trained, so it starts anew
    assert not folder.free.exists()
    state.training_ended = "Done."
    folder.write(state)
    assert take(time_limit="1h") == (folder, state)
    with pytest.raises(UserError, match="the model's weights"):
        take(weights="b")
    assert take(None, margin=0.2)[0].path.name == "compress-2"
    (tmp_path / "mine/model").mkdir(parents=True)
    with pytest.raises(UserError, match="holds other work"):
        take("mine")
    with ExitStack() as locks, pytest.raises(UserError, match="in use"):
        open_folder("busy", state, locks)
        take("busy")


def parsed(*flags):
    return _parse(["compress", *flags])


@pytest.mark.slow
def test_the_order_of_settings_and_no_model_or_data_by_default(tiny_llama, tmp_path):
    mine = tmp_path / "mine.yaml"
    mine.write_text("extends: recommended\nmargin: 0.3\npolicy: {lora_rank: 2}\nbudget: {tokens: 8}")
    flags = [
        f"--config={mine}",
        f"--policy.name={tiny_llama}",
        f"--data.train={save_problems(tmp_path / 'a.jsonl', 9)}",
    ]
    twice = ["--output=one", "--output", str(tmp_path / "other")]
    config, settings = parsed(*flags, *twice, "--margin=0.4", "--trainer.accelerator=cpu")
    assert config.output == tmp_path / "other"
    assert (config.budget.tokens, config.rollout.temperature) == (8, 0.7)
    assert (config.data.prompts_per_step, config.policy.lora_rank) == (4, 2)
    assert config.objective.margin == 0.4
    assert (settings.method, settings.fixed) == ("recommended", set())
    assert parsed(*flags, "--config=quickstart")[1].fixed == {"budget.eval_tokens", "policy.nf4", "trainer.strategy"}
    assert parsed(*flags, "--optim.micro_batch_tokens=9")[1].fixed == {"optim.micro_batch_tokens"}
    for forgotten, message in [(flags[1], "no model was named"), (flags[2], "nothing to train on")]:
        with pytest.raises(UserError, match=message):
            Job(*parsed(*(flag for flag in flags if flag != forgotten)), Clock())


@pytest.fixture
def flags(tiny_llama, tmp_path):
    data = save_problems(tmp_path / "sums.jsonl", 30)
    return [f"--policy.name={tiny_llama}", f"--data.train={data}", "--trainer.accelerator=cpu"]


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (["--task.tools=tests.episodes.world.TOOLS"], "cannot shorten episodes"),
        (["--config=recommended", "--data.problems_per_prompt=2"], "cannot pack problems"),
        (["--reward.length_penalty=1"], "is no RL, and you have set --reward.length_penalty"),
        ([f"--output={RELEASED / 'compress-interrupted'}"], "is not what this folder has trained with"),
    ],
)
def test_brevity_trains_where_pruning_cannot(flags, given, why):
    config, settings = parsed(*flags, *given)
    assert settings.method == f"brevity, as recommended {why}"
    assert config.uses_rl and config.optim.target_kl


def test_pruning_has_its_own_size_on_any_hardware(flags):
    config, settings = parsed(*flags, "--config=cpu", "--trainer.max_steps=16", "--data.problems_per_prompt=1")
    assert (settings.method, config.prompts_per_step, config.trainer["max_steps"]) == ("recommended", 256, 1)


@pytest.mark.parametrize("names", [["bcr"], ["recommended", "copy.yaml"]])
def test_a_named_method_takes_the_place_of_recommended(flags, tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copy.yaml").write_bytes(shipped()["bcr"].read_bytes())
    config, settings = parsed(*(f"--config={name}" for name in names), *flags, "--budget.tokens=8")
    assert settings.method == "bcr, in place of recommended"
    assert (config.data.problems_per_prompt, config.rollout.temperature) == (3, 1)
    assert not (config.optim.target_kl or config.plateau.patience or config.reward.terms)
    assert (config.checkpoint.best, config.trainer["val_check_interval"]) == ("tokens", 8)


def test_packing_is_not_tried_if_the_judging_set_cannot_be_packed(flags, tmp_path):
    def chat(n):
        return [{"role": "system", "content": f"You are {n}."}, {"role": "user", "content": f"What is {n} + 7?"}]

    (tmp_path / "sums.jsonl").write_text("\n".join(json.dumps({"prompt": chat(n), "answer": "7"}) for n in range(9)))
    data = Job(*parsed(*flags), Clock()).config.data
    assert count(data.eval_sets) == 1  # which packs with itself
    with pytest.raises(UserError, match="cannot share a prompt"):
        data.check_packing(2)
