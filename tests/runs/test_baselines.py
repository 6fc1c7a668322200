"""`baselines` and budget forcing, from the command line."""

import csv
import json
import re
import shlex

import pytest

from lit_reason import Predictor
from lit_reason.analysis.runs import read_runs
from lit_reason.cli import main
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.runs.changes import changed_flags
from lit_reason.storage.evaluation import read_evaluation
from tests.faulty_server import FaultyServer
from tests.runs import thinker, workshop
from tests.runs.sums import write_sums
from tests.runs.thinker import TEMPLATE, Thinker, reply_to
from tests.tiny import byte_tokenizer, lit_reason, save_tiny_model

FORCED = len("\n</think>\n\nThe final answer is") + len(" 108") + 1  # 35
# Replies take 199 tokens, so the limits run from 25 to 199. An odd problem needs 7 + 40 tokens of thought.
EXPECTED = {
    "base": (1, 199),
    "brief": (1, 99),
    "brief_sentence": (1, 199),
    "forced_25": (0.5, 25 + FORCED),
    "forced_50": (1, 50 + FORCED),
    "forced_100": (1, 100 + FORCED),
    "forced_199": (1, 199),
    "no_thinking": (0.5, 4),
    "packed_2": (1, (196 + 2 * 18) / 2),
    "packed_4": (1, (196 + 4 * 18) / 4),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("thinker"), tokenizer=byte_tokenizer(TEMPLATE))


@pytest.fixture
def flags(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Thinker, "sampled", [])
    named = {"policy__name": model, "task": "number", "data__val": write_sums(tmp_path / "sums.csv", 40)}
    return named | {"sampler": "tests.runs.thinker.Thinker", "trainer__accelerator": "cpu", "budget__eval_tokens": 400}


def on_server(flags, server, route):
    return {name: value for name, value in flags.items() if name != "sampler"} | {
        "config": "server",
        "sampler__urls": server.url,
        "sampler__route": route,
    }


def read_table(folder):
    with (folder / "baselines.csv").open() as file:
        return {row["name"]: (float(row["accuracy"]), float(row["tokens_per_problem"])) for row in csv.DictReader(file)}


@pytest.mark.slow
def test_an_interrupted_table_goes_on_and_samples_the_full_rollouts_once(flags, tmp_path, capsys, monkeypatch):
    flags |= {"output": "free", "trainer__max_steps": 10, "budget__tokens": 150}
    monkeypatch.setattr(Thinker, "calls_left", 4)
    with pytest.raises(SystemExit):
        lit_reason("baselines", **flags)
    lit_reason("baselines", **flags, baselines__allowance=5)
    assert read_table(tmp_path / "free") == EXPECTED
    assert len(set(Thinker.sampled)) == len(Thinker.sampled)
    assert sum(length for _, length in Thinker.sampled) == 40 * (199 + 99 + 199 + 3 * 5 + 4 + 116 + 67)
    printed = capsys.readouterr().out
    assert "10 steps of 64 rollouts would sample up to about 96,000 tokens" in printed  # each fills the budget of 150
    assert "Advice: pack: --eval.problems_per_prompt=4" in printed
    assert (tmp_path / "free/baselines.png").read_bytes().startswith(b"\x89PNG")

    Thinker.sampled.clear()
    lit_reason("baselines", **flags, baselines__prompts="Be brief; `now`", baselines__allowance=9)
    assert {prompt.partition("?")[2] for prompt, _ in Thinker.sampled} == {
        "\n\nBe brief; `now`<|end|>\n<|start|>assistant\n"
    }
    assert "--prompt.brief_text='Be brief; `now`'" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="4"):  # 40 problems cannot show a margin of two points
        main(["compare", "free/baselines/base", "free/baselines/forced_50", "--json"])
    assert json.loads(capsys.readouterr().out)["token_ratio"]["value"] == pytest.approx(85 / 199)
    main(["compare", "free/baselines/base", "free/baselines/forced_50", "--margin=0.2"])


def test_it_keeps_within_four_evaluations_and_says_what_it_left_out(flags, tmp_path, capsys):
    lit_reason("baselines", **flags, output="free", baselines__prompts="[One., Two.]", baselines__limits="[50, 999]")
    printed = capsys.readouterr().out
    assert sum(length for _, length in Thinker.sampled) <= 4 * 40 * 199
    assert "packed_2" not in read_table(tmp_path / "free") and "forced_50" in read_table(tmp_path / "free")
    assert "No row for packed_2: it could take the sampled tokens past 4 times" in printed
    assert "No row for forced_999: its limit is above --budget.eval_tokens" in printed


