"""Commands on logs, from end to end."""

import json

import pytest
import wandb

from lit_reason import compress
from lit_reason.storage.evaluation import read_evaluation
from tests.faulty_server import FaultyServer
from tests.guesser import fit, save_chain
from tests.logs.entries import pair, request, response, save
from tests.runs.offline_wandb import no_account, read_offline_runs
from tests.tiny import lit_reason

SECRET = "Zebulon"
ESSAY = f"{SECRET} has asked, and so I shall go through all of it."
SMALL = [
    "--methods.problems=48",
    *("--trainer.max_steps=4", "--trainer.val_check_interval=4", "--trainer.accelerator=cpu", "--optim.lr=0.003"),
    *("--budget.tokens=24", "--budget.eval_tokens=48", "--data.prompts_per_step=4", "--general_instructions=false"),
    *("--baselines.limits=[1]", "--baselines.problems_per_prompt=[]", "--baselines.allowance=1", "--margin=0.3"),
]


@pytest.fixture(scope="module")
def dawdler(tmp_path_factory):
    """It says "hmm" a few times, and then always answers 7."""
    follows = {"hmm\n": {"hmm\n": 0.75, "\\boxed{7}": 0.25}, "\\boxed{7}": {"<|end|>": 1.0}}
    return save_chain(tmp_path_factory.mktemp("dawdler"), {"hmm\n": 1.0}, follows)


def sevens(count):
    return [pair(f"{SECRET} has {n} - {n} + 7 pens. How many?", "So 0 + 7 = 7.", system=SECRET) for n in range(count)]


def on_server(server, *flags):
    return ["--config=server", "--sampler.route=chat", f"--sampler.urls={server.url}", "--policy.name=m", *flags]


@pytest.mark.slow
def test_compress_on_a_log_sees_that_its_prose_is_gone(dawdler, tmp_path, capsys):
    rows = sevens(90) + [pair(f"Tell me of the number {n}.", ESSAY) for n in range(10)]
    out, path = tmp_path / "out", save(tmp_path / "log.jsonl", rows)
    with pytest.raises(SystemExit, match="3"):
        lit_reason("compress", *SMALL, policy__name=dawdler, data__train=path, output=out)
    summary, progress = capsys.readouterr()
    verdict = json.loads((out / "verdict.json").read_text())
    assert (verdict["measure"], verdict["accuracy_change"]["value"]) == ("agreement", 0)
    assert (verdict["slices"][0]["name"], verdict["slices"][0]["state"]) == ("set prose_replies", "harmed")
    assert verdict["unscored_traffic"] == pytest.approx(0.1)
    assert "It does not speak for 10.0% of the log's requests" in summary and "--task=agree" in progress
    assert "accura" not in (summary + progress).lower()
    with FaultyServer(lambda text: ESSAY[:40] if text.startswith("Tell") else "7") as server:
        lit_reason("verify", out, sampler__urls=server.url, output=tmp_path / "verified")
    assert "Saving shown" in capsys.readouterr().out


@pytest.mark.slow
def test_compress_on_bare_requests_exports_none_of_their_text(dawdler, tmp_path):
    result = compress(dawdler, [{"request": row["request"]} for row in sevens(90)], output=tmp_path, flags=SMALL)
    assert result.verdict == "shown" and "agreement" in (result.model / "README.md").read_text()
    assert read_evaluation(tmp_path / "judging/trained").settings.task == f"agree(majority of 5 from {dawdler})"
    assert not [path.name for path in result.model.iterdir() if SECRET.encode() in path.read_bytes()]
    with FaultyServer(lambda _: "7") as server:  # it is verified with neither the log nor new references
        lit_reason("verify", tmp_path, sampler__urls=server.url, output=tmp_path / "verified")


@pytest.mark.slow
def test_a_constant_reply_does_not_win(tmp_path, capsys):
    """The starting model strays on the common reply so often that a constant one agrees more on the whole."""
    names = [f"item {n}" if n % 10 == 0 else "nothing" for n in range(300)]
    path = save(tmp_path / "log.jsonl", [pair(f"Find it in text {n}", name) for n, name in enumerate(names)])

    def starting(question):
        number = int(question.split()[-1])
        return f"<think>Let me see.</think>{'unsure' if number % 5 == 1 else names[number]}"

    for name, answer in (("base", starting), ("tuned", lambda _: "nothing")):
        with FaultyServer(answer) as server:
            lit_reason("validate", *on_server(server), data__val=path, output=tmp_path / name)
    assert "accura" not in "".join(capsys.readouterr()).lower()
    with pytest.raises(SystemExit, match="3"):
        lit_reason("compare", tmp_path / "base", tmp_path / "tuned", "--json")
    found = json.loads(capsys.readouterr().out)
    assert found["accuracy_change"]["value"] == pytest.approx(0.1)
    assert (found["slices"][0]["name"], found["slices"][0]["state"]) == ("reply = rare", "harmed")


@pytest.mark.slow
def test_baselines_of_a_hosted_model_on_a_batch(tmp_path, capsys):
    asked = [{"custom_id": str(n), "body": request(f"Is {n} a number?")} for n in range(40)]
    answered = [{"custom_id": str(n), "response": {"status_code": 200, "body": response("Yes")}} for n in range(40)]
    files = f"[{save(tmp_path / 'in.jsonl', asked)}, {save(tmp_path / 'out.jsonl', answered)}]"
    with FaultyServer(lambda text: "Yes" if "brief" in text else "<think>It has digits.</think>Yes") as server:
        flags = on_server(server, "--baselines.problems_per_prompt=[]", "--margin=0.3")
        lit_reason("baselines", *flags, data__val=files, output=tmp_path / "out")
    text = capsys.readouterr().out
    assert "Advice: use this prompt" in text and "agreement" in text and "accura" not in text.lower()


@pytest.mark.slow
def test_with_no_replies_the_reference_is_a_majority_of_other_samples(tmp_path):
    path = save(tmp_path / "questions.jsonl", [{"question": f"Is {n} a number?"} for n in range(3)])
    with FaultyServer(lambda _: "Yes") as server:
        for _ in range(2):
            flags = on_server(server, "--task=agree", "--eval.samples=2")
            lit_reason("validate", *flags, data__val=path, output=tmp_path / "out")
    seeds = [body["seed"] for body in server.requests if "number" in body["messages"][-1]["content"]]
    assert (len(seeds), len(set(seeds))) == (3 * (5 + 2 + 2), 3 * (5 + 2))
    evaluation = read_evaluation(tmp_path / "out")
    assert evaluation.settings.task == "agree(majority of 5 from m)"
    assert [(row.gold, row.correct) for row in evaluation.sets["questions"]] == [("Yes", True)] * 6


@pytest.mark.slow
def test_wandb_gets_a_logs_text_only_on_request(dawdler, tmp_path, monkeypatch):
    path = save(tmp_path / "log.jsonl", sevens(20))
    with no_account(monkeypatch, tmp_path):
        for name, flags in (("private", []), ("shared", ["--data.private=false"])):
            fit(dawdler, path, tmp_path / name, "--config=wandb", *flags, data__val="holdout", trainer__max_steps=1)
            wandb.teardown()
    (private,), (shared,) = (read_offline_runs(tmp_path / name) for name in ("private", "shared"))
    assert list(private.tables) == ["evaluation/summary"] and private.series("train/reward")
    assert SECRET in str(shared.tables["rollouts"])
    files = [path for path in (tmp_path / "private/wandb").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes() or b"Saved in" in path.read_bytes()]
