import io
import json

import pytest

from lit_reason import Predictor
from lit_reason.data.questions import QuestionTable
from lit_reason.predict.attempts import Attempt
from lit_reason.predict.folder import open_folder
from lit_reason.predict.input_rows import InputRows
from lit_reason.predict.journal import Journal
from lit_reason.predict.solver import Prediction
from lit_reason.sampling.builtin import BuiltinSampler
from tests.guesser import fit, save_guesser, save_problems
from tests.predict.scripted import Scripted, read_predictions, solution, write_rows
from tests.tiny import lit_reason


def predict(source, output, **flags):
    fixed = {"policy__name": "doubler", "sampler": "tests.predict.scripted.Scripted", "data__problems_per_prompt": 2}
    lit_reason("predict", data__predict=source, output=output, trainer__accelerator="cpu", **fixed | flags)


def test_a_row_comes_out_for_each_that_goes_in(tmp_path, capsys):
    (tmp_path / "in.csv").write_text(
        "id,Problem,answer,team\n007,Double 11 shy,x,a\n2,Double 12,,b\n3,,y,a\n4,Double 14,,a\n5,too,many,cells,here\n"
        "6,Double 16 hard,,\n"
    )
    predict(tmp_path / "in.csv", tmp_path / "run", data__owner_column="team")
    rows = read_predictions(tmp_path / "run")
    assert rows[0] == {"id": "007", "Problem": "Double 11 shy", "original_answer": "x", "team": "a"} | {
        "question": "Double 11 shy",
        "answer": "22",
        "reasoning": solution(1, 11).strip(),
        "tokens": 46,
        "prompt_tokens": 150,
        "attempts": 2,
        "error": None,
    }
    assert [row["answer"] for row in rows] == ["22", "24", None, "28", None, None]
    assert rows[2]["error"] == "line 4: no question" and rows[4]["error"].startswith("line 6: 5 cells under 4")
    assert sorted(Scripted.asked) == [[11], [11, 14], [12], [16], [16]]
    out, err = capsys.readouterr()
    assert "Answered 3 of 6 rows in 5 prompts, with 2 retried alone." in out
    assert "Tokens spent: 154 sampled (25.7 a row; 54 in retries) and 500 in prompts." in out
    assert "'answer' will be kept as 'original_answer'" in err and "1 row with no owner" in err
    summary = json.loads((tmp_path / "run" / "predict" / "summary.json").read_text())
    assert (summary["version"], summary["tokens"]) == (1, sum(row["tokens"] for row in rows))


def test_an_interrupted_prediction_goes_on_and_equals_an_unbroken_one(tmp_path, capsys):
    rows = [{"question": f"Double {n}{' shy' * (n % 3 == 0)}"} for n in range(10, 22)]
    source, run = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "run"
    predict(source, tmp_path / "unbroken")
    asked, spent = sorted(Scripted.asked), capsys.readouterr().out.splitlines()[:2]
    Scripted.asked.clear()
    for replies in (2, 5):  # among the 6 prompts, and then among the 4 retries
        Scripted.replies_left = replies
        with pytest.raises(SystemExit, match="130"):
            predict(source, run)
        assert not (run / "predictions.jsonl").exists()
        with (run / "predict" / "replies.jsonl").open("a") as file:
            file.write('{"retry": false, "last": false, "attem')
    predict(source.rename(tmp_path / "moved.jsonl"), run, sampler__concurrency=1)
    assert sorted(Scripted.asked) == asked
    assert read_predictions(run) == read_predictions(tmp_path / "unbroken")
    assert capsys.readouterr().out.splitlines()[:2] == spent


def test_other_questions_or_settings_start_afresh(tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"question": f"Double {n}"} for n in range(4)])
    Scripted.replies_left = 1
    with pytest.raises(SystemExit):
        predict(source, tmp_path / "run")
    write_rows(source, [{"question": f"Double {n}"} for n in (0, 1, 3, 2)])
    predict(source, tmp_path / "run", budget__eval_tokens=99)
    assert "run is unfinished, but differs in input, budget.eval_tokens" in capsys.readouterr().err
    assert [row["answer"] for row in read_predictions(tmp_path / "run-2")] == ["0", "2", "6", "4"]


