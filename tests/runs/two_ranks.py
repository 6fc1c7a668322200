"""What each of two ranks does in the one launch that test_ranks.py inspects."""

import ctypes
import gc
import io
import os
import pickle
import shutil
import signal
import sys
import traceback
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig

from lit_reason import ProblemDataModule, ReasoningModule, ShardedStrategy, strategies
from lit_reason.model import loading
from lit_reason.model.policy import Policy
from lit_reason.model.shards import whole
from lit_reason.model.source import read_source
from lit_reason.rl.micro_batches import shared_prefix_length
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.settings import PolicySettings
from lit_reason.step.learner import Learner
from lit_reason.step.optimizer import Updater
from lit_reason.storage import checkpoint_file
from tests.devices import TOLERANCE
from tests.runs.workshop import fit, save_trained_adapter, start_process
from tests.storage.test_checkpoint_file import room_for
from tests.tiny import byte_tokenizer, lit_reason

STRATEGIES = ("fsdp", "ddp")
_SEVERAL_PASSES = ["--optim.micro_batch_tokens=72", "--optim.prompts_per_update=2"]
_BF16 = ["--trainer.precision=bf16-mixed", "--loss.kl=0.5"]
_RANDOM_MODEL = ["--reward=tests.families.Alternating", "--trainer.max_steps=2", "--optim.lr=1e-5"]
# Three prompts a step on two ranks, and rollouts of one to eight tokens: no work is ever even.
SCENARIOS = {
    "full": ["--policy.activation_checkpointing=false", "--loss.average=token"],
    "full with KL": ["--policy.name=adapter", "--trainer.max_steps=2", "--loss.kl=0.5", *_SEVERAL_PASSES],
    "lora": ["--policy.lora_rank=1", "--trainer.max_steps=2", *_SEVERAL_PASSES],
    "lora with KL": ["--policy.name=adapter", "--config=lora", "--loss.kl=0.5", *_SEVERAL_PASSES],
    # On 16-bit weights, whose layers are fused unless they are sharded.
    "narrow lora with KL": ["--policy.name=narrow", "--config=lora", "--loss.kl=0.5", *_SEVERAL_PASSES],
    "a rank with no work": ["--data.prompts_per_step=1", "--rollout.group_size=8", "--loss.kl=0.5"],
    "qlora": ["--config=qlora", "--trainer.max_steps=2", "--loss.kl=0.5"],
    "bf16": _BF16,
    "bf16 qlora": ["--config=qlora", *_BF16],
    # DDP fails in the second step if a trained weight had no gradient in the first.
    "vision tower": ["--policy.name=gemma3", *_RANDOM_MODEL],
    "vision tower, lora": ["--policy.name=qwen3_5", "--config=lora", *_RANDOM_MODEL],
    "long rope": ["--policy.name=phi3", "--config=lora", *_RANDOM_MODEL],  # only some rollouts pass its switch
    "recommended": [
        *("--config=recommended", "--policy.name=model", "--data.train=train.jsonl", "--methods.problems=5"),
        *("--rollout.group_size=4", "--rollout.temperature=1", "--optim.prompts_per_update=null"),
    ],
    "brevity": [
        *("--config=brevity", "--policy.name=model", "--data.train=train.jsonl", "--data.prompts_per_step=3"),
        *("--rollout.group_size=4", "--rollout.temperature=1", "--optim.lr=null", "--optim.target_kl=0.001"),
        *(
            "--optim.micro_batch_tokens=1",
            "--trainer.max_steps=4",
        ),  # a rollout a pass: three are probed, so with filler
    ],
}
VLLM_RUNS = {
    "lora": ["--config=lora"],
    "deaf at step 3": ["--trainer.max_steps=3"],
    "forgetful": ["--data.prompts_per_step=1"],  # so that only one rank samples
    "lag": ["--rollout.lag=1", "--trainer.max_steps=4", "--data.val=val.jsonl", "--trainer.val_check_interval=2"],
}


class ReplayingSampler(BuiltinSampler):
    """Runs that name one folder all train on the rollouts of the first: rounding could give each other tokens.

    Each still samples, and must agree with the first run for as long as their tokens do.
    """

    def __init__(self, folder: str):
        super().__init__()
        self.folder = Path(folder)

    def sample(self, requests, sampling, progress):
        groups = super().sample(requests, sampling, progress)
        training = sampling.temperature == 1
        return list(map(self._replayed, requests, groups)) if training else groups

    def _replayed(self, request, group):
        self.folder.mkdir(exist_ok=True)
        file = self.folder / str(request.seeds[0])
        if not file.exists():
            file.write_bytes(pickle.dumps(group))
        first = pickle.loads(file.read_bytes())
        for ours, theirs in zip(group, first, strict=True):
            same = shared_prefix_length([ours.tokens, theirs.tokens])
            gap = 1e-3 if self._policy.dtype == torch.float32 else TOLERANCE[self._policy.dtype]
            assert ours.logprobs[:same] == pytest.approx(theirs.logprobs[:same], abs=gap)
        return first


