"""`compress` from end to end, on a model that dawdles at random and soon learns not to."""

import functools
import itertools
import json
import os
import shutil
import signal
from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback

from lit_reason import compare, compress
from lit_reason.compression import rounds
from lit_reason.errors import UserError
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.learner import Learner
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.tasks import MathTask
from lit_reason.workflows.compressing import judging
from tests.guesser import save_chain, save_problems
from tests.tiny import lit_reason, read_metrics

# A short run that has several steps to choose from.
SMALL = [
    "--config=brevity",
    *("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu", "--optim.lr=0.02"),
    *("--budget.tokens=24", "--budget.eval_tokens=48", "--data.prompts_per_step=4", "--prompt.instruction=Go."),
    *("--baselines.limits=[1]", "--baselines.problems_per_prompt=[]", "--baselines.allowance=4"),
]


class Interrupt(Callback):
    armed = False

    def on_train_batch_end(self, trainer, *_):
        if Interrupt.armed and trainer.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def dawdler(tmp_path_factory):
    """It says "hmm" a few times, and then always answers 7."""
    opening = "Answer1: \\boxed{"
    follows = {"hmm\n": {"hmm\n": 0.75, opening: 0.25}, opening: {"7}": 1.0}, "7}": {"<|end|>": 1.0}}
    return save_chain(tmp_path_factory.mktemp("dawdler"), {"hmm\n": 1.0}, follows)


@pytest.fixture
def sampled(monkeypatch):
    """Each rollout that an evaluation samples, as its prompt and seed."""
    seen, stream = [], BuiltinSampler.stream

    def counted(request):
        seen.extend((request.prompt_tokens.tobytes(), seed) for seed in request.seeds)
        return request

    monkeypatch.setattr(BuiltinSampler, "stream", lambda self, asked, *rest: stream(self, map(counted, asked), *rest))
    return seen


def questions(folder):
    return {row.question for rows in read_evaluation(folder).sets.values() for row in rows}


@pytest.mark.slow
def test_an_interrupted_run_goes_on_to_a_verdict_and_an_export(dawdler, tmp_path, sampled, capsys, monkeypatch):
    out, data = tmp_path / "out", save_problems(tmp_path / "sums.jsonl", 200)
    other = save_problems(tmp_path / "other.jsonl", 10, gold="8")
    flags = [*SMALL, f"--policy.name={dawdler}", f"--data.train={data}", f"--output={out}", "--margin=0.2"]
    flags += [f"--data.test={{source: {other}, task: number}}", f"--trainer.callbacks+={__name__}.Interrupt"]
    monkeypatch.setattr(Interrupt, "armed", True)
    with pytest.raises(SystemExit, match="143"):
        lit_reason("compress", *flags)
    assert not (out / "verdict.json").exists()
    progress = capsys.readouterr().err
    assert progress.index("The cost if every stage runs in full") < progress.index("Evaluating brief")
    Interrupt.armed = False
    saved = (last := out / "fit/checkpoints/last.ckpt").rename(tmp_path / "saved.ckpt")
    torch.save(read_checkpoint(saved) | {"made_by": {"training problems": "those of `fit`"}}, last)
    with pytest.raises(SystemExit, match="2"):
        lit_reason("compress", *flags)
    assert "perhaps on the test problems" in capsys.readouterr().err
    saved.replace(last)
    lit_reason("compress", *flags)
    summary, progress = capsys.readouterr()

    verdict = json.loads((out / "verdict.json").read_text())
    assert verdict["verdict"] == "shown"
    assert verdict["split"] == {"training": 114, "choosing": 20, "judging": 66, "test": 10}
    assert verdict["test"]["tuned"]["task"] == "number"
    assert verdict["test"]["tuned"]["accuracy"]["value"] == 0
    assert verdict["free_alternative"]["alternative"] == {"forced_1": 1}
    assert verdict["free_alternative"]["standing"] == "cheaper"
    assert "The second set" in (out / "report/report.html").read_text()
    assert "no part in training" in (out / "model/README.md").read_text()
    assert "Resuming after step 3" in progress and "Evaluating brief" not in progress
    assert not questions(out / "judging/trained") & questions(out / "fit")
    # A choosing problem is sampled for the base and at steps 2 and 4, and a judging problem for the two models.
    assert max(map(sampled.count, sampled)) == 3

    before = len(sampled)
    lit_reason("compress", *flags, time_limit="1h")
    assert capsys.readouterr().out == summary
    assert len(sampled) == before
    with pytest.raises(SystemExit, match="2"):
        lit_reason("compress", *flags, margin=0.3)
    assert "--margin: 0.2 -> 0.3" in capsys.readouterr().err

    shutil.rmtree(out / "model")
    torch.save({"weights": torch.ones(1)}, saved)
    saved.replace(out / "fit/checkpoints/best.ckpt")
    with pytest.raises(SystemExit, match="2"):
        lit_reason("compress", *flags)
    assert "the verdict would not be about the exported model" in capsys.readouterr().err


