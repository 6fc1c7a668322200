"""Whole runs on the `vllm` on the PATH. A start takes most of a minute, so there are four."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from lightning.pytorch import Trainer
from transformers import AutoTokenizer

from lit_reason import BudgetEnforcer, ProblemDataModule, ReasoningModule
from lit_reason.sampling.sampler import Workload
from lit_reason.sampling.vllm import VllmSampler
from lit_reason.storage.evaluation import read_evaluation
from tests.guesser import fit, save_guesser, save_problems
from tests.processes import wait_until, working_in
from tests.runs.workshop import last, start_process
from tests.serve.running import content, with_command
from tests.tiny import lit_reason, load_policy, read_metrics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("vllm"), reason="there is no `vllm` program on the PATH"),
]
KINDS = {"full": ["--optim.lr=0.004"], "lora": ["--config=lora", "--optim.lr=0.005"]}
RECIPE = [
    "--config=bcr",
    "--config=vllm",
    "--sampler.folder=handed",
    "--sampler.max_gap=0.001",
    "--prompt.instruction=Go.",
]
SIZES = {"data__problems_per_prompt": 2, "data__prompts_per_step": 1, "rollout__group_size": 20, "budget__tokens": 6}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its generation config would open a gap, were it to leak into the sampling."""
    folder = save_guesser(tmp_path_factory.mktemp("guesser"))
    config = json.loads((file := folder / "generation_config.json").read_text())
    file.write_text(json.dumps(config | {"do_sample": True, "top_k": 1, "min_p": 0.9, "repetition_penalty": 9.0}))
    return folder


@pytest.fixture(scope="module")
def shared(model):
    """To the runs it is someone else's server, which shares their GPU."""
    with VllmSampler(launch=True, args="--enable-sleep-mode --generation-config auto") as owner:
        owner.servers.open(load_policy(model, lora_rank=16), Workload())
        with httpx.Client(base_url=owner.servers.replicas.urls[0].removesuffix("/v1"), trust_env=False) as client:
            client.timeout = httpx.Timeout(120)
            yield client, state_of(client)


@pytest.fixture
def url(shared, tmp_path):
    """Every test must leave the server as it found it."""
    client, found = shared
    save_problems(tmp_path / "sevens.jsonl", 2)
    with contextlib.chdir(tmp_path):
        yield str(client.base_url)
        assert not list(Path().glob("handed/*"))
    assert state_of(client) == found


def state_of(client):
    assert client.get("/is_sleeping").json() == {"is_sleeping": False}
    reply = client.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 3, "seed": 0}).json()
    weights = client.post("/weight_checker", json={"action": "checksum"}).json()["checksums"]
    names = [card["id"] for card in client.get("/v1/models").json()["data"]]
    return reply["choices"][0]["text"], weights, names, client.get("/weight_info").json()["weight_version"]


def train(model, kind, *flags, **named):
    return fit(model, "sevens.jsonl", Path("run"), *RECIPE, *KINDS[kind], *flags, **SIZES | named)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_reward_rises(model, url, kind, lag):
    evaluation = {"data__val": "sevens.jsonl", "eval__samples": 16, "eval__problems_per_prompt": 2}
    run = train(model, kind, sampler__urls=url, rollout__lag=lag, trainer__max_steps=10, **evaluation)
    before, *steps = read_metrics(run)
    assert steps[0]["train/reward"] < 0.7 < 0.9 < np.mean([row["train/reward"] for row in steps[-2:]])
    assert before["val/accuracy"] < 0.65 < 0.85 < steps[-1]["val/accuracy"]
    assert all(row["train/sampler_gap"] < 1e-3 for row in steps)
    if lag:
        assert [row["train/lag"] for row in steps] == [0] + [1] * 9
        assert steps[1]["train/lag_drift"] > 0.01


def test_baselines_and_forced_answers(model, url):
    """Rollouts that are cut afterwards must give what a lower limit gives."""
    named = {"policy__name": model, "data__val": "sevens.jsonl", "sampler__urls": url, "trainer__accelerator": "cpu"}
    named |= {"eval__samples": 3, "eval__problems_per_prompt": 1, "budget__answer_tokens": 2}
    tried = {"baselines__limits": "[1]", "baselines__problems_per_prompt": "[2]", "baselines__allowance": 99}
    lit_reason("baselines", *RECIPE, **named | tried, budget__eval_tokens=6, output="free")
    lit_reason("validate", *RECIPE, **named, budget__eval_tokens=1, budget__force_answer=True, output="forced")
    assert {"base", "brief", "forced_1", "packed_2"} < {each.name for each in Path("free/baselines").iterdir()}
    rows = read_evaluation("forced").sets["sevens"]
    assert rows == read_evaluation("free/baselines/forced_1").sets["sevens"]
    assert len(rows) == 6 and all(row.response.startswith("### Problem 1\n") and row.tokens > 2 for row in rows)


