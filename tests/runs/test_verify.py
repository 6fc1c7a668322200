"""`verify` on the released `compress` folder, whose starting model takes 9 tokens to answer 7, against a mock."""

import json
import shutil
from pathlib import Path

import pytest

from lit_reason.storage.evaluation import read_evaluation
from tests.episodes import world
from tests.faulty_server import FaultyServer
from tests.guesser import save_problems
from tests.runs.test_compress import SMALL, dawdler  # noqa: F401
from tests.tiny import byte_tokenizer, lit_reason

RELEASED = Path(__file__).parents[1] / "fixtures/released"
RIGHT, WRONG = "Answer1: \\boxed{7}", "Answer1: \\boxed{8}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Without its data, its starting model and its checkpoints, as in a team's CI."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(RELEASED / "compress", "run", ignore=shutil.ignore_patterns("*.ckpt", "*.safetensors"))


def serving(reply, **options):
    return FaultyServer(lambda _: reply, byte_tokenizer(words=[RIGHT, WRONG, "hmm\n"]), **options)


def verified(capsys, run, server, *flags):
    status = 0
    try:
        lit_reason("verify", run, "--json", f"--sampler.urls={server.url}", *flags)
    except SystemExit as stop:
        status = stop.code
    printed, said = capsys.readouterr()
    return status, json.loads(printed) if printed else said


def test_the_server_is_asked_what_was_judged_and_asked_again_each_time(run, capsys):
    judged = read_evaluation("run/judging/trained").sets["sums"]
    with serving(RIGHT) as server:
        status, record = verified(capsys, run, server)
    assert (status, record["verdict"], record["margin"], record["problems"]) == (0, "shown", 0.3, 24)
    assert record["tuned"]["tokens_per_problem"]["value"] == 2
    assert sorted(body["messages"][1]["content"] for body in server.requests) == sorted(
        f"Problem 1: {row.question}" for row in judged
    )
    asked = {(body["messages"][0]["content"], body["temperature"], body["max_tokens"]) for body in server.requests}
    assert asked == {("Go.", 0.6, 24)}
    assert "not the one that was judged on 24 of 24 problems" in record["notes"][-1]  # the mock has no template

    with serving(WRONG, models=["short:latest"]) as server:
        status, record = verified(capsys, run, server, "--config", "server", "--sampler.model=short")
    assert (status, record["verdict"]) == (3, "worse")
    assert Path("runs/verify-2/eval/judging").is_dir()


def test_a_server_that_saves_nothing_does_not_pass(run, capsys):
    with serving("hmm\n" * 7 + RIGHT) as server:
        status, record = verified(capsys, run, server, "--eval.samples=3", "--sampler.route=completions")
    assert (status, record["verdict"], len(server.requests)) == (4, "inconclusive", 72)
    assert "as many tokens as the one that was judged" in record["notes"][-1]


def test_the_rule_is_that_of_the_round_that_ended_judging(run, capsys):
    """As a single test, 24 right replies rule out a loss of 13 points. With a thousandth of its errors they do not."""
    state = json.loads(Path("run/compress.json").read_text())
    rounds = [{"problems": size, "samples": 2, "shown": share, "worse": 0.5} for size, share in ((24, 1e-3), (48, 0.9))]
    Path("run/compress.json").write_text(json.dumps(state | {"rounds": rounds, "round": 0}))
    with serving(RIGHT) as server:
        assert verified(capsys, run, server, "--margin=0.2")[0] == 4
        Path("run/compress.json").write_text(json.dumps(state | {"rounds": rounds, "round": 1}))
        assert "has not finished judging" in verified(capsys, run, server)[1]
    assert len(server.requests) == 48


def test_a_server_need_not_clear_its_slices_for_rounds_that_will_never_come(run, capsys):
    state = json.loads(Path("run/compress.json").read_text())
    rounds = [{"problems": size, "samples": 2, "shown": 0.5, "worse": 0.5} for size in (24, 4800)]
    Path("run/compress.json").write_text(json.dumps(state | {"rounds": rounds, "round": 0}))
    with serving(RIGHT) as server:
        status, record = verified(capsys, run, server, "--margin=0.2")
    assert "`compress` was inconclusive" in " ".join(record["notes"])
    assert status == 0


def test_a_long_prompt_shortens_only_its_own_reply(run, capsys):
    """A lower limit for all would cut replies that the starting model could finish, and pass for a saving."""
    lengths = {row.question: row.prompt_tokens for row in read_evaluation("run/judging/trained").sets["sums"]}
    window = int(max(lengths.values())) + 23
    config = Path("run/model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": window}))
    with serving(RIGHT) as server:
        verified(capsys, run, server)
    limits = {body["messages"][1]["content"].partition(": ")[2]: body["max_tokens"] for body in server.requests}
    assert limits == {question: min(24, window - length) for question, length in lengths.items()}
    assert set(limits.values()) == {23, 24}


