"""Two CPU ranks, sharded or not, against one process."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

from lit_reason import ProblemDataModule, ReasoningModule
from lit_reason.errors import UserError
from lit_reason.step.fingerprints import of_checkpoint
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.shard_files import StoredTensor
from tests.families import long_rope, save_family
from tests.runs.two_ranks import SCENARIOS, STRATEGIES, VALIDATING, VLLM_RUNS, launch, run_scenario, save_large_model
from tests.runs.workshop import assert_same_outcome, fit, furnish, last, outcome, save_trained_adapter
from tests.tiny import lit_reason, read_metrics
from tests.vllm_server import at, servers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    config = furnish(folder, tie_word_embeddings=True)
    save_trained_adapter(folder / "model", folder / "adapter")
    narrow = shutil.copytree(folder / "model", folder / "narrow")
    AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16).save_pretrained(narrow)
    for model_type, changes in {"gemma3": {}, "qwen3_5": {}, "phi3": long_rope(56)}.items():
        save_family(folder / model_type, model_type, eos_token_id=[*range(200, 240)], **changes)
    with contextlib.chdir(folder):
        yield config


@pytest.fixture(scope="module")
def vllm(config):
    with servers() as start:
        used = {name: start(config.parent / "model", name == "lora", enable_sleep_mode=True) for name in VLLM_RUNS}
        deaf, forgetful = used["deaf at step 3"], used["forgetful"]
        deaf.before = at("/collective_rpc", 3, lambda: setattr(deaf, "deaf", True))
        forgetful.before = lambda path: path == "/v1/completions" and forgetful.restart()
        yield used


@pytest.fixture(scope="module")
def ranks(config, vllm):
    fit(config, "one", *VALIDATING, trainer__max_steps=3)
    fit(config, "one then two", *VALIDATING, trainer__max_steps=1)
    save_large_model("large")
    launch(config, find_free_network_port(), {name: server.url for name, server in vllm.items()})
    return [torch.load(f"rank-{rank}.pt") for rank in range(2)]


def distance(actual, expected):
    """Between two sets of named tensors, as a share of the second's norm."""
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([tensors[name].flatten() for name in expected]) for tensors in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


