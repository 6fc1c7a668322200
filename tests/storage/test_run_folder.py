import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from lit_reason.errors import UserError
from lit_reason.runs.opening import FolderChoice
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder

EVALUATION = Path(__file__).parents[1] / "fixtures/format-1/run/eval/step-000002"


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.path.mkdir()
    yield run
    run.release()


def config_named(name):
    return {"policy": {"name": name}, "data": {}, "ckpt_path": None}


def choose(run, command="fit", last=False, config="same"):
    folder, kept_step = FolderChoice(command, command == "fit", None, last, config_named(config)).choose(run.path)
    return folder.path.name, kept_step


def leave(run, command, finished):
    run.config.write_text(json.dumps(config_named("same")))
    run.mark(command, finished)


def test_a_schedulers_log_does_not_make_a_folder_taken(run):
    (run.path / "slurm-1.out").touch()
    assert [choose(run) for _ in range(3)] == [("run", None), ("run-2", None), ("run-3", None)]


def test_a_file_is_passed_over_and_a_folder_below_one_is_refused(run):
    (run.path / "file").touch()
    assert choose(RunFolder(run.path / "file")) == ("file-2", None)
    with pytest.raises(UserError, match="cannot make the folder"):
        choose(RunFolder(run.path / "file" / "run"))


def test_a_requeued_job_with_no_checkpoint_keeps_its_folder(run):
    run.claim()
    assert choose(run, last=True) == ("run", -1)
    leave(run, "fit", finished=False)
    assert choose(run, last=True) == ("run", 0)
    assert choose(run, last=True, config="other") == ("run", -1)
    assert choose(run) == ("run-2", None)


@pytest.mark.parametrize(("command", "finished"), [("fit", True), ("validate", False)])
def test_a_requeued_job_does_not_take_other_work(run, command, finished):
    leave(run, command, finished)
    with pytest.raises(UserError, match="holds other work"):
        choose(run, last=True)


def test_only_the_same_evaluation_goes_on_in_an_unfinished_folder(run):
    leave(run, "validate", finished=False)
    assert choose(run, "validate") == ("run", 0)
    assert choose(run, "validate", config="other") == ("run-2", None)


def test_a_living_runs_folder_is_not_shared(run):
    leave(run, "validate", finished=False)
    with FileLock(run.path / ".lock"):
        assert choose(run, "validate") == ("run-2", None)
        with pytest.raises(UserError, match="is in use"):
            choose(run, last=True)
    assert choose(run, "validate") == ("run", 0)


def test_rewinding_removes_only_later_steps_and_drafts(run):
    for step in (2, 3):
        replace_file(run.rollouts(step), "")
        shutil.copytree(EVALUATION, run.evaluation(step))
    for name in ("last.ckpt", "best.ckpt.lit-reason.partial"):
        replace_file(run.path / "checkpoints" / name, "")
    run.rewind(2)
    assert {path.name for path in run.path.glob("*/*")} == {"step-000002", "step-000002.jsonl", "last.ckpt"}


def test_rewinding_keeps_what_the_user_has_added(run):
    shutil.copytree(EVALUATION, run.evaluation(3))
    shutil.copytree(EVALUATION, run.path / "eval/step-000003.bak")
    for name in ("eval/step-000003/graded.jsonl", "rollouts/step-000003-read.jsonl", "checkpoints/a.ckpt.partial"):
        replace_file(run.path / name, "mine")
    before = set(run.path.rglob("*"))
    run.rewind(2)
    removed = {run.evaluation(3) / name for name in ("settings.json", "summary.json", "val.jsonl")}
    assert before - set(run.path.rglob("*")) == removed


@pytest.mark.parametrize("name", ["scale.csv", "baselines.png", "recommendation.txt", "verdicts.jsonl"])
def test_a_folder_that_holds_a_name_that_a_command_writes_is_taken(run, name):
    (run.path / name).write_text("mine")
    assert choose(run, "scale") == ("run-2", None)


def test_a_run_does_not_go_on_where_it_would_replace_its_own_input(run):
    leave(run, "fit", finished=False)
    shutil.copytree(EVALUATION, run.evaluation(0))
    data = {"train": [{"source": f"{run.evaluation(0)}/val.jsonl[:3]"}]}
    with pytest.raises(UserError, match=r"val\.jsonl is an input"):
        FolderChoice("fit", True, None, True, config_named("other") | {"data": data}).choose(run.path)
    methods = [{"init_args": {"replies": str(run.evaluation(0))}}]
    with pytest.raises(UserError, match=r"step-000000/settings\.json is an input"):
        FolderChoice("fit", True, None, True, config_named("other") | {"methods": methods}).choose(run.path)


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "upgrade lit-reason"), ('{"ver', "is damaged")])
def test_a_later_or_damaged_status_is_refused_but_does_not_stop_a_new_run(run, text, message):
    (run.path / "run.json").write_text(text)
    with pytest.raises(UserError, match=message):
        run.status()
    assert choose(run) == ("run-2", None)