@pytest.mark.parametrize(("dots", "has_row"), [(20, True), (380, False)])
def test_the_first_problems_of_a_row_show_whether_it_fits(flags, tmp_path, capsys, monkeypatch, dots, has_row):
    monkeypatch.setattr(thinker, "BRIEF_THOUGHT", dots)
    flags |= {"baselines__limits": "[]", "baselines__problems_per_prompt": "[]", "output": "free"}
    allowance = 1.5 if has_row else 2.5  # too little for a row as long as the base, and enough for one
    lit_reason("baselines", **flags, baselines__allowance=allowance)
    assert ("brief" in read_table(tmp_path / "free")) == has_row
    assert sum("Be brief" in prompt for prompt, _ in Thinker.sampled) == (40 if has_row else 4)
    spent = sum(length for _, length in Thinker.sampled)
    printed, progress = capsys.readouterr()
    assert spent <= allowance * 40 * 199 and f"Sampled about {spent:,} tokens" in printed
    assert progress.count("evaluation 40/40") == len(read_table(tmp_path / "free"))
    if not has_row:
        assert "to judge by 4 problems, so raise --baselines.allowance" in printed
        assert "lacks brief:" in read_runs([tmp_path / "free"])[0].notes[0]


def test_dear_endings_leave_room_for_both_prompts_and_three_limits(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(thinker, "reply_to", lambda _: "x" * 999)
    flags |= {"task": "math", "budget__eval_tokens": 100, "prompt__thinking": False}
    lit_reason("baselines", **flags, output="free")
    assert " ".join(read_table(tmp_path / "free")) == "base brief brief_sentence forced_12 forced_25 forced_50"
    assert sum(length for _, length in Thinker.sampled) <= 4 * 40 * 100


class Deaf(PromptFormat):
    def around(self, chat):
        return chat


def test_a_format_that_ignores_a_request_gets_no_row_for_it(flags, capsys):
    flags |= {"baselines__limits": "[]", "baselines__problems_per_prompt": "[]", "prompt": f"{__name__}.Deaf"}
    lit_reason("baselines", **flags, output="free")
    assert "No row for brief: it changes nothing in your --prompt format" in capsys.readouterr().out


def test_an_evaluation_from_before_forcing_goes_on(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(Thinker, "calls_left", 1)
    with pytest.raises(SystemExit):
        lit_reason("validate", **flags, output="old")
    for path in (tmp_path / "old/config.yaml", *tmp_path.glob("old/eval/*/settings.json")):
        path.write_text(re.sub(r",?\n +.?(brief_text|force_answer|answer_tokens).?: [^,\n]*", "", path.read_text()))
    assert changed_flags({}, {"budget": {"force_answer": True}}).keys() == {"--budget.force_answer"}
    lit_reason("validate", **flags, output="old")
    assert len(read_evaluation("old").sets["sums"]) == 40


def test_the_advised_command_trains_and_compare_sets_the_result_against_the_baselines(flags, tmp_path, capsys):
    flags |= {"data__train": flags["data__val"], "trainer__max_steps": 1, "data__prompts_per_step": 1}
    flags |= {"budget__tokens": 200, "rollout__group_size": 2, "baselines__problems_per_prompt": "[]"}
    lit_reason(
        "baselines",
        **flags,
        output="free",
        baselines__limits="[25]",
        baselines__hour_price=2,
        baselines__output_price=1,
    )
    printed = capsys.readouterr().out
    assert "Advice: use this prompt: --prompt.brief=true" in printed and "If it halves" in printed
    main(shlex.split(printed.partition("train with: lit-reason ")[2].splitlines()[0]))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="4"):
        main(["compare", "free", "runs/fit", "--json", "--plot=both.png"])
    found = json.loads(capsys.readouterr().out)["free_alternative"]
    assert (found["alternative"], found["problems"]) == ({"brief": 1}, 20)
    assert found["token_ratio"]["value"] == pytest.approx(199 / 99)
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["math", "exact"])
def test_a_forced_row_is_what_a_separate_run_gives_on_the_real_engine(tmp_path, capsys, task):
    flags = [f"--config={workshop.furnish(tmp_path)}", f"--task={task}", "--eval.samples=3", "--budget.answer_tokens=3"]
    only = ["--baselines.limits=[2]", "--baselines.problems_per_prompt=[]", "--baselines.allowance=9"]
    lit_reason("baselines", *flags, *only, output=tmp_path / "free")
    lit_reason("validate", *flags, budget__eval_tokens=2, budget__force_answer=True, output=tmp_path / "apart")
    reused, apart = (read_evaluation(tmp_path / name) for name in ("free/baselines/forced_2", "apart"))
    assert (reused.settings, reused.sets) == (apart.settings, apart.sets)
    assert any(row.truncated and row.tokens > 2 for row in apart.sets["val"])
    assert "No row for no_thinking: the model's chat template has no switch" in capsys.readouterr().out