def assert_close_outcome(run, expected_run):
    actual, expected = outcome(run), outcome(expected_run)
    assert actual["texts"] == expected["texts"]
    assert distance(actual["tensors"]["state_dict"], expected["tensors"]["state_dict"]) < 1e-4
    for row, expected_row in zip(actual["metrics"], expected["metrics"], strict=True):
        assert row == pytest.approx(expected_row, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_give_one_process_gradients(config, ranks, name):
    expected = run_scenario(config, name, f"one {name}")["gradients"]
    assert len(expected) >= {"full with KL": 4, "lora": 2, "lora with KL": 2, "qlora": 2}.get(name, 1)
    for strategy in STRATEGIES:
        for seen in ranks:
            assert seen[strategy, name]["types"] == {"torch.float32"}
            for gradients, wanted in zip(seen[strategy, name]["gradients"], expected, strict=True):
                assert distance(gradients, wanted) < (0.05 if "bf16" in name else 1e-4), strategy
        kl = read_metrics(f"{strategy} {name}")[0].get("train/kl", 0)
        assert kl > 1e-5 if "with KL" in name else kl < 1e-9  # only those have a second update in their first step
        for row, one in zip(read_metrics(f"{strategy} {name}"), read_metrics(f"one {name}"), strict=True):
            for column in {"train/lr", "train/step_kl", "budget/tokens"} & one.keys():
                assert row[column] == pytest.approx(one[column], rel=1e-2, abs=1e-8), (strategy, column)


def test_no_collective_is_given_a_tensor_that_may_be_off_the_gpu(ranks):
    assert [seen["stray collectives"] for seen in ranks] == [[], []]


def test_weights_reference_and_optimiser_are_sharded(ranks):
    for seen in ranks:
        for part in ("policy", "reference", "moments"):
            assert seen["fsdp", "full with KL"][part] == 0.5
            assert seen["ddp", "full with KL"][part] == 1
        assert seen["fsdp", "qlora"]["policy"] == 0.5


def test_no_rank_holds_a_whole_float32_model_while_loading(ranks):
    print("Peak anonymous memory over the float32 model's size:", [seen["loading"] for seen in ranks])
    for seen in ranks:
        assert all(0.45 < share < 0.9 for share in seen["loading"].values())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(ranks, strategy):
    assert [seen[strategy, "status"] for seen in ranks] == [143, 143]
    assert_same_outcome(f"{strategy} resumed", f"{strategy} unbroken")
    assert_close_outcome(f"{strategy} unbroken", "one")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_nan_skips_the_update_everywhere(ranks, strategy):
    rows = read_metrics(f"{strategy} nan")
    assert [(row["train/updates"], row["train/non_finite_updates"]) for row in rows] == [(0, 1), (1, 0)]
    assert all(weight.isfinite().all() for weight in last(f"{strategy} nan")["state_dict"].values())
    assert {state["step"].item() for state in last(f"{strategy} nan")["optimizer"].values()} == {1}


def test_checkpoints_move_between_world_sizes(ranks):
    assert_close_outcome("one then two", "one")
    assert read_evaluation("validated").sets == read_evaluation("one").sets
    for name, source in {"two then one": "fsdp unbroken", "one longer": "one"}.items():
        shutil.copytree(source, name)
        lit_reason("fit", output=name, ckpt_path="last", trainer__max_steps=4, trainer__strategy="auto")
    assert_close_outcome("two then one", "one longer")


def shard_folder(path):
    return Path(path).parent / torch.load(path)["shards"]["folder"]


def unused_shards(run):
    used = {shard_folder(path) for path in Path(run).glob("checkpoints/*.ckpt") if "shards" in torch.load(path)}
    return set(Path(run).glob("checkpoints/*.shards-*")) - used


def test_a_sharded_save_that_fails_on_one_rank_stops_both_and_the_resume_is_exact(ranks):
    for status, message, entries in (seen["full disk"] for seen in ranks):
        assert (status, entries) == (2, 4)  # last and best of step 1, each with its folder
        assert "(File too large); the earlier checkpoint is untouched" in message
    assert [
        torch.load(f"{run}/checkpoints/last.ckpt")["lit_reason_format"] for run in ("fsdp unbroken", "sharded")
    ] == [1, 2]
    assert_same_outcome("sharded", "fsdp unbroken")
    assert not unused_shards("sharded")


def test_one_process_resumes_from_shards_after_a_kill_in_mid_write(ranks):
    assert last("killed")["global_step"] == 1
    assert len(unused_shards("killed")) == 1
    lit_reason("fit", output="killed", ckpt_path="last", trainer__strategy="auto")
    assert_close_outcome("killed", "one")
    assert not unused_shards("killed")


def test_a_kept_checkpoint_keeps_its_shards(ranks, tmp_path):
    run = shutil.copytree("sharded", tmp_path / "run")
    lit_reason("fit", output=run, ckpt_path="last", trainer__strategy="auto", trainer__max_steps=4, optim__lr=0.001)
    assert last(run)["global_step"] == 4
    torch.testing.assert_close(last(run, "last-step-000003")["optimizer"], last("sharded")["optimizer"], rtol=0, atol=0)
    (run / "checkpoints/last-step-000003.ckpt").unlink()
    assert len(unused_shards(run)) == 1
    RunFolder(run).rewind(4)
    assert not unused_shards(run)


def test_readers_take_the_weights_from_shards_and_leave_the_optimiser(ranks, tmp_path, monkeypatch):
    path, expected = Path("sharded/checkpoints/last.ckpt"), last("fsdp unbroken")["state_dict"]
    read, count = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda *args, **named: count.append(1) or read(*args, **named))
    torch.testing.assert_close(ReasoningModule.load_from_checkpoint(path).state_dict(), expected, rtol=0, atol=0)
    lit_reason("export", path, dtype="float32", output=tmp_path / "model")
    exported = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters())
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    lit_reason("validate", ckpt_path=path, output=tmp_path / "validated")
    assert read_evaluation(tmp_path / "validated").sets == read_evaluation("sharded").sets
    assert len(count) == 3 * len(expected)


def test_shards_are_plain_dcp_and_its_pickle_is_never_opened(ranks, tmp_path):
    run, expected = shutil.copytree("sharded", tmp_path / "run"), last("fsdp unbroken")["state_dict"]
    folder = shard_folder(run / "checkpoints/last.ckpt")
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    torch.testing.assert_close({name: whole[f"state_dict.{name}"] for name in expected}, expected, rtol=0, atol=0)
    (folder / ".metadata").unlink()
    torch.testing.assert_close(last(run)["state_dict"], expected, rtol=0, atol=0)


