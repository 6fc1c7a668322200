"""What the release stored opens today, and interrupted work goes on to the result of that release's whole run.

These tests use only the command line, the Python API and the documented files. See the fixtures' commands.yaml.
"""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from lit_reason import Predictor, ReasoningModule
from tests.tiny import lit_reason, read_metrics

RELEASED = Path(__file__).parents[1] / "fixtures/released"
COMMANDS = yaml.safe_load((RELEASED / "commands.yaml").read_text())
WEIGHTS_WRITTEN_AT = 1_700_000_000  # `predict` has recorded it, and git does not keep it
METRICS = ("train/completion_tokens", "train/reward", "train/grad_norm", "val/accuracy", "val/tokens_per_problem")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    os.utime("model/model.safetensors", (WEIGHTS_WRITTEN_AT, WEIGHTS_WRITTEN_AT))


def run_again(command, output, *flags):
    lit_reason(command, *COMMANDS["common"].split(), *COMMANDS[command].split(), *flags, output=output)
    assert not Path(f"{output}-2").exists()
    assert json.loads(Path(output, "run.json").read_text())["finished"]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def replies(evaluation):
    [path] = Path(evaluation).glob("*.jsonl")
    names = ("problem", "sample", "question", "response", "correct", "tokens")
    return sorted([row[name] for name in names] for row in lines(path))


def weights(run):
    return ReasoningModule.load_from_checkpoint(f"{run}/checkpoints/last.ckpt").state_dict()


def assert_same_training(run, released):
    for row, expected in zip(read_metrics(run), read_metrics(released), strict=True):
        names = [name for name in METRICS if name in expected]
        assert [row[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-3)
    torch.testing.assert_close(weights(run), weights(released), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("run", "flags"), [("fit-interrupted", []), ("sharded", ["--trainer.strategy=auto"])])
def test_training_goes_on(run, flags):
    before = read_metrics(run)
    run_again("fit", run, "--ckpt_path=last", *flags)
    assert read_metrics(run)[: len(before)] == before  # the timings too, so those steps were not taken again
    assert_same_training(run, "fit")


@pytest.mark.parametrize(("run", "step"), [("fit", 4), ("sharded", 2)])
def test_a_checkpoint_gives_the_replies_of_its_own_validation(run, step):
    lit_reason("validate", ckpt_path=f"{run}/checkpoints/last.ckpt", trainer__accelerator="cpu", output="again")
    assert replies(f"again/eval/step-{step:06d}") == replies(f"{run}/eval/step-{step:06d}")


def test_a_run_exports_the_weights_that_it_did():
    lit_reason("export", "fit", dtype="float32", output="again")
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("export/model.safetensors"))


def test_an_export_is_evaluated_and_answers_with_its_own_settings():
    lit_reason("validate", config="export/lit_reason.yaml", policy__name="export", data__val="few.jsonl", output="a")
    assert replies("a/eval/step-000000") == replies("fit/eval/step-000004")
    with Predictor("export", device="cpu") as predictor:
        assert predictor.predict(["What is 3 + 4?"])[0].answer == "7"


@pytest.mark.parametrize(("command", "key"), [("baselines", "name"), ("scale", "budget")])
def test_measuring_goes_on(command, key):
    folder = f"{command}-interrupted"
    run_again(command, folder)
    for released in Path(command, command).iterdir():
        assert replies(Path(folder, command, released.name)) == replies(released)

    def table(run):
        with Path(run, f"{command}.csv").open() as file:
            return {(row[key], row["accuracy"], row["tokens_per_problem"]) for row in csv.DictReader(file)}

    assert table(folder) >= table(command)  # a later release may try more alternatives


def test_a_prediction_goes_on():
    saved = lines("predict-interrupted/predict/replies.jsonl")
    run_again("predict", "predict-interrupted")
    assert lines("predict-interrupted/predict/replies.jsonl")[: len(saved)] == saved
    for row, expected in zip(
        *map(lines, ("predict-interrupted/predictions.jsonl", "predict/predictions.jsonl")), strict=True
    ):
        assert row.items() >= expected.items()


def test_a_finished_prediction_is_left_as_it_is_and_its_config_runs_again():
    lit_reason("predict", config="predict/config.yaml")
    released = lines(RELEASED / "predict/predictions.jsonl")
    assert lines("predict/predictions.jsonl") == released
    assert [row["reasoning"] for row in lines("predict-2/predictions.jsonl")] == [row["reasoning"] for row in released]


def test_a_finished_compress_gives_its_result_and_keeps_its_model(capsys):
    run_again("compress", "compress")
    assert json.loads((RELEASED / "compress/compress.json").read_text())["summary"] in capsys.readouterr().out
    for name in ("verdict.json", "model/model.safetensors"):
        assert Path("compress", name).read_bytes() == (RELEASED / "compress" / name).read_bytes()


def assert_same_verdict(folder):
    """The trained model is now judged in bfloat16, so its replies may differ a little."""
    verdict, released = (json.loads(Path(each, "verdict.json").read_text()) for each in (folder, RELEASED / "compress"))
    assert (verdict["verdict"], verdict["step"]) == (released["verdict"], released["step"])
    assert replies(f"{folder}/judging/base") == replies(RELEASED / "compress/judging/base")
    assert verdict["token_ratio"]["value"] == pytest.approx(released["token_ratio"]["value"], abs=0.05)
    exported, exact = (load_file(Path(each, "model/model.safetensors")) for each in (folder, RELEASED / "compress"))
    torch.testing.assert_close(exported, exact, rtol=2**-7, atol=1e-3, check_dtype=False)


@pytest.mark.slow
def test_an_interrupted_compress_goes_on():
    run_again("compress", "compress-interrupted")
    assert_same_training("compress-interrupted/fit", "compress/fit")
    assert_same_verdict("compress-interrupted")


@pytest.mark.slow
def test_a_compress_that_has_lost_its_model_judges_the_new_export():
    settings = Path("compress/judging/trained/settings.json")
    judged = json.loads(settings.read_text())["made_by"]["weights"]
    shutil.rmtree("compress/model")
    run_again("compress", "compress")
    assert json.loads(settings.read_text())["made_by"]["weights"] != judged
    assert_same_verdict("compress")


@pytest.mark.slow
@pytest.mark.parametrize("folders", [["fit", "baselines", "scale"], ["compress"]])
def test_a_report_is_made(folders):
    lit_reason("report", *folders)  # in compress/ it replaces the release's own page and plots
    page = Path(folders[-1], "report/report.html").read_text("utf-8")
    assert "fewer tokens" in page


@pytest.mark.parametrize("folders", [["compress"], ["compress/judging/base", "compress/judging/trained"]])
def test_compare_gives_the_stored_figures(folders, capsys):
    lit_reason("compare", *folders, "--json", margin=0.3)
    found, released = json.loads(capsys.readouterr().out), json.loads(Path("compress/verdict.json").read_text())
    for name in ("accuracy_change", "token_ratio"):
        assert found[name]["value"] == pytest.approx(released[name]["value"])