@pytest.mark.slow
def test_a_server_that_takes_tokens_gives_the_same_table(flags, tmp_path):
    with FaultyServer(reply_to, byte_tokenizer(TEMPLATE)) as server:
        lit_reason("baselines", **on_server(flags, server, "completions"), output="free", baselines__allowance=5)
    assert read_table(tmp_path / "free") == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server_does", "message"),
    [("obey", None), ("ignore", "the server cannot turn thinking off"), ("not think", "the server's replies show no")],
)
def test_a_chat_server_gets_no_row_for_what_it_cannot_do(flags, tmp_path, capsys, server_does, message):
    def answer(asked):
        off = server_does == "obey" and not server.requests[-1]["chat_template_kwargs"]["enable_thinking"]
        return reply_to(f"{asked}assistant\n{'<think></think>' * (off or server_does == 'not think')}")

    def refuse(body):
        return (400, {"error": {"message": "unknown field: thinking"}}) if "thinking" in body else None

    with FaultyServer(answer, reasoning="reasoning_content", refuse=refuse) as server:
        lit_reason("baselines", **on_server(flags, server, "chat"), output="free", baselines__problems_per_prompt=[2])
        with pytest.raises(SystemExit, match="2"):
            lit_reason("validate", **on_server(flags, server, "chat"), budget__force_answer=True)
    printed, errors = capsys.readouterr()
    names = set(read_table(tmp_path / "free"))
    assert {"base", "brief"} <= names and not any(name.startswith("forced") for name in names)
    assert "a chat server cannot go on from a reply that was cut" in printed and "route=completions" in errors
    assert ("no_thinking" in names) == (message is None)
    assert message is None or f"No row for no_thinking: {message}" in printed


def test_chats_that_cannot_share_a_prompt_are_not_packed(flags, tmp_path, capsys):
    chats = [[{"role": "system", "content": f"{n}"}, {"role": "user", "content": f"What is {n} + 7?"}] for n in (2, 4)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"prompt": c, "answer": "0"}) + "\n" for c in chats))
    lit_reason("baselines", **flags | {"data__val": "chats.jsonl"}, output="free", baselines__limits="[]")
    printed = capsys.readouterr().out
    assert "No row for packed_2: the chats in chats cannot share a prompt" in printed
    assert "at or near zero accuracy" in printed and "Forecast" not in printed


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--baselines.hour_price=0", "above 0"),
        ("--baselines.problems_per_prompt=[1]", "numbers above 1"),
        ("--budget.force_answer=true", "tries forcing itself"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, tmp_path, capsys, flag, message):
    with pytest.raises(SystemExit, match="2"):
        lit_reason("baselines", flag, **flags, output="free")
    assert message in capsys.readouterr().err and not (tmp_path / "free").exists()


def test_predict_returns_the_forced_answers_that_validate_counts(flags, model, tmp_path):
    flags |= {"budget__eval_tokens": 30, "budget__force_answer": True, "eval__problems_per_prompt": 2}
    lit_reason("validate", **flags, output="scored")
    lit_reason("predict", **flags, data__predict=flags["data__val"], output="asked")
    asked = [json.loads(line) for line in (tmp_path / "asked/predictions.jsonl").read_text().splitlines()]
    rows = read_evaluation("scored").sets["sums"]
    assert [row.answer for row in rows] == [str(107 + n + n % 2) for n in range(40)]
    assert [each["answer"] for each in asked] == [r.answer for r in rows]
    second = len("\n\n### Problem 2\nThe final answer is") + 5
    assert {row.tokens for row in rows} == {(30 + FORCED + len("### Problem 1\n") + second) / 2}
    with Predictor(model, task="number", sampler=Thinker(), max_tokens=50, force_answer=True, device="cpu") as ask:
        (found,) = ask.predict(["What is 101 + 7?"])
    assert (found.answer, found.tokens, found.attempts, found.error) == ("108", 50 + FORCED, 1, None)
