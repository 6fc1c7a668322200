"""scripts/gpu_check.sh: each part at toy size, the faults that it must catch, and the wheels that it asks for."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lit_reason.kernels.devices import REFERENCE, Backend
from lit_reason.model.policy import Policy

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts" / "gpu_check.sh"
sys.path.insert(0, str(ROOT / "scripts"))

from gpu_checking import decoding, job, memory, nccl, parity, rate  # noqa: E402


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ):  # Lightning's launcher leaves its ranks there
        yield


def rows(capsys):
    """The cells of each table row that was printed, without the header."""
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize(
    ("command", "parts", "status"),
    [
        ([], "nccl rate parity pytest memory decoding job", 1),
        (["correctness"], "nccl rate parity pytest", 1),
        (["speed"], "memory decoding", 0),
        (["job"], "job", 0),
        (["sped"], "", 2),
    ],
)
def test_a_command_runs_its_parts_and_goes_on_after_one_fails(command, parts, status, tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(SCRIPT, tmp_path / "scripts")
    calls = tmp_path / "calls"
    calls.touch()
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$@" >> calls\n[ "$3" != rate ]\n')
    python.chmod(0o755)
    done = subprocess.run([script, *command, "--toy"], env=os.environ | {"PYTHON": str(python), "OUT": "out"})
    assert re.findall(r"^-m (?:gpu_checking )?(\w+)", calls.read_text(), re.MULTILINE) == parts.split()
    assert done.returncode == status


def test_the_wheels_hold_what_the_machine_lacks():
    wheels = set(re.search(r"constraints.txt \\(.*?)\nset ", SCRIPT.read_text(), re.DOTALL)[1].split()) - {"#", "\\"}
    named = set(re.findall(r"[\w-]+", re.search(r"The machine needs (.*?)\.", SCRIPT.read_text(), re.DOTALL)[1]))
    come_with_those = {"filelock", "jinja2", "numpy", "pyyaml", "tqdm"}
    imported_on_demand = {"bitsandbytes", "datasets", "jsonschema", "openpyxl", "wandb"}
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = map(Requirement, [*ours, *(line for wheel in wheels for line in requires(wheel) or ())])
    needed = {each.name for each in wanted if not each.marker or each.marker.evaluate({"extra": "signatures"})}
    lacking = set(map(canonicalize_name, needed)) - named - come_with_those - imported_on_demand
    assert lacking == wheels


@pytest.mark.slow
def test_parity_fails_a_wrong_or_broken_back_end(tmp_path, monkeypatch, capsys):
    class Forgetful(REFERENCE.attention()):
        def attend(self, query, keys, values, scale, causal):
            return super().attend(query, keys, values, scale, type(causal)(window=100))

    faulty = [Backend("forgetful", lambda: Forgetful), Backend("broken", lambda: None)]
    monkeypatch.setattr(parity, "backends", lambda *_, **__: [*faulty, REFERENCE])
    monkeypatch.setattr(parity, "SAMPLED_TOKENS", 6)
    assert not parity.run(tmp_path, toy=True)
    verdicts = [(row[1], row[-1]) for row in rows(capsys)]
    assert verdicts == [("plain torch", "passed"), ("broken", "FAILED"), ("forgetful", "FAILED")] * 2


@pytest.mark.slow
def test_the_rate_fails_where_rounding_swamps_the_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Policy, "copy_of_trained", lambda _: None)  # so the step is read as it is, and not magnified
    assert not rate.run(tmp_path, toy=True)
    [(_, _, ratios, _)] = rows(capsys)
    assert float(ratios.split()[-1]) < 0.5


@pytest.mark.slow
def test_both_strategies_fit_resume_and_validate(tmp_path, capsys):
    assert nccl.run(tmp_path, toy=True)
    assert [row[:3] for row in rows(capsys)] == [["ddp", "4", "gloo"], ["fsdp", "4", "gloo"]]


@pytest.mark.slow
def test_one_rank_is_enough_to_reach_a_collective_on_a_metric(tmp_path, monkeypatch, capsys):
    def refuse_the_metric(tensor, *_, **__):
        if tensor.item() == 0.625:
            raise NotImplementedError("NCCL has no back end for a CPU")

    monkeypatch.setattr(torch.distributed, "all_reduce", refuse_the_metric)
    monkeypatch.setattr("lit_reason.module.log_results", lambda module, _: module.log("metric", 0.625, sync_dist=True))
    assert not nccl.run(tmp_path, toy=True)
    assert [row[-2:] for row in rows(capsys)] == [["NotImplementedError", "FAILED"]] * 2


@pytest.mark.slow
def test_memory_is_estimated_for_both_cards(tmp_path, capsys):
    assert memory.run(tmp_path, toy=True)
    whole, small = rows(capsys)
    assert float(whole[2]) > 0
    assert float(small[2]) == pytest.approx(0.75, abs=0.05)  # nearly all of it is CUDA's own


@pytest.mark.slow
def test_decoding_is_timed_each_way(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(decoding, "TOP_P", (0.9,))
    assert decoding.run(tmp_path, toy=True)
    ways = [(weights, compiled) for weights, _, compiled, _ in rows(capsys)]
    assert ways == [("merged", "no"), ("unmerged", "no"), ("merged", "yes"), ("unmerged", "yes")]


@pytest.mark.slow
def test_the_job_goes_on_to_a_verdict(tmp_path, capsys):
    assert job.run(tmp_path, toy=True)
    assert "Resuming after step 3" in capsys.readouterr().err
    assert (tmp_path / "pruned" / "verdict.json").is_file()
    assert (tmp_path / "rl" / "verdict.json").is_file()