def replaying(name):
    return [f"--sampler={__name__}.ReplayingSampler", f"--sampler.folder=rollouts of {name}"]


VALIDATING = ["--trainer.val_check_interval=1", "--loss.kl=0.5", *replaying("one")]


@contextmanager
def before_updates(action):
    update = Updater.update
    with mock.patch.object(Updater, "update", lambda *arguments: (action(*arguments), update(*arguments))[1]):
        yield


def run_scenario(config, name, output, *flags):
    """The whole gradients of each update, and how much of each model this rank holds."""
    seen = {"gradients": []}

    def record(updater):
        policy, optimizer = updater.module.policy, updater.module.trainer.optimizers[0]
        seen["gradients"].append({name: whole(p.grad).clone() for name, p in policy.trained_parameters().items()})
        seen["policy"] = _share_held(policy.scorer.parameters())
        seen["reference"] = policy.frozen_copy and _share_held(policy.frozen_copy.parameters())
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        seen["moments"] = moments and _share_held(moments)
        seen["types"] = {str(p.dtype) for p in policy.trained_parameters().values()}

    with before_updates(record):
        fit(config, output, "--data.val=null", "--trainer.max_steps=1", *replaying(name), *SCENARIOS[name], *flags)
    return seen


def _share_held(tensors):
    sizes = torch.tensor([((t.to_local() if isinstance(t, DTensor) else t).numel(), t.numel()) for t in tensors])
    return (sizes[:, 0].sum() / sizes[:, 1].sum()).item()


def save_large_model(folder):
    """50 million parameters, stored in bf16 as published models are, and an adapter for them."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16, "num_key_value_heads": 4}
    with torch.device("meta"):
        config = LlamaConfig(vocab_size=260, num_attention_heads=8, eos_token_id=257, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().fill_(0.01)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    save_trained_adapter(folder, f"{folder}-adapter")


def _peak_while_loading(name):
    """The most anonymous memory gained, seen as each layer is sharded, over the size of the float32 model."""

    def anonymous():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watched(*arguments, **named):
        sizes.append(anonymous())
        fully_shard(*arguments, **named)
        sizes.append(anonymous())

    source, mesh = read_source(name), init_device_mesh("cpu", (2,))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
    sizes = [anonymous()]
    with mock.patch.object(loading, "fully_shard", watched):
        policy = Policy(source, PolicySettings(name), dtype=torch.bfloat16, device=torch.device("cpu"), mesh=mesh)
    return (max(sizes) - sizes[0]) / sum(4 * weight.numel() for weight in policy.parameters())


def launch(config, port, vllm_urls):
    ranks = [start_process(_as_rank, config, rank, port, vllm_urls) for rank in range(2)]
    try:
        for process in ranks:
            process.join(600)
            assert process.exitcode == 0
    finally:
        for process in ranks:
            process.kill()


def _watch_collectives():
    """Gives a list that collects the calls which NCCL might refuse. Gloo takes a CPU tensor, and hides the fault.

    Only torch's own code, which reduces weights and gradients, and Lightning's flags are sure to be on the GPU.
    """
    stray = []

    def watched(collective):
        def call(*arguments, **named):
            stack = traceback.extract_stack()[:-1]
            by_torch = stack[-1].filename.startswith(str(Path(torch.__file__).parent))
            lightnings = {"reduce_boolean_decision", "_broadcast_sigterm_tensor", "has_len_all_ranks"}
            on_root_device = lightnings & {each.name for each in stack}
            if not (by_torch or on_root_device):
                stray.append([each.name for each in stack[-8:]])
            return collective(*arguments, **named)

        return call

    names = "all_reduce reduce broadcast all_gather all_gather_into_tensor gather scatter reduce_scatter all_to_all"
    for name in names.split():
        setattr(torch.distributed, name, watched(getattr(torch.distributed, name)))
    return stray


def _as_rank(config, rank, port, vllm_urls):
    """With the environment that torchrun gives."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    meeting = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (ranks | meeting).items()}, GLOO_SOCKET_IFNAME="lo")
    seen = {"stray collectives": _watch_collectives()}
    for strategy in STRATEGIES:
        flag = f"--trainer.strategy={strategy}"
        for name in SCENARIOS:
            print(f"rank {rank}: {strategy}, {name}", file=sys.stderr)
            seen[strategy, name] = run_scenario(config, name, f"{strategy} {name}", flag)
        seen[strategy, "status"] = _break_and_resume(config, rank, strategy)
    fit(config, "one then two", "--config=fsdp", *VALIDATING, ckpt_path="last", trainer__max_steps=3)
    lit_reason("validate", "--config=fsdp", ckpt_path="one/checkpoints/last.ckpt", output="validated")
    lit_reason("validate", "--trainer.strategy=ddp", ckpt_path="one/checkpoints/last.ckpt", output="validated by ddp")
    seen["full disk"] = _save_shards(config, rank)
    seen["own trainer"] = _save_shards_from_python()
    seen["loading"] = {name: _peak_while_loading(name) for name in ("large", "large-adapter")}
    seen["vllm"] = {name: _fit_with_vllm(config, name, url) for name, url in vllm_urls.items()}
    torch.save(seen, f"rank-{rank}.pt")


