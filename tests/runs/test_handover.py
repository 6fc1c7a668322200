"""`compress` hands over the weights that it judged, and loses nothing of the user's."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_reason import compress
from lit_reason.errors import UserError
from lit_reason.workflows.compressing import judging
from tests.guesser import save_problems
from tests.runs.test_compress import SMALL, dawdler  # noqa: F401


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("question,answer\nWhat is 3 + 4?,7\n")


def test_a_run_that_starts_anew_keeps_what_the_user_has_added(dawdler, tmp_path):  # noqa: F811
    out = tmp_path / "proj"
    data = save_problems(tmp_path / "eights.jsonl", 20, gold="8")

    def stop_early(model, **options):
        compress(model, data, output=out, flags=SMALL, **options)

    with pytest.raises(UserError, match="solves almost nothing"):
        stop_early(dawdler)
    other = shutil.copytree(dawdler, tmp_path / "other")
    add(out, "test/quiz.csv", "model/config.json", "report/notes.csv", "fit/metrics.csv")
    before = contents(out)
    for model in (dawdler, other):
        with pytest.raises(UserError, match=r"did not write \(fit, test, report, model\)"):
            stop_early(model, test=out / "test/quiz.csv")
    assert contents(out) == before

    for name in ("test", "model", "report", "fit"):
        shutil.rmtree(out / name)
    with pytest.raises(UserError, match="is an input"):
        stop_early(other, test=out / "free/baselines/base/eights.jsonl")
    added = ["notes.csv", "free/notes.csv", "free/baselines/base/graded.csv"]
    add(out, *added)
    with pytest.raises(UserError, match="solves almost nothing"):
        stop_early(other)
    assert all((out / name).is_file() for name in added)
    assert json.loads((out / "free/baselines/base/settings.json").read_text())["policy"] == str(other)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--policy.lora_rank=0", "--trainer.precision=bf16-mixed"], ["--config=qlora"]])
def test_a_server_holds_the_very_weights_that_were_judged(dawdler, tmp_path, monkeypatch, flags):  # noqa: F811
    judged, evaluate = {}, judging.evaluate

    def keeping_the_weights(llm, suite, folder, **named):
        if folder == tmp_path / "out/judging/trained":
            judged.update((name, weight.float().clone()) for name, weight in llm.policy.merged_weights())
        return evaluate(llm, suite, folder, **named)

    monkeypatch.setattr(judging, "evaluate", keeping_the_weights)
    data = save_problems(tmp_path / "sums.jsonl", 100)
    result = compress(dawdler, data, output=tmp_path / "out", margin=0.3, flags=[*SMALL, *flags])

    assert result.verdict == "shown"
    assert "judged as it is exported" in result.summary
    served = AutoModelForCausalLM.from_pretrained(result.model)
    assert served.dtype == torch.bfloat16
    weights = {name: weight.float() for name, weight in served.named_parameters()}
    torch.testing.assert_close(weights, judged, rtol=0, atol=0)
    assert not (result.folder / ".candidate").exists()
    assert json.loads((result.folder / "verdict.json").read_text())["step"] in (2, 4)