def test_a_draft_in_thinking_that_the_template_opened_is_no_answer(run, capsys):
    template = Path("run/model/chat_template.jinja")
    template.write_text(template.read_text().replace("assistant\n", "ai\n<think>"))  # it is as long
    with serving(RIGHT + "\n" + "hmm\n" * 30) as server:
        assert verified(capsys, run, server)[1]["tuned"]["accuracy"]["value"] == 0
        server.answer = lambda _: RIGHT  # as from a server that strips an empty think block
        assert verified(capsys, run, server)[1]["tuned"]["accuracy"]["value"] == 1


def test_bad_input_is_refused_before_anything_is_asked(run, capsys):
    config = Path("run/fit/config.yaml")
    Path("mine.yaml").write_text("prompt: {init_args: {instruction: Stop.}}")
    with serving(RIGHT) as server:
        for folder, flags, said in (
            ("run/fit", [], "no finished folder of `compress`"),
            (run, ["run"], "nrecognized"),
            (run, ["--eval.temperature=0"], "--eval.temperature=0"),
            (run, ["--slices=topic"], "no column 'topic'"),
            (run, ["--config=mine.yaml"], "cannot set --prompt.instruction"),
        ):
            status, error = verified(capsys, folder, server, *flags)
            assert status == 2 and said in error
        config.write_text(config.read_text().replace("instruction: Go.", "instruction: No."))
        assert "cannot be compared" in verified(capsys, run, server)[1]
        config.write_text(config.read_text().replace("lit_reason.grading.grader.Grader", "theirs.Grader"))
        assert "--trust_code" in verified(capsys, run, server)[1]
    assert not server.requests and not Path("runs").exists()


def test_an_agent_is_verified_on_whole_episodes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer(world.TEMPLATE).save_pretrained("model")
    rows = [json.dumps({"question": f"Double {n}.", "answer": 2 * n}) + "\n" for n in range(100, 140)]
    Path("doubles.jsonl").write_text("".join(rows))
    named = {"policy__name": "model", "task": "number", "task__tools": f"{world.__name__}.TOOLS", "eval__samples": 1}
    named |= {"data__train": "doubles.jsonl", "data__val": "doubles.jsonl", "margin": 0.3}
    lit_reason("validate", f"--sampler={world.__name__}.Careful", **named, output="run/fit")
    for side in ("base", "trained"):
        shutil.copytree(read_evaluation("run/fit").folder, f"run/judging/{side}")
    Path("run/compress.json").write_text('{"config": {"margin": 0.3}}')

    def answer(said):
        return said if said.isdigit() else world.call("double", number=int(said[7:10]))

    capsys.readouterr()
    with FaultyServer(answer) as server:
        status, record = verified(capsys, "run", server)
    assert (status, record["episodes"]["turns"]["tuned"]["value"]) == (0, 2)
    assert "not compared with the judged ones" in record["notes"][-1]


def is_seven(completions, wanted, **_):
    return [float(f"{{{digit}}}" in str(reply)) for reply, digit in zip(completions, wanted, strict=True)]


@pytest.mark.slow
def test_a_reward_function_gets_its_columns_and_other_skills_have_a_say(dawdler, tmp_path, capsys, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"question": f"What is {n} - {n} + 7?", "answer": "7", "wanted": 7}) + "\n" for n in range(100)]
    (data := Path("sums.jsonl")).write_text("".join(rows))
    save_problems(Path("other.jsonl"), 20, first=500)
    named = {"policy__name": dawdler, "data__train": data, "data__test": "{source: other.jsonl, task: number}"}
    lit_reason("compress", *SMALL, **named, task=f"{__name__}.is_seven", margin=0.3, output="run")
    closing = capsys.readouterr().out
    assert "vllm serve run/model " in closing and "lit-reason verify run " in closing

    data.rename("moved.jsonl")
    with serving(RIGHT) as server:
        assert "needs the run's data" in verified(capsys, "run", server)[1]
        Path("grown.jsonl").write_text("".join([*reversed(rows), rows[0].replace("0 - 0", "200 - 200")]))
        assert verified(capsys, "run", server, "--data.train=grown.jsonl")[0] == 0
        Path("shrunk.jsonl").write_text("".join(rows[:20]))
        assert "no longer has the test problem" in verified(capsys, "run", server, "--data.train=shrunk.jsonl")[1]
        # A set of --data.test was asked without the run's instruction.
        server.answer = lambda question: WRONG if question.startswith("What is 5") and len(question) > 20 else RIGHT
        status, record = verified(capsys, "run", server, "--data.train=moved.jsonl")
    assert status == 3 and "set other" in record["reasons"][0]
    assert {len(body["messages"]) for body in server.requests if "510 - 510" in body["messages"][-1]["content"]} == {1}