def test_a_finished_folder_is_never_taken_again(tmp_path):
    first = open_folder(tmp_path / "run", {"input": "a"})
    assert open_folder(tmp_path / "run", {"input": "a"}).id == first.id
    first.mark("predict", finished=True)
    assert open_folder(tmp_path / "run", {"input": "a"}).path == tmp_path / "run-2"
    first.release()


def test_a_prediction_goes_on_under_a_policy_flag_that_changes_no_answer(tmp_path):
    first = open_folder(tmp_path / "run", {"policy": {"name": "a", "activation_checkpointing": False}})
    assert open_folder(tmp_path / "run", {"policy": {"name": "a", "activation_checkpointing": True}}).id == first.id
    assert open_folder(tmp_path / "run", {"policy": {"name": "b"}}).path == tmp_path / "run-2"
    first.release()


def test_a_damaged_reply_is_sampled_again_and_the_others_are_kept():
    file = io.BytesIO()
    journal = Journal(file, 3)
    for row in range(3):
        journal.add([Attempt(row, str(row), None, "", 10, 5)], retry=False, last=False)
    again = Journal(io.BytesIO(file.getvalue().replace(b'"row": 1', b"\0" * 8)), 3)
    assert (list(again.settled), again.spent.tokens, again.attempts(2)[0].answer) == ([1, 0, 1], 20, "2")


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        ('"question": " q ", "price": 0.10, "big": 1e400, "deep": {"a": [1.50, null]}', None),
        ('"question": "q", "x": NaN', '"question": "q", "x": null'),
        ('"question": 7, "problem": "q"', '"original_question": 7, "problem": "q", "question": "q"'),
        (
            '"question": "q", "tokens": 1, "original_tokens": 2',
            '"question": "q", "original_original_tokens": 1, "original_tokens": 2',
        ),
        (
            '"question": "q", "choices": ["x"]',
            '"original_question": "q", "choices": ["x"], "question": "q\\n(A) x"',
        ),
    ],
)
def test_the_inputs_own_cells_come_back_as_they_were_written(tmp_path, cells, kept):
    (tmp_path / "in.jsonl").write_text(f"{{{cells}}}\n")
    rows = InputRows(QuestionTable(str(tmp_path / "in.jsonl")), io.BytesIO())
    ((_, line),) = rows.lines([Prediction(rows.questions.problems[0].question, "A", "", 1, 2, 1, None)])
    assert line.startswith(f'{{{kept or cells}, "answer": "A", ')


def test_a_missing_owner_column_is_refused_before_anything_is_written(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        predict(write_rows(tmp_path / "in.jsonl", [{"question": "q"}]), tmp_path / "run", data__owner_column="team")
    assert "no column 'team'" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_checkpoint_its_export_and_the_api_agree_with_no_setting_repeated(tmp_path, monkeypatch):
    trained = {
        "prompt__instruction": "Guess.",
        "eval__problems_per_prompt": 2,
        "eval__temperature": 1,
        "optim__lr": 0.1,
    }
    model, problems = save_guesser(tmp_path / "base"), save_problems(tmp_path / "sums.jsonl", 8)
    run = fit(model, problems, tmp_path / "run", "--config=lora", trainer__max_steps=1, **trained)
    lit_reason("export", run, dtype="float32", output=tmp_path / "export")
    prompts, stream = [], BuiltinSampler.stream
    monkeypatch.setattr(
        BuiltinSampler,
        "stream",
        lambda self, asked, *rest: stream(self, (prompts.append(r) or r for r in asked), *rest),
    )

    common = {"data__predict": problems, "trainer__accelerator": "cpu"}
    lit_reason("predict", ckpt_path=run / "checkpoints" / "last.ckpt", output=tmp_path / "a", **common)
    lit_reason("predict", policy__name=tmp_path / "export", output=tmp_path / "b", **common)
    rows = read_predictions(tmp_path / "a")
    assert rows == read_predictions(tmp_path / "b") and {row["answer"] for row in rows} & {"7", "8"}
    with Predictor(tmp_path / "export", device="cpu") as predictor:
        found = predictor.predict(row["question"] for row in rows)
        texts = [predictor._solver.llm.source.tokenizer.decode(each.prompt_tokens.tolist()) for each in prompts]
    assert [(each.answer, each.reasoning) for each in found] == [(row["answer"], row["reasoning"]) for row in rows]
    assert all("system\nGuess.<|end|>" in text for text in texts) and {request.limit for request in prompts} == {12}
    assert sum("Problem 2:" in text for text in texts) == 3 * 4
