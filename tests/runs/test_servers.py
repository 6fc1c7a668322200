"""The commands with a server's sampler."""

import json
from pathlib import Path

import pytest

from lit_reason.storage.evaluation import read_evaluation
from tests.faulty_server import FAULTS, FaultyServer, solve_sums
from tests.tiny import lit_reason

KEY = "sk-test-0123456789abcdef"


@pytest.fixture
def flags(tmp_path):
    rows = ({"question": f"{n} + 1", "answer": str(n + 1)} for n in range(10))
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    named = {"config": "server", "sampler__route": "chat", "sampler__patience": 2, "policy__name": "m"}
    return named | {"data__val": tmp_path / "sums.jsonl", "output": tmp_path / "run"}


def error_of(capsys, command, **flags):
    with pytest.raises(SystemExit, match="2"):
        lit_reason(command, **flags)
    return capsys.readouterr().err.splitlines()[-1]


def test_a_faulty_chat_server_is_evaluated_with_no_local_file_and_the_key_is_kept_nowhere(flags, monkeypatch, capsys):
    monkeypatch.setenv("LIT_REASON_API_KEY", KEY)
    faults = [(503, f"no room for {KEY}"), *FAULTS]
    with FaultyServer(lambda prompt: f"{KEY}\n{solve_sums(prompt)}", faults=faults) as server:
        lit_reason("test", **flags, sampler__urls=server.url, eval__problems_per_prompt=3, eval__samples=2)
    rows = read_evaluation(flags["output"]).sets["sums"]
    assert [(row.question, row.answer) for row in rows] == [(f"{n} + 1", str(n + 1)) for n in range(10) for _ in "ab"]
    chats = {body["seed"]: [message["content"] for message in body["messages"]] for body in server.requests}.values()
    assert sum(row.prompt_tokens for row in rows) == pytest.approx(sum(len("".join(chat)) for chat in chats))
    assert sum(row.tokens for row in rows) == pytest.approx(sum(len(KEY + solve_sums(c[-1])) + 2 for c in chats))
    printed, files = "".join(capsys.readouterr()), filter(lambda path: path.is_file(), flags["output"].rglob("*"))
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert f"The key in LIT_REASON_API_KEY goes to {server.url}" in printed
    assert KEY not in printed + "".join(path.read_text() for path in files)


def test_an_evaluation_goes_on_when_its_server_is_back(flags, capsys):
    with FaultyServer(faults=[None] * 4 + ["drop"] * 999) as server:
        flags["sampler__urls"] = server.url
        error = error_of(capsys, "validate", **flags | {"sampler__patience": 0.05})
        assert error.startswith(f"error: no usable reply within 0.05 s from {server.url}")
        server.faults.clear()
        first, asked = [body["seed"] for body in server.requests[:4]], len(server.requests)
        lit_reason("validate", **flags)
    later = {body["seed"] for body in server.requests[asked:]}
    assert (len(later), later.isdisjoint(first)) == (6, True)
    assert [row.correct for row in read_evaluation(flags["output"]).sets["sums"]] == [True] * 10


@pytest.mark.slow
def test_scale_asks_for_each_model_by_name_and_never_takes_one_for_two(flags, capsys):
    flags |= {"scale__models": "[a, b]", "scale__problems_per_prompt": [5]}
    with FaultyServer(models=["a"]) as server:
        assert "one served model" in error_of(capsys, "scale", **flags, sampler__urls=server.url)
        server.models = ["a", "b", "m"]
        lit_reason("scale", **flags, sampler__urls=server.url)
    assert [body["model"] for body in server.requests] == ["a", "a", "b", "b"]


def test_what_cannot_work_is_refused_before_anything_is_sent_or_written(flags, tmp_path, capsys):
    with FaultyServer() as server:
        flags["sampler__urls"] = server.url
        assert "cannot train" in error_of(capsys, "fit", **flags)
        checkpoint = Path(__file__).parents[1] / "fixtures/format-1/run/checkpoints/last.ckpt"
        assert "export the checkpoint" in error_of(capsys, "validate", **flags, ckpt_path=checkpoint)
        no_tokenizer = flags | {"sampler__route": "completions", "policy__name": tmp_path}
        assert "--sampler.route=chat" in error_of(capsys, "validate", **no_tokenizer)
        error = error_of(capsys, "validate", **flags | {"sampler__urls": f"{server.url}?key={KEY}"})
    assert "put the key in LIT_REASON_API_KEY" in error
    assert KEY not in error
    assert not server.requests
    assert not flags["output"].exists()