@pytest.mark.parametrize("back_end", ["vllm", "server"])
def test_the_openai_client_is_answered_through_the_gateway(model, url, back_end):
    """The model gives up after one problem half of the time, so some of the eight are asked again."""

    def use(caller, _):
        replies = caller.together([f"What is {n} - {n} + 7?" for n in range(8)], temperature=1, top_p=1)
        turns = [{"role": role, "content": "Go."} for role in ("user", "assistant", "user")]
        chunks = list(caller.ask(turns, stream=True, max_tokens=40, temperature=1))
        return replies, chunks, caller.metric("pack_size_bucket", le="1.0"), caller.metric("pack_size_count")

    flags = RECIPE[1:] if back_end == "vllm" else ["--config=server"]
    named = {"policy__name": model, "sampler__urls": url, "data__problems_per_prompt": 2, "budget__eval_tokens": 40}
    replies, chunks, alone, prompts = with_command(use, *flags, **named, hold_ms=60_000)
    assert prompts - alone == 4
    assert all(re.match(r"(hmm\d\n)*Answer: \\boxed\{[78]\}", content(each)) for each in replies)
    assert all(each.usage.completion_tokens >= 2 for each in replies)
    assert "".join(each.choices[0].delta.content or "" for each in chunks).startswith("### Problem 1\n")


def test_an_error_under_a_users_own_trainer(model, url):
    def fails_later(completions, trainer_state, **_):
        if trainer_state.global_step:
            raise KeyboardInterrupt
        return [float(n % 2) for n in range(len(completions))]

    module = ReasoningModule(model, task=fails_later, sampler=VllmSampler(url, "handed"))
    trainer = Trainer(max_steps=3, accelerator="cpu", callbacks=[BudgetEnforcer(6)], logger=False)
    with pytest.raises(SystemExit):
        trainer.fit(module, ProblemDataModule(train="sevens.jsonl", val=None, prompts_per_step=1))
    assert trainer.global_step == 1


def _signalled(command, model, url):
    """SIGTERM arrives while the server holds the run's weights."""
    name = "sample" if command == "fit" else "stream"
    ask = getattr(VllmSampler, name)
    setattr(VllmSampler, name, lambda *arguments: os.kill(os.getpid(), signal.SIGTERM) or ask(*arguments))
    if command == "fit":
        train(model, "lora", sampler__urls=url, rollout__lag=1)
    lit_reason(command, *RECIPE, policy__name=model, data__predict="sevens.jsonl", sampler__urls=url)


@pytest.mark.parametrize("command", ["fit", "predict"])
def test_a_signal(model, url, command):
    process = start_process(_signalled, command, model, url)
    process.join(600)
    assert process.exitcode == 143


def test_a_launched_server_is_killed_and_then_the_trainer(model, url):
    def steps_done():
        assert trainer.poll() is None
        return len(list(Path("run").glob("rollouts/*.jsonl")))

    named = SIZES | {"policy__name": model, "data__train": "sevens.jsonl", "data__val": "null", "output": "run"}
    named |= {"reward": "tests.families.Alternating", "rollout__group_size": 4, "checkpoint__every_steps": 1}
    flags = [*RECIPE, "--sampler.launch=true", "--rollout.lag=1", "--trainer.accelerator=cpu", "--optim.lr=1e-4"]
    flags += [f"--{name.replace('__', '.')}={value}" for name, value in named.items()]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-m", "lit_reason", "fit", *flags], env=environment) as trainer:
        try:
            wait_until(lambda: steps_done() >= 2)
            (server,) = (each for each in working_in(".") if "serve" in each.info["cmdline"][:3])
            server.kill()
            killed_at = steps_done()
            wait_until(lambda: steps_done() >= killed_at + 4)
        finally:
            trainer.kill()
    wait_until(lambda: not working_in("."), 30)
    assert Path("run/vllm.log").read_text().count("\n$ ") == 2

    steps = last("run")["global_step"] + 2
    resumed = {"sampler__launch": "false", "sampler__urls": url, "trainer__max_steps": steps}
    lit_reason("fit", "--config=vllm", ckpt_path="last", output="run", **resumed)
    assert [(row["step"], row["train/updates"]) for row in read_metrics("run")] == [(n + 1, 1) for n in range(steps)]


def test_an_export_is_served_with_its_cards_commands_and_verified(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/released", tmp_path / "copy"))
    lit_reason("export", "compress", output="served")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    card = Path("served/README.md").read_text().replace(":8000/", f":{port}/").replace("--port 8000", f"--port {port}")

    def command(start):
        return shlex.split(re.search(f"(?m)^{start} .*", card)[0].replace(" RUN ", " compress "))

    with subprocess.Popen(command("vllm serve"), cwd="served", start_new_session=True) as server:
        try:
            capsys.readouterr()
            lit_reason(*command("lit-reason verify")[1:], "--json", sampler__patience=600)
            _, url, *_, body = command("curl")
            reply = httpx.post(url, json=json.loads(body) | {"return_token_ids": True}, trust_env=False).json()
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    record = json.loads(capsys.readouterr().out)
    assert record["verdict"] == "shown" and "as many tokens as the one that was judged" in record["notes"][-1]
    judged = "<|start|>system\nGo.<|end|>\n<|start|>user\nProblem 1: YOUR QUESTION<|end|>\n<|start|>assistant\n"
    assert reply["prompt_token_ids"] == AutoTokenizer.from_pretrained("model").encode(judged)
    assert reply["choices"][0]["message"]["content"].endswith("Answer1: \\boxed{7}")
