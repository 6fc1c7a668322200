"""Starting adapters and quantised bases: each gives the model that PEFT and transformers give, or is refused."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lit_reason.errors import UserError
from lit_reason.model.policy import Policy
from lit_reason.model.source import read_source
from lit_reason.settings import PolicySettings
from tests.families import own_class, save_family
from tests.model.test_policy import BATCH, logprobs, plain_logprobs
from tests.runs.test_families import fit, logits, with_trained_weights
from tests.sampling.test_builtin import assert_logprobs_match, requests, sample
from tests.tiny import byte_tokenizer, lit_reason, load_policy, read_metrics, save_tiny_model

pytestmark = pytest.mark.slow

KINDS = pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}], ids=["full", "lora"])


def save_adapter(model, folder, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def edit_weights(file, change):
    save_file(change({name: weight.clone() for name, weight in load_file(file).items()}), file, {"format": "pt"})


def edit_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_refused(message, *arguments, **settings):
    with pytest.raises(UserError, match=message) as refusal:
        load_policy(*arguments, **settings)
    assert "\n" not in str(refusal.value)


@KINDS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {name.replace("layers", "blocks"): w for name, w in saved.items()}, "only one has .*blocks"),
        (lambda saved: {name: w for name, w in saved.items() if ".1." not in name}, r"only one has .*layers\.1"),
        (lambda saved: {name: w[:1] for name, w in saved.items()}, "sizes differ"),
    ],
)
def test_an_adapter_must_fit_key_for_key(change, message, settings, tiny_llama, tmp_path):
    save_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path)
    edit_weights(tmp_path / "adapter_model.safetensors", change)
    assert_refused(message, tmp_path, **settings)


@KINDS
def test_an_adapter_with_added_tokens_is_refused(settings, tiny_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.resize_token_embeddings(300, mean_resizing=False)
    save_adapter(model, tmp_path)
    assert_refused("more than plain LoRA.*merge it with PEFT", tmp_path, **settings)


def test_lora_on_experts_is_refused(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")
    assert_refused("the experts", folder, lora_rank=2, lora_targets=["q_proj", "down_proj"])


@KINDS
@pytest.mark.parametrize("whole", [True, False], ids=["whole model", "language model alone"])
def test_an_adapter_of_a_multimodal_model_takes_effect(whole, settings, tmp_path):
    base = save_family(tmp_path / "base", "qwen3_5")
    loader = own_class("qwen3_5") if whole else AutoModelForCausalLM
    expected = plain_logprobs(save_adapter(loader.from_pretrained(base), tmp_path / "adapter"))
    assert (expected - logprobs(load_policy(base))).abs().max() > 0.01
    assert_close(logprobs(load_policy(tmp_path / "adapter", **settings)), expected)


def test_an_adapter_keeps_what_it_has_on_a_vision_tower(tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    save_adapter(own_class("gemma3").from_pretrained(base), tmp_path / "start")
    lit_reason(
        "export", fit(tmp_path / "start", tmp_path / "run", "--config=lora"), "--adapter", output=tmp_path / "end"
    )
    start, end = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("start", "end"))
    assert {("vision" in name, torch.equal(start[name], end[name])) for name in start} == {(True, True), (False, False)}


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changes_its_base_does_so_once(start, tiny_llama, tmp_path):
    adapted = save_adapter(
        AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path / "start", init_lora_weights=start
    )
    policy = load_policy(tmp_path / "start", reference=True, lora_rank=2)
    assert_close(logprobs(policy), plain_logprobs(adapted))
    assert_close(policy.reference_logprobs([BATCH], 1.0)[0], plain_logprobs(adapted))
    assert_refused("changes its base", tmp_path / "start", lora_rank=2, nf4=True)

    run = fit(tmp_path / "start", tmp_path / "run", "--config=lora", "--loss.kl=0.1")
    lit_reason("export", run, dtype="float32", output=tmp_path / "merged")
    lit_reason("export", run, "--adapter", output=tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path / "adapter")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(reloaded))


def test_a_4_bit_base_trains_with_lora_alone_and_takes_an_adapter(tmp_path):
    plain, base = save_tiny_model(tmp_path / "plain", hidden_size=64), tmp_path / "base"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=nf4).save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    assert_refused("4-bit weights: add --config lora", base)

    run = fit(base, tmp_path / "run", "--config=lora")
    assert all(row["train/sampler_gap"] < 1e-4 for row in read_metrics(run))
    lit_reason("export", run, dtype="float32", output=tmp_path / "merged")
    lit_reason("export", run, "--adapter", output=tmp_path / "adapter")
    merged, name = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), str(tmp_path / "adapter")
    assert_refused("4-bit weights: add --config lora", name)
    assert_close(logprobs(load_policy(name, lora_rank=2, nf4=True)), plain_logprobs(merged))
    evaluated = Policy(read_source(name), PolicySettings(name), dtype=torch.float32, device=merged.device, learns=False)
    assert_logprobs_match(merged, requests(2), sample(evaluated, requests(2)))


def as_mxfp4(weights):
    """Random blocks of 32 values in place of the experts' matrices."""
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    return weights


def as_fp8(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.125)
        weights[name] = (8 * weights[name]).to(torch.float8_e4m3fn)
    return weights


@pytest.mark.parametrize(
    ("model_type", "quantise", "config"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    ],
)
def test_mxfp4_and_fp8_are_widened_and_not_quantised_again(model_type, quantise, config, tmp_path):
    base = save_family(tmp_path / "base", model_type)
    edit_weights(base / "model.safetensors", quantise)
    edit_config(base, quantization_config=config)
    assert_refused("use --config lora in place of qlora", base, lora_rank=2, nf4=True)
    run = fit(base, tmp_path / "run", "--config=lora")
    lit_reason("export", run, dtype="float32", output=tmp_path / "merged")
    lit_reason("export", run, "--adapter", output=tmp_path / "adapter")
    edit_config(base, quantization_config=config | {"dequantize": True})  # or transformers would fetch a kernel
    expected = with_trained_weights(AutoModelForCausalLM.from_pretrained(base).float(), run)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(expected))


@pytest.mark.parametrize("config", [{"quant_method": "awq"}, {"quant_method": "bitsandbytes", "load_in_8bit": True}])
def test_other_quantised_models_are_refused(config, tmp_path):
    edit_config(save_tiny_model(tmp_path), quantization_config=config)
    assert_refused(f"quantised with {config['quant_method']}.*unquantised model", tmp_path, lora_rank=2)


def test_no_layer_is_replaced_by_code_from_the_hub(tiny_llama):
    assert not load_policy(tiny_llama).model.use_kernels
