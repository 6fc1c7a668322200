import json
import threading

import pytest

from lit_reason import Predictor
from lit_reason.predict.solver import TOO_LONG
from lit_reason.sampling.server import ServerSampler
from tests.faulty_server import FAULTS, FaultyServer, solve_sums
from tests.predict.scripted import read_predictions, write_rows
from tests.tiny import byte_tokenizer, lit_reason

QUESTIONS = [f"{n} + 1000" for n in range(60)]
ANSWERS = [str(n + 1000) for n in range(60)]


def on_chat(server, size, **flags):
    return Predictor(
        "m", sampler=ServerSampler(server.url, route="chat", patience=2, **flags), problems_per_prompt=size
    )


def test_no_fault_loses_or_doubles_a_problem_or_gives_it_anothers_answer():
    with FaultyServer(faults=[each for fault in FAULTS for each in (fault, None)]) as server:
        found = on_chat(server, 3, concurrency=4).predict(QUESTIONS)
    assert not server.faults
    assert [(each.question, each.answer, each.attempts) for each in found] == [
        (question, answer, 1) for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]
    assert all(each.question in each.reasoning and each.reasoning.count("+") == 1 for each in found)


def test_a_slow_reply_holds_no_other_back():
    others_done = threading.Event()

    def answer(prompt):
        if "Problem 1: 59 +" in prompt:
            others_done.set()
        return solve_sums(prompt) if "Problem 1: 0 +" not in prompt or others_done.wait(10) else "Too late."

    with FaultyServer(answer) as server:
        found = on_chat(server, 1, concurrency=2).predict(QUESTIONS)
    assert [each.answer for each in found] == ANSWERS and len(server.requests) == 60


def test_a_question_that_is_too_long_for_the_server_stops_no_other():
    def refuse(body):
        too_long = len(body["messages"][-1]["content"]) > 500
        return (400, {"error": {"message": "This model's maximum context length is 512"}}) if too_long else None

    with FaultyServer(refuse=refuse) as server:
        found = on_chat(server, 2).predict(["1 + 2" + "?" * 600, "3 + 4", "5 + 6"])
    assert [each.answer or each.error for each in found] == [TOO_LONG, "7", "11"]


def test_a_prompt_that_a_filter_refuses_is_no_obstacle_to_going_on(tmp_path):
    def refuse(body):
        return "Problem 1: 0 +" in body["messages"][-1]["content"] and (400, {"error": {"code": "content_filter"}})

    source = write_rows(tmp_path / "in.jsonl", [{"question": question} for question in QUESTIONS[:6]])
    flags = ["--config=server", "--sampler.route=chat", "--sampler.concurrency=1", "--policy.name=m"]
    flags += [f"--data.predict={source}", "--data.problems_per_prompt=2", f"--output={tmp_path}"]
    with FaultyServer(refuse=refuse, faults=[None, None, (401, "")]) as server:
        with pytest.raises(SystemExit, match="2"):
            lit_reason("predict", *flags, sampler__urls=server.url)
        lit_reason("predict", *flags, sampler__urls=server.url)
    assert [row["answer"] or row["error"] for row in read_predictions(tmp_path)] == [TOO_LONG, *ANSWERS[1:6]]


def test_the_api_sends_trainings_tokens_and_keeps_the_servers_counts(tiny_llama):
    with FaultyServer(tokenizer=byte_tokenizer()) as server:
        found = Predictor(tiny_llama, server=server.url, problems_per_prompt=2).predict(["1 + 2", "3 + 4"])
    (request,) = server.requests
    assert [each.answer for each in found] == ["3", "7"]
    assert sum(each.prompt_tokens for each in found) == len(request["prompt"])
    assert sum(each.tokens for each in found) == len(solve_sums("Problem 1: 1 + 2 Problem 2: 3 + 4")) + 1


def test_a_dead_server_ends_in_one_line_and_another_takes_over(tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"question": question} for question in QUESTIONS])
    flags = ["--config=server", "--sampler.route=chat", "--sampler.patience=0.2", "--sampler.concurrency=2"]
    flags += ["--policy.name=m", f"--data.predict={source}", "--data.problems_per_prompt=3", f"--output={tmp_path}"]
    with FaultyServer(faults=[None] * 7 + ["drop"] * 1000) as dying, pytest.raises(SystemExit, match="2"):
        lit_reason("predict", *flags, sampler__urls=dying.url)
    said = capsys.readouterr().err
    assert "21 of 60 problems done" in said and "error: no usable reply within 0.2 s" in said
    with FaultyServer() as server:
        lit_reason("predict", *flags, sampler__urls=server.url)
    assert len(server.requests) == 20 - 7
    assert [row["answer"] for row in read_predictions(tmp_path)] == ANSWERS
    assert json.loads((tmp_path / "predict" / "summary.json").read_text())["prompts"] == 20