def _save_shards(config, rank):
    """A run whose second save fails on rank 1 alone, and which then resumes. Gives the status and the message.

    "killed" is a copy of its folder with some of step 2's shards written, which is what a kill there leaves.
    """
    flags = ["--config=fsdp", *VALIDATING, "--trainer.max_steps=3", "--checkpoint.sharded=true"]
    write_shards = checkpoint_file.write_shards

    def with_a_full_disk(tensors, folder):
        if not Path("sharded/eval/step-000002").exists():
            return write_shards(tensors, folder)
        try:
            with room_for(5000 if rank == 1 else 10**9):
                return write_shards(tensors, folder)
        finally:
            if rank == 0:
                shutil.copytree("sharded", "killed")

    with (
        mock.patch.object(strategies, "for_saving", side_effect=AssertionError("a tensor was gathered")),
        redirect_stderr(io.StringIO()) as said,
    ):
        with mock.patch.object(checkpoint_file, "write_shards", with_a_full_disk), pytest.raises(SystemExit) as stopped:
            fit(config, "sharded", *flags)
        failure = stopped.value.code, said.getvalue().splitlines()[-1], len(list(Path("sharded/checkpoints").iterdir()))
        fit(config, "sharded", *flags, ckpt_path="last")
    return failure


def _save_shards_from_python():
    """Chosen by size, under Lightning's own callback. LoRA of rank 1 leaves one rank with empty shards."""
    model = ReasoningModule.load_from_checkpoint("fsdp lora/checkpoints/last.ckpt", output="own trainer")
    keeper = ModelCheckpoint("own", "{step}", every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy=ShardedStrategy(), max_steps=2, callbacks=keeper, **quiet
    )
    with mock.patch.object(strategies, "SHARDED_FROM_BYTES", 1000):
        trainer.fit(model, ProblemDataModule(train="train.jsonl", prompts_per_step=2))
    return model.state_dict()


def _fit_with_vllm(config, name, url):
    """The exit status, and whether the last message calls the weights stale."""
    sampler = ["--config=vllm", f"--sampler.urls={url}", "--sampler.folder=handed", "--sampler.patience=0.2"]
    with redirect_stderr(io.StringIO()) as said:
        try:
            fit(config, f"vllm {name}", "--config=fsdp", "--data.val=null", *sampler, *VLLM_RUNS[name])
        except SystemExit as stopped:
            return stopped.code, "stale" in said.getvalue().splitlines()[-1]
    return 0, False


def _break_and_resume(config, rank, strategy):
    """Rank 1 alone is signalled in step 2. In another run it alone meets a NaN."""
    flags, status = [f"--trainer.strategy={strategy}", *VALIDATING, "--trainer.max_steps=3"], 0
    fit(config, f"{strategy} unbroken", *flags)

    def stop(updater):
        if rank == 1 and updater.module.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with before_updates(stop):
            fit(config, f"{strategy} resumed", *flags)
    except SystemExit as stopped:
        status = stopped.code
    fit(config, f"{strategy} resumed", *flags, ckpt_path="last")

    def spoiled(learner, samples):
        return real(learner, samples) * (torch.nan if rank == 1 and learner.step == 1 else 1)

    real = Learner._sampler_logprobs
    with mock.patch.object(Learner, "_sampler_logprobs", spoiled):
        fit(config, f"{strategy} nan", flags[0], data__val="null", optim__micro_batch_tokens=72)
    return status
