"""`--rollout.lag=1`, on the built-in engine, and against the stand-in server, which can be held up and made faulty."""

import contextlib
import json
import threading

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_reason.rl.filters import GroupFilter
from lit_reason.storage.evaluation import read_evaluation
from tests.runs.two_ranks import before_updates
from tests.runs.workshop import fit, furnish, last
from tests.tiny import lit_reason, read_metrics
from tests.vllm_server import at, servers

pytestmark = pytest.mark.slow
REPORTS = []


class Keeper(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        REPORTS.append(outputs["report"])


class BySeed(GroupFilter):
    """So that the rounds which a step draws do not depend on the weights."""

    def __call__(self, group):
        return group.prompt.seed % 4 > 0


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("lag"))


@pytest.fixture
def server(config, tmp_path):
    REPORTS.clear()
    with contextlib.chdir(tmp_path), servers() as start:
        yield start(config.parent / "model", lora=True)


def train(config, server, output, *flags, **named):
    sampler = ["--config=vllm", f"--sampler.urls={server.url}", "--sampler.patience=0.2", "--sampler.max_gap=0.001"]
    lagging = {"rollout__lag": 1, "data__val": "null", "trainer__callbacks": f"[{__name__}.Keeper]"}
    return fit(config, output, *sampler, "--reward=tests.families.Alternating", *flags, **lagging | named)


def steps(run, name):
    return [row[name] for row in read_metrics(run) if name in row]


def logprobs_of(model, prompt, tokens):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].detach()
    return logits.log_softmax(1)[range(len(logits)), tokens].numpy()


def test_the_next_step_is_sampled_while_this_one_learns(config, server):
    """Neither side can end before the other has begun, so without an overlap one of them would wait in vain."""
    meeting, met = threading.Barrier(2, timeout=120), []
    server.before = at("/v1/completions", 3 * 4 + 1, lambda: met.append(meeting.wait()))
    with before_updates(lambda updater: updater.module.global_step or met.append(meeting.wait())):
        run = train(config, server, "run")
    assert sorted(met) == [0, 1]
    assert len(server.bodies("/v1/completions")) == 2 * 3 * 4  # nothing is dropped, and nothing follows the last step
    assert {row["weights_version"] for row in map(json.loads, (run / "rollouts/step-000002.jsonl").open())} == {0}

    # Step 2's rollouts come from the starting weights, and its log-probs from those after one step.
    first = train(config, server, "first", rollout__lag=0, trainer__max_steps=1)
    model, ratios = AutoModelForCausalLM.from_pretrained(config.parent / "model"), []
    model.load_state_dict(last(first)["state_dict"])
    for group in REPORTS[1].kept:
        for rollout in group.rollouts:
            ratios += list(logprobs_of(model, group.prompt_tokens, rollout.tokens) - rollout.logprobs)
    row = read_metrics(run)[-1]
    assert row["train/importance_weight"] == pytest.approx(np.exp(ratios).clip(max=2).mean(), abs=1e-4)
    assert row["train/lag_drift"] == pytest.approx(np.abs(ratios).mean(), abs=1e-4)
    assert row["train/lag_drift"] > 0.05 > 1e-4 > row["train/sampler_gap"]


def test_validation_has_the_present_weights_and_a_resume_keeps_every_prompt_in_its_place(config, server):
    flags = ["--rollout.dynamic_sampling=true", "--rollout.max_rounds=2", "--budget.tighten=true", "--config=lora"]
    flags += ["--budget.calibration_prompts=2", "--trainer.val_check_interval=2", "--eval.temperature=0"]
    validating = {"data__val": config.parent / "val.jsonl", "ckpt_path": "last", "filter": f"{__name__}.BySeed"}
    run = train(config, server, "run", *flags, trainer__max_steps=3, **validating)
    lit_reason("validate", ckpt_path=run / "checkpoints/last.ckpt", output="validated")
    assert read_evaluation("validated").sets == read_evaluation(run).sets
    train(config, server, "run", *flags, trainer__max_steps=5, **validating)
    assert steps(run, "train/weights_version")[:2] + steps(run, "train/weights_version")[3:] == [0, 0, 3, 3]
    assert steps(run, "train/lag")[2] > 0  # sampled before the validation, and kept

    train(config, server, "exact", *flags, trainer__max_steps=5, rollout__lag=0, **validating | {"data__val": "null"})
    lagged, exact = ([[group.prompt for group in each.sampled] for each in own] for own in (REPORTS[:5], REPORTS[5:]))
    assert lagged == exact
    assert {len(prompts) for prompts in lagged} == {3, 6}
    assert all(group.lengths.max() <= report.budget for report in REPORTS for group in report.sampled)
    assert not server.adapters