def test_damaged_shards_are_named(ranks, tmp_path):
    run = shutil.copytree("sharded", tmp_path / "run")
    path = run / "checkpoints/last.ckpt"
    file = shard_folder(path) / "__1_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(UserError, match=r"cannot read .*last\.ckpt\.shards-"):
        last(run)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(UserError, match=r"__1_0\.distcp is missing or truncated"):
        read_checkpoint(path)
    with pytest.raises(UserError, match=f"needs its folder {file.parent.name} beside it"):
        read_checkpoint(Path(shutil.copy(path, tmp_path)))


def test_a_sharded_checkpoints_fingerprint_follows_its_weights(ranks, tmp_path):
    checkpoint = torch.load("sharded/checkpoints/last.ckpt")
    weights = last("fsdp unbroken")["state_dict"].values()
    assert checkpoint["shards"]["sums"].tolist() == [int(each.numpy().view("int32").sum()) for each in weights]
    checkpoint["shards"]["folder"] = "another"
    torch.save(checkpoint, tmp_path / "same.ckpt")
    checkpoint["shards"]["sums"][0] += 1
    torch.save(checkpoint, tmp_path / "other.ckpt")
    paths = ("sharded/checkpoints/last.ckpt", tmp_path / "same.ckpt", tmp_path / "other.ckpt")
    first, same, other = map(of_checkpoint, paths)
    assert first == same != other


def test_a_users_own_trainer_writes_removes_and_resumes_shards(ranks):
    path = Path("own/step=2.ckpt")
    assert set(path.parent.iterdir()) == {path, shard_folder(path)}
    model = ReasoningModule("model", lora_rank=1, output="own trainer resumed")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = L.Trainer(accelerator="cpu", max_steps=2, **quiet)
    trainer.fit(model, ProblemDataModule(train="train.jsonl", prompts_per_step=2), ckpt_path=path)
    torch.testing.assert_close(model.state_dict(), ranks[0]["own trainer"], rtol=0, atol=0)
    assert len(trainer.optimizers[0].state) == len(model.state_dict())


def test_one_sharded_rank_sends_vllm_the_weights_and_a_failure_stops_both(ranks, vllm):
    for name, load, count in (
        ("lora", "/v1/load_lora_adapter", 2),
        ("deaf at step 3", "/collective_rpc", 3 + 1),
    ):  # and its own
        rows = read_metrics(f"vllm {name}")
        assert rows[0]["train/grad_norm"] > 0
        assert [row["train/sampler_gap"] < 1e-3 for row in rows] == [True, True]
        assert len(vllm[name].bodies(load)) == count
    for seen in ranks:
        assert seen["vllm"] == {
            "lora": (0, False),
            "deaf at step 3": (1, True),
            "forgetful": (1, True),
            "lag": (0, False),
        }
    assert [last(f"vllm {name}")["global_step"] for name in VLLM_RUNS] == [2, 2, 0, 4]
    lagged = read_metrics("vllm lag")[1:]
    assert [row["train/lag"] for row in lagged] == [0, 1, 1, 1]
    assert max(row["train/sampler_gap"] for row in lagged) < 1e-3 < lagged[1]["train/lag_drift"]


@contextlib.contextmanager
def started(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([sys.executable, "-m", *map(str, command)], env=environment, process_group=0) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM if process.poll() is None else signal.SIGKILL)


def test_ctrl_c_on_two_devices_and_a_resume_on_two_nodes(config, tmp_path):
    command = ["lit_reason", "fit", f"--config={config}", f"--output={tmp_path}", "--trainer.strategy=fsdp"]
    with started(*command, "--trainer.devices=2", "--trainer.max_steps=1000") as process:
        while process.poll() is None and not (tmp_path / "rollouts").exists():
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(120) == 130
    assert [row.problem for row in read_evaluation(tmp_path).sets["val"]] == [0, 1, 2, 3, 4]

    steps, port = last(tmp_path)["global_step"] + 2, find_free_network_port()
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["--ckpt_path=last", f"--trainer.max_steps={steps}"]
    with (
        started(*torchrun, "--local-addr=127.0.0.1", "--node-rank=0", "-m", *command) as first,
        started(*torchrun, "--local-addr=127.0.0.1", "--node-rank=1", "-m", *command) as second,
    ):
        assert (first.wait(300), second.wait(300)) == (0, 0)
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows] == list(range(steps + 1))
    assert rows[-1]["train/updates"] + rows[-2]["train/updates"] >= 1
    assert len(read_evaluation(tmp_path).sets["val"]) == 5
