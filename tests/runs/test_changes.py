"""Results that do not belong together are never joined, whatever has changed between two commands."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from lit_reason.errors import CleanStop
from lit_reason.evaluation import evaluator
from lit_reason.grading.grader import Grader
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.server import ServerSampler
from lit_reason.step.collector import Collector
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from tests.faulty_server import FaultyServer
from tests.guesser import save_chain, save_problems
from tests.runs.test_resuming import before_call, raising, status_of
from tests.runs.workshop import fit, furnish, last, stop_after
from tests.tiny import lit_reason, read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("furnished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fit(furnish("."), "run", "--config=lora")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(furnished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "copy"))


def resume(steps=3, **flags):
    lit_reason("fit", output="run", ckpt_path="last", trainer__max_steps=steps, **flags)


def replace_weights(folder="model"):
    path = Path(folder, "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in load_file(path).items()}, path, {"format": "pt"})


def edit_lines(name, change):
    Path(name).write_text("".join(change(Path(name).read_text().splitlines(keepends=True))))


def mend_golds():
    edit_lines("val.jsonl", lambda lines: [line.replace('"1"}', '"3"}') for line in lines])


def shuffle():
    edit_lines("val.jsonl", reversed)


def edit_template():
    edit_lines("model/chat_template.jinja", lambda lines: ["Hello. ", *lines])


def held_out(step):
    return {row.question for row in read_evaluation(f"held/eval/step-{step:06d}").sets["holdout"]}


@pytest.mark.parametrize("released", [False, True], ids=["new", "format 1"])
def test_a_resume_without_one_row_holds_out_nothing_that_was_trained_on(released, capsys):
    save_problems(Path("many.jsonl"), 60)
    by = "position" if released else "content"
    fit("tiny.yaml", "held", data__train="many.jsonl", data__val="holdout", data__holdout_by=by, trainer__max_steps=1)
    if released:
        checkpoint = {key: value for key, value in last("held").items() if key not in ("holdout", "made_by", "place")}
        torch.save(checkpoint, "old.ckpt")
        Path("old.ckpt").replace("held/checkpoints/last.ckpt")
    edit_lines("many.jsonl", lambda lines: lines[1:])
    lit_reason("fit", output="held", ckpt_path="last", trainer__max_steps=2)
    assert held_out(2) == held_out(0) - {"What is 0 - 0 + 7?"}
    assert released or "Changed since the checkpoint: the training problems" in capsys.readouterr().err


def test_a_config_of_the_first_release_keeps_its_split():
    stored = Path(__file__).parents[1] / "fixtures/format-1/run/config.yaml"
    save_problems(Path("many.jsonl"), 40)
    lit_reason("validate", config=stored, data__train="many.jsonl", data__val="holdout", output="again")
    questions = [row.question for row in read_evaluation("again").sets["holdout"]]
    assert questions == [f"What is {n} - {n} + 7?" for n in (24, 26, 2, 16)]


@pytest.mark.parametrize(
    ("change", "named"),
    [(mend_golds, "golds"), (shuffle, "their order"), (replace_weights, "weights"), (edit_template, "tokenizer")],
)
def test_an_interrupted_evaluation_starts_anew_if_its_content_has_changed(change, named, monkeypatch, capsys):
    stop_after(monkeypatch, 2, CleanStop("stopped", status=1))
    status_of(lit_reason, "validate", config="tiny.yaml", output="broken")
    change()
    for output in ("broken", "whole"):
        lit_reason("validate", config="tiny.yaml", output=output)
    assert read_evaluation("broken").sets == read_evaluation("whole").sets
    assert named in capsys.readouterr().err


def test_an_interrupted_evaluation_starts_anew_if_its_checkpoint_was_trained_on(monkeypatch, capsys):
    shutil.copy("run/checkpoints/last.ckpt", "mine.ckpt")
    stop_after(monkeypatch, 2, CleanStop("stopped", status=1))
    status_of(lit_reason, "validate", ckpt_path="mine.ckpt", output="broken")
    torch.save(last("run") | {"state_dict": {n: 2 * t for n, t in last("run")["state_dict"].items()}}, "mine.ckpt")
    lit_reason("validate", ckpt_path="mine.ckpt", output="broken")
    assert "since it was interrupted (the checkpoint)" in capsys.readouterr().err


def test_a_fit_that_died_before_its_first_checkpoint_keeps_no_outdated_validation(monkeypatch, capsys):
    before_call(monkeypatch, BuiltinSampler, "sample", 1, raising(RuntimeError))
    with pytest.raises(RuntimeError):
        fit("tiny.yaml", "died")
    mend_golds()
    assert status_of(fit, "tiny.yaml", "died", ckpt_path="last") == 2
    assert "their golds" in capsys.readouterr().err


def test_an_interrupted_prediction_is_not_taken_up_under_another_template(monkeypatch, capsys):
    flags = {"config": "tiny.yaml", "data__predict": "val.jsonl", "output": "answers"}
    before_call(monkeypatch, BuiltinSampler, "stream", 2, raising(KeyboardInterrupt))
    status_of(lit_reason, "predict", **flags)
    edit_template()
    lit_reason("predict", **flags)
    assert "differs in the tokenizer" in capsys.readouterr().err
    assert Path("answers-2/predictions.jsonl").is_file()


def test_an_interrupted_evaluation_starts_anew_if_the_server_serves_another_model(monkeypatch, capsys):
    flags = {"config": "server", "sampler__route": "chat", "policy__name": "m", "data__val": "val.jsonl"}
    with FaultyServer(lambda _: "Answer1: \\boxed{1}") as server:
        stop_after(monkeypatch, 2, CleanStop("stopped", status=1), ServerSampler)
        status_of(lit_reason, "validate", **flags, sampler__urls=server.url, output="served")
        server.models = ["another"]
        lit_reason("validate", **flags, sampler__urls=server.url, output="served")
    assert "since it was interrupted (the served model)" in capsys.readouterr().err
    assert [body["model"] for body in server.requests][-5:] == ["another"] * 5


def test_other_weights_at_the_same_path_are_refused_and_moved_ones_are_not(capsys):
    shutil.copytree("model", "moved")
    replace_weights()
    config = Path("run/config.yaml").read_text()
    assert status_of(resume) == status_of(lit_reason, "validate", ckpt_path="run/checkpoints/last.ckpt") == 2
    assert capsys.readouterr().err.count("the weights in model have changed") == 2
    assert Path("run/config.yaml").read_text() == config
    resume(policy__name="moved")
    assert "start anew" not in capsys.readouterr().err


@pytest.mark.parametrize("released", [False, True], ids=["new", "format 1"])
def test_an_export_onto_unrelated_weights_is_refused(released, capsys):
    replace_weights(shutil.copytree("model", "other"))
    torch.save({key: value for key, value in last("run").items() if key != "made_by" or not released}, "mine.ckpt")
    assert status_of(lit_reason, "export", "mine.ckpt", base="other", output="exported") == 2
    assert "other does not hold the weights" in capsys.readouterr().err
    assert not Path("exported").exists()


def test_another_validation_set_starts_the_best_checkpoint_anew_and_keeps_the_old_one(monkeypatch, capsys):
    monkeypatch.setattr(
        evaluator, "headline", lambda e: {"accuracy": 0.9 - e.settings.step / 10, "tokens_per_problem": 5}
    )
    fit("tiny.yaml", "scored")
    best = Path("scored/checkpoints/best.ckpt").read_bytes()
    lit_reason("fit", output="scored", ckpt_path="last", trainer__max_steps=3, data__val="train.jsonl")
    said = capsys.readouterr().err
    assert "--data.val: val.jsonl -> train.jsonl" in said and "best.ckpt start anew" in said
    assert Path("scored/checkpoints/best-step-000002.ckpt").read_bytes() == best
    assert read_checkpoint(Path("scored/checkpoints/best.ckpt"))["global_step"] == 3
    assert read_metrics("scored")[-1]["val/objective"] == 1


def test_a_resume_with_fewer_prompts_a_step_goes_on_from_its_place(monkeypatch):
    collect, seeds = Collector.collect, []

    def noting(self, prompts, *arguments, **named):
        seeds.extend(prompt.seed for prompt in prompts)
        return collect(self, prompts, *arguments, **named)

    monkeypatch.setattr(Collector, "collect", noting)
    fit("tiny.yaml", "run-9", data__val="null", trainer__max_steps=4)
    whole, seeds[:] = seeds[:], []
    resume(4, data__val="null", data__prompts_per_step=1)
    resume(5, data__prompts_per_step=4)
    assert seeds == whole[6:]


def test_another_n_measures_an_auto_budget_again(monkeypatch, capsys):
    monkeypatch.setattr("lit_reason.callbacks.budget._median_length", lambda groups: 3 * len(groups[0].prompt.problems))
    fit(
        "tiny.yaml",
        "auto",
        budget__tokens="auto",
        budget__calibration_prompts=1,
        trainer__max_steps=1,
        data__val="null",
    )
    lit_reason("fit", output="auto", ckpt_path="last", trainer__max_steps=2, data__problems_per_prompt=2)
    assert [row["budget/tokens"] for row in read_metrics("auto")] == [3, 6]
    assert "measured again" in capsys.readouterr().err


def test_a_resume_that_takes_no_step_changes_no_file():
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    resume(2, optim__lr=0.5)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_last_means_the_run_that_this_command_made():
    first = Path("run/checkpoints/last.ckpt").read_bytes()
    fit("tiny.yaml", "run", "--config=lora", optim__lr=0.01, trainer__max_steps=1)
    fit("tiny.yaml", "run", "--config=lora", optim__lr=0.01, trainer__max_steps=3, ckpt_path="last")
    assert Path("run/checkpoints/last.ckpt").read_bytes() == first
    assert [row["step"] for row in read_metrics("run-2")] == [0, 1, 2, 3]
    assert yaml.safe_load(Path("run-2/config.yaml").read_text())["output"] == "run-2"


def test_a_finished_run_that_is_trained_on_under_other_settings_keeps_its_checkpoint(capsys):
    finished = Path("run/checkpoints/last.ckpt").read_bytes()
    resume(optim__lr=0.5)
    assert Path("run/checkpoints/last-step-000002.ckpt").read_bytes() == finished
    assert "--optim.lr: " in capsys.readouterr().err


def test_a_requeued_command_adds_its_reward_term_once_and_a_later_one_adds_to_it():
    adding = "--reward.terms+=lit_reason.rl.terms.{}".format
    for steps in (1, 2):
        flags = {"ckpt_path": "last", "trainer__max_steps": steps, "data__val": "null"}
        fit("tiny.yaml", "queued", adding("LengthPenalty"), "--reward.terms.weight=0.5", **flags)
    lit_reason("fit", adding("Format"), output="queued", ckpt_path="last", trainer__max_steps=3)
    terms = yaml.safe_load(last("queued")["config"])["reward"]["init_args"]["terms"]
    assert [term["class_path"].rpartition(".")[2] for term in terms] == ["LengthPenalty", "Format"]


def test_a_longer_time_limit_outdates_nothing_and_another_task_for_a_source_does(capsys):
    resume(task__timeout=120)
    assert "start anew" not in capsys.readouterr().err
    resume(4, data__val="[{source: val.jsonl, task: number}]")
    assert "best.ckpt start anew" in capsys.readouterr().err


def test_a_checkpoint_under_another_template_is_named_as_such(capsys, caplog):
    edit_template()
    lit_reason("validate", ckpt_path="run/checkpoints/last.ckpt")
    assert "since the checkpoint: the tokenizer" in capsys.readouterr().err
    lit_reason("export", "run", output="exported")
    assert "since the checkpoint: the tokenizer" in capsys.readouterr().err + caplog.text


def test_a_new_export_of_an_old_run_keeps_its_split():
    checkpoint = {key: value for key, value in last("run").items() if key not in ("holdout", "made_by", "task")}
    torch.save(checkpoint, "old.ckpt")
    lit_reason("export", "old.ckpt", output="exported")
    save_problems(Path("many.jsonl"), 40)
    flags = {"policy__name": "exported", "data__train": "many.jsonl", "budget__eval_tokens": 2}
    lit_reason("validate", output="by_name", **flags)
    lit_reason("validate", config="exported/lit_reason.yaml", output="by_config", **flags)
    for folder in ("by_name", "by_config"):
        questions = [row.question for row in read_evaluation(folder).sets["holdout"]]
        assert questions == [f"What is {n} - {n} + 7?" for n in (24, 26, 2, 16)]


def test_a_config_that_is_rewritten_keeps_its_text():
    config = yaml.safe_load(Path("tiny.yaml").read_text()) | {"task": "exact"}
    config["prompt"]["init_args"]["instruction"] = text = "Go \N{ROCKET}.\nNow."
    Path("exact.yaml").write_text(yaml.safe_dump(config))
    lit_reason("validate", config="exact.yaml", output="exact")
    assert yaml.safe_load(Path("exact/config.yaml").read_text())["prompt"]["init_args"]["instruction"] == text


def test_a_run_whose_template_changed_midway_is_not_compared_with_its_start(capsys):
    edit_template()
    resume()
    assert status_of(lit_reason, "compare", "run") == 4
    assert "because the tokenizer or the chat template of model has changed" in capsys.readouterr().out


def test_a_resume_on_mended_golds_shows_no_before_and_after(capsys):
    mend_golds()
    resume()
    assert "step 0" not in capsys.readouterr().out


def test_predict_takes_the_task_of_a_checkpoints_first_source():
    mixed = {"data__train": "[{source: train.jsonl, task: exact}]", "data__val": "null", "trainer__max_steps": 1}
    fit("tiny.yaml", "exact", **mixed)
    lit_reason("predict", ckpt_path="exact/checkpoints/last.ckpt", data__predict="val.jsonl", output="answers")
    assert json.loads(Path("answers/predict/settings.json").read_text())["task"] == "exact"


class Near(Grader):
    def __init__(self, digits: int = 3):
        super().__init__()
        self._tolerance = 10.0**-digits


def test_compare_sees_a_graders_own_arguments(capsys):
    for digits in (1, 2):
        lit_reason("validate", config="tiny.yaml", grader=f"{__name__}.Near", grader__digits=digits, output=digits)
    assert status_of(lit_reason, "compare", 1, 2) == 4
    assert "--grader changed from Near(digits=1) to Near(digits=2)" in capsys.readouterr().out


@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_a_lower_limit_that_cuts_the_thinking_shows_no_saving(opening, closing, capsys):
    words = [opening, "Answer1: \\boxed{7}", " Let me check.", closing, "So Answer1: \\boxed{7}", "<|end|>"]
    save_chain(Path("thinker"), {opening: 1.0}, {word: {after: 1.0} for word, after in itertools.pairwise(words)})
    save_problems(Path("sevens.jsonl"), 200)
    for limit in (9, 3):
        lit_reason(
            "validate",
            policy__name="thinker",
            data__val="sevens.jsonl",
            prompt__instruction="Go.",
            budget__eval_tokens=limit,
            output=limit,
        )
    capsys.readouterr()
    assert status_of(lit_reason, "compare", 9, 3, "--json") == 4
    found = json.loads(capsys.readouterr().out)
    assert (found["base"]["accuracy"]["value"], found["tuned"]["accuracy"]["value"]) == (1, 0)
    assert "token limit from 9 to 3 cut off 100%" in found["reasons"][0]
