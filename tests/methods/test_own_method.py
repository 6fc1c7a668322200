"""The method that docs/architecture.md shows, from its code and its recipe."""

import re
import sys
from pathlib import Path

from lit_reason.methods.method import Experience
from tests.runs.workshop import fit, furnish
from tests.tiny import read_metrics

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")


def test_the_manuals_method_imitates_the_two_shortest_right_rollouts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command adds the working folder
    for name, text in re.findall(r"```\w+\n# (shortest\.\w+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
    steps = []
    report = Experience.report
    monkeypatch.setattr(Experience, "report", lambda self, *rest: steps.append(self) or report(self, *rest))

    flags = ["--config=shortest.yaml", "--rollout.group_size=24", "--trainer.max_steps=1", "--data.val=null"]
    [row] = read_metrics(fit(furnish(tmp_path), "run", *flags))

    [experience] = steps
    left_out = 0
    for group, samples in zip(experience.kept, experience.samples, strict=True):
        right = [sample for sample, correct in zip(samples, group.correct, strict=True) if correct.all()]
        taught = [sample for sample in samples if sample.teaches]
        assert set(taught) <= set(right)
        assert sorted(sample.length for sample in taught) == sorted(sample.length for sample in right)[:2]
        left_out += len(right) - len(taught)
    assert left_out > 0
    assert row["train/updates"] == 1
    assert row["train/loss"] > 0  # a cross-entropy: the clipped loss of these advantages would be negative
