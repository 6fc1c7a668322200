"""`check` for a card that is not here. The large models have a config and a tokenizer, and no weights."""

import re

import numpy as np
import pytest
import torch
from transformers import Qwen3Config

from lit_reason.kernels.devices import BURST, MAX_ROLLOUTS
from lit_reason.kernels.kv_cache import BLOCK_SIZE, KVCache
from lit_reason.preflight.sizes import count_weights, stored_by_layer, widths_of
from lit_reason.records import Rollout
from lit_reason.rl.micro_batches import TrainingSample, pack
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.merged_copy import copy_bytes
from lit_reason.sampling.sampler import Request
from lit_reason.sampling.scheduler import BlockManager, Scheduler, Sequence
from lit_reason.settings import PolicySettings
from tests.families import save_family
from tests.runs.workshop import save_trained_adapter
from tests.tiny import byte_tokenizer, lit_reason, load_policy, save_tiny_model

GIB = 1 << 30
QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960, "dtype": "bfloat16"}
SHAPES = {"1.7B": (2048, 6144, 28, 16, True), "8B": (4096, 12_288, 36, 32, False)}


def config_of(name):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    return Qwen3Config(**QWEN3, **dict(zip(keys, SHAPES[name], strict=True)))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(name, *flags):
        config_of(name).save_pretrained(tmp_path)
        byte_tokenizer().save_pretrained(tmp_path)
        lit_reason("check", "--config=bcr", "--data.train=generated", *flags, policy__name=tmp_path)
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_32_rollouts_of_4k_tokens_decode_together_on_24_gb_under_a_limit_of_32k(plan):
    shown = plan("1.7B", "--check.card=24", "--config=lora", "--budget.tokens=32768", "--sampler.merge=false")
    # 1,720,574,976 weights in bf16, and an adapter of 17,432,576 in float32 with AdamW's two moments.
    assert "weights (always) 3.27 GiB" in shown and "optimiser (always) 133.0 MiB" in shown
    assert "The run fits." in shown and "merged copy" not in shown and shown.endswith("No warnings.\n")
    promised = int(re.search(r"at 4,096 tokens (\d+)", shown)[1])
    assert promised >= 32

    free = (22.5 - 0.75) * GIB - 2 * 1_720_574_976 - 12 * 17_432_576
    blocks = KVCache.blocks_that_fit(config_of("1.7B"), torch.bfloat16, BuiltinSampler().cache_bytes(free, "cuda"))
    scheduler, rng = Scheduler(BlockManager(blocks, BLOCK_SIZE), MAX_ROLLOUTS["cuda"]), np.random.default_rng(0)
    for index in range(64):
        scheduler.waiting.extend(Sequence.group(Request(rng.integers(1000, size=257), (0,), 32_768), index))
    for _ in range((4096 - 256) // BURST["cuda"]):
        scheduler.schedule(BURST["cuda"])
        assert len(scheduler.running) >= promised
        for sequence in scheduler.running:
            sequence.tokens += [0] * BURST["cuda"]
    assert len(scheduler.running) == promised


def test_a_24_gb_card_has_room_for_a_merged_copy(plan):
    shown = plan("1.7B", "--check.card=24", "--config=lora", "--trainer.accelerator=cuda", "--trainer.devices=[2,3]")
    assert "merged copy (sampling) 2.62 GiB" in shown  # 28 layers of 50,331,648 weights
    assert "a step has 32 on each device" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "advice"),
    [
        (
            "1.7B",
            ["--policy.activation_checkpointing=false"],
            "--policy.activation_checkpointing=true --policy.lora_rank=16",
        ),
        ("1.7B", ["--trainer.devices=8", "--sampler.kv_gib=2"], "--sampler.kv_gib=null --trainer.strategy=fsdp"),
        ("8B", ["--config=lora"], "--policy.nf4=true"),
    ],
)
def test_the_advice_makes_the_run_fit(plan, name, flags, advice):
    shown = plan(name, "--check.card=24", *flags)
    assert "The run does not fit." in shown and shown.endswith(f": set {advice}\n")
    assert "The run fits." in plan(name, "--check.card=24", *flags, *advice.split())


def test_a_hopeless_run_and_a_bad_card_are_named(plan, capsys):
    assert "use a smaller model" in plan("1.7B", "--check.card=2", "--config=qlora")
    with pytest.raises(SystemExit):
        plan("8B", "--check.card=24000")
    assert "--check.card is a GPU's memory in GB" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["full", "lora", "qlora", "adapter", "vision tower"])
def test_weights_are_counted_as_the_loaded_policy_holds_them(tiny_llama, tmp_path, kind):
    settings = {"lora": {"lora_rank": 4}, "qlora": {"lora_rank": 4, "nf4": True}, "adapter": {"lora_rank": 1}}.get(
        kind, {}
    )
    folder = save_trained_adapter(tiny_llama, tmp_path) if kind == "adapter" else tiny_llama
    folder = save_family(tmp_path, "gemma3") if kind == "vision tower" else folder
    policy = load_policy(folder, torch.bfloat16, **settings)
    counted = count_weights(policy.source, PolicySettings("any", **settings), policy.dtype, policy.device, False)
    scales = [weight.quant_state.absmax for weight in policy.parameters() if hasattr(weight, "quant_state")]
    assert counted.held_bytes == sum(tensor.nbytes for tensor in (*policy.parameters(), *scales))
    assert counted.trained == sum(weight.numel() for weight in policy.trained_parameters().values())
    assert counted.copy_bytes == copy_bytes(policy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora_rank", [0, 1])
def test_activations_are_counted_as_autograd_keeps_them(tmp_path, dtype, lora_rank):
    folder = save_tiny_model(tmp_path, "qwen3", num_hidden_layers=3, hidden_size=64, head_dim=32, intermediate_size=192)
    policy = load_policy(folder, dtype, lora_rank=lora_rank, activation_checkpointing=False)

    def kept_by_middle_layer(tokens):
        storages, inside, layer = {}, [], policy.model.model.layers[1]

        def keep(tensor):
            if inside:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        rollout = Rollout(np.arange(tokens) % 200, np.zeros(tokens), False)
        batch = pack([TrainingSample(None, np.arange(2), rollout, 1, 1)], policy.device)
        with (
            layer.register_forward_pre_hook(lambda *_: inside.append(True)),
            layer.register_forward_hook(lambda *_: inside.clear()),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        ):
            policy(batch, 1.0)
        return sum(storages.values())

    measured = (kept_by_middle_layer(128) - kept_by_middle_layer(64)) / 64
    counted = stored_by_layer(widths_of(policy.source.config), dtype.itemsize, lora_rank > 0, fused=False)
    assert counted == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma4", "gpt_oss", "qwen3_5", "qwen3_next", "falcon_h1", "lfm2"])
def test_other_families_are_planned(tmp_path, capsys, model_type):
    folder = save_family(tmp_path, model_type)
    flags = ["--config=lora", "--data.train=generated", "--data.val=null", "--budget.tokens=64", "--check.card=24"]
    lit_reason("check", *flags, policy__name=folder)
    trained = load_policy(folder, torch.bfloat16, lora_rank=16).trained_parameters().values()
    shown = re.sub(" +", " ", capsys.readouterr().out)
    assert (
        "The run fits." in shown and f"optimiser (always) {sum(2 * p.nbytes for p in trained) / 2**20:.1f} MiB" in shown
    )
