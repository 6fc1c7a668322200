"""What `compress` says that training will cost."""

from dataclasses import replace

import pytest

from lit_reason.analysis.scores import score
from lit_reason.cli.compress import _parse
from lit_reason.methods.rl import RL
from lit_reason.methods.sft import SFT
from lit_reason.storage.evaluation import Evaluation
from lit_reason.workflows.compressing.training import cost_of_steps
from tests.analysis.conftest import rows_of, settings_of


def test_steps_on_stored_replies_take_time_but_sample_nothing():
    flags = ["--trainer.max_steps=10", "--data.prompts_per_step=3", "--rollout.group_size=4", "--budget.tokens=500"]
    config = _parse(["compress", "--config=brevity", "--policy.name=any", "--data.train=any.csv", *flags])[0]
    config = replace(config, methods=[SFT(steps=6), RL()])
    sets = {"sums": rows_of([True, False], 100)}
    base = score(Evaluation(settings_of(sets), sets))

    cost = cost_of_steps(config, base, seconds=2)  # so 100 tokens a second, and a step takes twice its sampling
    assert cost.tokens == 4 * 12 * 100
    assert cost.seconds == pytest.approx(2 * (4 * 12 + 6 * 3))
    assert cost_of_steps(config, base, seconds=2, done=8).seconds == pytest.approx(2 * 2 * 12)