def test_the_gap_still_catches_a_server_that_ignores_an_update(config, server, capsys):
    server.before = at("/v1/load_lora_adapter", 3, lambda: setattr(server, "deaf", True))
    with pytest.raises(SystemExit, match="2"):
        train(config, server, "run", "--config=lora", trainer__max_steps=9, checkpoint__every_steps=1)
    assert "stale or another model's: in step 3" in capsys.readouterr().err
    assert last("run")["global_step"] == 2
    assert not server.adapters


def test_a_step_is_finished_though_the_next_cannot_start(config, server):
    server.before = at("/collective_rpc", 3, lambda: setattr(server, "deaf", True))
    with pytest.raises(SystemExit, match="1"):
        train(config, server, "run", trainer__max_steps=9)
    assert last("run")["global_step"] == len(REPORTS) == 2
    assert last("run")["callbacks"]["PassRatioEMA"]["value"] == REPORTS[-1].ema


def test_the_built_in_sampler_begins_the_next_step_and_corrects_each_token_for_its_own_weights(config, tmp_path):
    REPORTS.clear()
    flags = ["--reward=tests.families.Alternating", f"--trainer.callbacks=[{__name__}.Keeper]", "--data.val=null"]
    flags += ["--budget.tokens=24", "--sampler.max_rollouts=8"]
    run = fit(config, tmp_path / "run", *flags, rollout__lag=1, trainer__max_steps=2)
    first = fit(config, tmp_path / "first", *flags, trainer__max_steps=1)
    torch.testing.assert_close(
        [each.tokens for group in REPORTS[0].sampled for each in group.rollouts],
        [each.tokens for group in REPORTS[2].sampled for each in group.rollouts],
    )
    before, after = (AutoModelForCausalLM.from_pretrained(config.parent / "model") for _ in range(2))
    after.load_state_dict(last(first)["state_dict"])
    ratios, versions = [], []
    for group in REPORTS[1].kept:
        for rollout in group.rollouts:
            old, new = (logprobs_of(model, group.prompt_tokens, rollout.tokens) for model in (before, after))
            begun = round((1 - rollout.version) * len(old))
            assert rollout.logprobs == pytest.approx([*old[:begun], *new[begun:]], abs=1e-3)
            ratios += list(new - rollout.logprobs)
            versions.append(rollout.version)
    assert len(versions) == 3 * 4 and 0 in versions and any(0 < each < 1 for each in versions)
    row = read_metrics(run)[-1]
    assert row["train/importance_weight"] == pytest.approx(np.exp(ratios).clip(max=2).mean(), abs=1e-4)
    assert row["train/lag_drift"] > 0.01 > 1e-4 > row["train/sampler_gap"]


def test_the_built_in_sampler_keeps_every_prompt_in_its_place_through_validation_and_a_resume(config, tmp_path):
    REPORTS.clear()
    flags = [f"--trainer.callbacks=[{__name__}.Keeper]", f"--filter={__name__}.BySeed", "--ckpt_path=last"]
    flags += ["--rollout.dynamic_sampling=true", "--rollout.max_rounds=2", "--trainer.val_check_interval=1"]
    for output, lag, count in [("run", 1, 3), ("run", 1, 4), ("exact", 0, 4)]:
        fit(config, tmp_path / output, *flags, rollout__lag=lag, trainer__max_steps=count)
    lagged, exact = ([[group.prompt for group in each.sampled] for each in own] for own in (REPORTS[:4], REPORTS[4:]))
    assert lagged == exact
    first, validated, _, resumed = steps(tmp_path / "run", "train/lag")
    assert first == resumed == 0 < validated
