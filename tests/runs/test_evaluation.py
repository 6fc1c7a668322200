import json
import re
from collections import Counter

import pytest

from lit_reason.errors import CleanStop
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.storage.evaluation import read_evaluation
from tests.guesser import fit, save_guesser, save_problems
from tests.runs.workshop import stop_after
from tests.tiny import lit_reason, read_metrics


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))


def test_several_sets_and_a_short_last_prompt_are_counted_by_problem(model, tmp_path):
    sets = [save_problems(tmp_path / "sevens.jsonl", 5), save_problems(tmp_path / "nines.jsonl", 2, gold="9")]
    flags = {"eval__samples": 4, "eval__problems_per_prompt": 2, "eval__temperature": 1, "budget__eval_tokens": 6}
    run = tmp_path / "run"
    lit_reason("validate", policy__name=model, data__val=json.dumps(list(map(str, sets))), output=run, **flags)
    (metrics,), (sevens, nines) = read_metrics(run), read_evaluation(run).sets.values()
    assert Counter(row.prompt_size for row in sevens) == {2: 16, 1: 4}
    for row in sevens:
        reply = "".join(r.response for r in sevens if (r.prompt, r.sample) == (row.prompt, row.sample))
        assert row.tokens == (reply.count("\n") + (not row.truncated)) / row.prompt_size  # each token is a line
        assert row.correct == (f"Answer {row.position + 1}: \\boxed{{7}}" in reply)
    right = Counter(row.problem for row in sevens if row.correct)
    assert 0 < right.total() < 20
    assert metrics["val/sevens/accuracy"] == pytest.approx(right.total() / 20)
    assert metrics["val/nines/accuracy"] == 0
    assert metrics["val/accuracy"] == pytest.approx(right.total() / 28)
    assert metrics["val/tokens_per_problem"] == pytest.approx(sum(row.tokens for row in sevens + nines) / 28)
    summary = json.loads((run / "eval/step-000000/summary.json").read_text())
    pass_at_2 = sum({1: 0.5, 2: 5 / 6, 3: 1, 4: 1}[count] for count in right.values()) / 7
    assert summary["all"]["pass_at_k"]["2"]["value"] == pytest.approx(pass_at_2)


def test_the_test_command_evaluates_a_checkpoint_on_the_test_sets(model, tmp_path, capsys):
    train, test = save_problems(tmp_path / "train.jsonl", 20), save_problems(tmp_path / "exam.jsonl", 3, first=50)
    sets = json.dumps(["holdout", str(test)])
    run = fit(model, train, tmp_path / "run", data__val=sets, data__test=test, eval__samples=8, optim__lr=0.01)
    assert "holdout/tokens per problem" in capsys.readouterr().out
    lit_reason("test", ckpt_path=run / "checkpoints/last.ckpt", output=tmp_path / "test")
    (metrics,) = read_metrics(tmp_path / "test")
    before, *_, after = (row.get("val/exam/tokens_per_problem") for row in read_metrics(run))
    assert metrics["step"] == 2
    assert metrics["test/tokens_per_problem"] == after != before
    assert read_evaluation(tmp_path / "test").settings.sets == {"exam": 3}


def test_an_interrupted_evaluation_goes_on_where_it_stopped(model, tmp_path, monkeypatch):
    flags = {"policy__name": model, "data__val": save_problems(tmp_path / "val.jsonl", 5), "budget__eval_tokens": 8}
    ended = stop_after(monkeypatch, 2, CleanStop("received SIGTERM", status=143))
    with pytest.raises(SystemExit, match="143"):
        lit_reason("validate", **flags, output=tmp_path / "run")
    assert len((tmp_path / "run/eval/step-000000/val.jsonl").read_text().splitlines()) == 2
    lit_reason("validate", **flags, sampler__kv_gib=0.01, output=tmp_path / "run")  # that changes no result
    assert len(ended) == 5
    lit_reason("validate", **flags, output=tmp_path / "run")  # it is finished now, so this one gets its own folder
    assert len(ended) == 10
    assert read_evaluation(tmp_path / "run").sets == read_evaluation(tmp_path / "run-2").sets


def test_a_long_evaluation_saves_and_logs_as_it_goes_in_one_stream(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lit_reason.evaluation.evaluator._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("lit_reason.evaluation.evaluator._SAMPLING_OVER_SAVING", 0)
    monkeypatch.setattr("lit_reason.evaluation.evaluator._SECONDS_BETWEEN_LINES", 0)
    rows, stream, saved = tmp_path / "run/eval/step-000000/val.jsonl", BuiltinSampler.stream, []

    def watched(*asked):
        saved.append([])
        for each in stream(*asked):
            yield each
            saved[-1].append(len(rows.read_text().splitlines()))

    monkeypatch.setattr(BuiltinSampler, "stream", watched)
    data = save_problems(tmp_path / "val.jsonl", 300)
    lit_reason("validate", policy__name=model, data__val=data, budget__eval_tokens=8, output=tmp_path / "run")
    assert saved == [list(range(1, 301))]
    assert re.search(r"evaluation 150/300: accuracy .* tokens/s, about .* left", capsys.readouterr().err)
