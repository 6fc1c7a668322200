import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_reason import ReasoningModule
from lit_reason.errors import CleanStop
from lit_reason.methods.step import Step
from lit_reason.storage.checkpoint_file import read_checkpoint
from tests.guesser import fit, save_guesser, save_problems
from tests.runs.long_replies import learning_rates
from tests.tiny import read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dawdler(tmp_path_factory):
    """Always right, after any number of musings."""
    folder = tmp_path_factory.mktemp("dawdler")
    return save_guesser(folder / "model", ["7"], problems=1), save_problems(folder / "train.jsonl", 8)


def brevity(dawdler, output, *flags, **named):
    sizes = {"budget__tokens": "follow", "budget__eval_tokens": 40, "rollout__group_size": 8}
    return fit(*dawdler, output, "--config=brevity", *flags, **sizes | named)


def test_the_measured_step_is_the_one_that_plain_transformers_finds(dawdler, tmp_path, monkeypatch):
    groups, sample = [], Step.sample
    monkeypatch.setattr(Step, "sample", lambda *asked: groups.extend(sample(*asked)) or groups)
    monkeypatch.setattr("lit_reason.module.peak_rate", lambda *_: 1e-3)
    run = brevity(dawdler, tmp_path, trainer__max_steps=1)
    model, changes = AutoModelForCausalLM.from_pretrained(dawdler[0]), []
    trained = read_checkpoint(run / "checkpoints/last.ckpt")["state_dict"]
    model.load_state_dict({name: trained[next(k for k in trained if k.endswith(name))] for name in model.state_dict()})
    for group, rollout in [(own, each) for own in groups for each in own.rollouts]:
        if len(rollout.tokens) != group.lengths.mean():  # the others have no advantage
            tokens = torch.tensor([*group.prompt_tokens, *rollout.tokens])
            logprobs = (model(tokens[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, tokens[1:, None])
            new = logprobs[-len(rollout.tokens) :, 0].detach().numpy()
            changes.append(((new - rollout.logprobs) ** 2 / 2).sum())
    assert read_metrics(run)[0]["train/step_kl"] == pytest.approx(sum(changes) / len(changes), rel=0.01)


def test_it_finds_its_own_rate_and_budget_and_a_resume_keeps_them(dawdler, tmp_path):
    whole = read_metrics(brevity(dawdler, tmp_path / "whole", trainer__max_steps=5))
    for steps in (2, 5):
        parts = read_metrics(brevity(dawdler, tmp_path / "parts", "--ckpt_path=last", trainer__max_steps=steps))
    for name in ("train/lr", "budget/tokens", "train/tokens_per_problem"):
        assert [row[name] for row in parts] == pytest.approx([row[name] for row in whole])
    assert [row["train/lr"] for row in whole[:2]] == pytest.approx([1e-6, 3e-5])
    assert whole[0]["budget/tokens"] == 40 > whole[1]["budget/tokens"]


def test_bf16_finds_the_rate_of_float32_on_long_replies(tmp_path):
    wide, narrow = (learning_rates(tmp_path, 1500, precision, steps=4) for precision in ("32-true", "bf16-mixed"))
    assert wide[-1] > 50 * wide[0]
    assert narrow == pytest.approx(wide, rel=0.3)


def test_the_steps_that_find_the_rate_are_no_plateau(dawdler, tmp_path):
    flags = {"data__val": dawdler[1], "trainer__val_check_interval": 1, "trainer__max_steps": 5}
    assert read_metrics(brevity(dawdler, tmp_path, **flags))[-1]["step"] == 5


def test_a_set_rate_wins_and_a_run_that_gains_nothing_stops_and_stays_stopped(dawdler, tmp_path):
    flags = {"optim__lr": 0, "data__val": dawdler[1], "trainer__val_check_interval": 1, "trainer__max_steps": 9}
    for _ in range(2):
        rows = read_metrics(brevity(dawdler, tmp_path, "--ckpt_path=last", **flags))
        assert [row["step"] for row in rows] == [0, 1, 2]
    assert rows[-1]["train/lr"] == 0 and math.isnan(rows[-1].get("train/step_kl", math.nan))
    rows = read_metrics(brevity(dawdler, tmp_path, "--ckpt_path=last", plateau__patience=3, **flags))
    assert rows[-1]["step"] == 3
    rows = read_metrics(brevity(dawdler, tmp_path, "--ckpt_path=last", rollout__temperature=1, **flags))
    assert rows[-1]["step"] == 6  # under other settings it starts anew: one validation to beat, and two flat ones


def test_a_run_that_is_stopped_in_its_first_step_remembers_its_first_validation(dawdler, tmp_path, monkeypatch):
    def interrupted(*_):
        raise CleanStop("interrupted", status=1)

    flags = {"optim__lr": 0, "data__val": dawdler[1], "trainer__val_check_interval": 1, "trainer__max_steps": 9}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Step, "sample", interrupted)
        brevity(dawdler, tmp_path, **flags)
    rows = read_metrics(brevity(dawdler, tmp_path, "--ckpt_path=last", **flags))
    assert [row["step"] for row in rows] == [0, 1, 2]


def test_it_warns_of_no_right_answer_and_of_a_rate_that_it_cannot_set(dawdler, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ReasoningModule, "configure_optimizers", lambda self: torch.optim.SGD(self.parameters(), 1e-5))
    unsolved = dawdler[0], save_problems(tmp_path / "train.jsonl", 8, gold="8")
    rows = read_metrics(brevity(unsolved, tmp_path / "run", trainer__max_steps=11))
    said = capsys.readouterr().err
    assert said.count("No answer was right in 10 steps") == said.count("so --optim.target_kl does not") == 1
    assert {row["train/lr"] for row in rows} == {1e-5}