@pytest.mark.slow
def test_judging_in_rounds_stops_early_and_goes_on_after_an_interruption(dawdler, tmp_path, sampled, monkeypatch):
    """No reply is ever wrong. In an early round, n problems then rule out a loss of about 5.5 / n."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # it would take a third of the time
    monkeypatch.setattr(rounds, "_FEWEST_PROBLEMS", 30)
    monkeypatch.setattr(rounds, "_FEWEST_REPLIES", 60)
    monkeypatch.setattr(judging, "_FEWEST_FOR_RIVAL", 10)
    data, evaluate = [{"question": f"What is {n} - {n} + 7?", "answer": "7"} for n in range(100, 700)], judging.evaluate
    whole, cut = tmp_path / "whole", tmp_path / "cut"

    def run(output):
        return compress(dawdler, data, margin=0.1, output=output, flags=[*SMALL, "--general_instructions=false"])

    def stopping(llm, suite, folder, stream):
        def first_ten(*asked):
            yield from itertools.islice(stream(*asked), 10)
            raise UserError("the power is cut")

        in_second_round = folder.name == "trained" and len(suite.sets["problems"]) > 60
        return evaluate(llm, suite, folder, stream=first_ten if in_second_round else stream)

    with monkeypatch.context() as patched, pytest.raises(UserError, match="power"):
        patched.setattr(judging, "evaluate", stopping)
        run(cut)
    with pytest.raises(UserError, match="unfinished"):
        compare(cut)
    shutil.copytree(cut, whole, ignore=shutil.ignore_patterns("judging", ".candidate"))
    shutil.rmtree(whole / "rollouts")
    (whole / "compress.json").write_text(json.dumps(json.loads((cut / "compress.json").read_text()) | {"round": 0}))
    sampled.clear()
    result = run(whole)
    assert result.verdict == "shown" and "of at most 5" in result.summary
    times_sampled = Counter(sampled)

    assert run(cut).verdict == "shown"
    verdict = json.loads((whole / "verdict.json").read_text())
    assert 60 < verdict["split"]["judging"] == verdict["problems"] < 100  # of 229
    # Both models took each of a problem's two seeds once, and one of those replies was forced to an answer.
    assert Counter(times_sampled.values()) == {2: 2 * verdict["problems"], 1: verdict["problems"]}
    for name in ("base", "trained", "forced_1"):
        assert read_evaluation(cut / "judging" / name).sets == read_evaluation(whole / "judging" / name).sets
    assert read_evaluation(cut / "judging/forced_1").settings.samples == 1
    assert compare(cut).as_dict()["reasons"] == verdict["reasons"][:-1]  # that one is on the free alternative


@pytest.mark.slow
def test_from_python_a_run_that_changes_nothing_shows_nothing(dawdler, tmp_path, monkeypatch):
    class Mine(MathTask):
        pass

    def says_seven(completions, **_):
        return [float("7" in reply) for reply in completions]

    rows = [{"question": f"What is {n} - {n} + 7?", "answer": "7"} for n in range(40)]
    options = {"task": Mine(), "margin": 0.5, "output": tmp_path, "flags": [*SMALL, "--optim.lr=0"]}
    options["test"] = {"source": [{"question": "Which?"}], "task": says_seven}
    monkeypatch.setattr("lit_reason.workflows.compressing.measuring._FREE_SHARE", 100)  # to try them under any limit
    result = compress(dawdler, rows, time_limit="1s", **options)
    assert "no checkpoint saved tokens" in result.summary
    assert "The most promising free alternative is made to answer after 1 token" in result.summary
    assert (result.verdict, result.model, result.folder) == ("inconclusive", None, tmp_path)
    assert "Training ended after 1 step, to leave time to judge." in result.summary
    assert result.report.is_file()
    assert not any((tmp_path / name).exists() for name in ("model", "judging", "test", "general"))
    with pytest.raises(UserError, match=r"other settings .*problems"):
        compress(dawdler, rows[1:], **options)


def test_a_model_that_solves_nothing_is_not_trained(dawdler, tmp_path):
    data = save_problems(tmp_path / "eights.jsonl", 20, gold="8")
    with pytest.raises(UserError, match=r"solves almost nothing.* 0 of 16 .*'7' where the gold is '8'"):
        compress(dawdler, data, output=tmp_path / "out", flags=SMALL)
    assert not (tmp_path / "out/fit").exists()


@pytest.mark.slow
def test_the_default_recipe_samples_nothing_twice_after_an_interruption(dawdler, tmp_path, sampled, monkeypatch):
    flags = [*SMALL[1:], "--methods.problems=16", "--general_instructions=false", "--baselines.allowance=1"]
    run = functools.partial(compress, dawdler, save_problems(tmp_path / "sums.jsonl", 200), margin=0.2, flags=flags)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "learn", lambda *_: 1 / 0)
        run(output=tmp_path / "out")
    before = set(sampled)
    sampled.clear()
    result = run(output=tmp_path / "out")
    assert result.verdict == "shown"
    assert "Training ended after 1 step, which is all that its method takes." in result.summary
    assert len(before - set(sampled)) == 16 * 2  # the trained model is validated on the same prompts and seeds


@pytest.mark.slow
def test_a_time_limit_leaves_pruning_fewer_problems(dawdler, tmp_path):
    flags = [*SMALL[1:], "--general_instructions=false", "--baselines.allowance=1"]
    data = save_problems(tmp_path / "sums.jsonl", 60)
    result = compress(dawdler, data, margin=0.5, time_limit="0.01s", output=tmp_path / "out", flags=flags)
    assert read_metrics(result.folder / "fit")[-1]["train/groups_sampled"] == 16
