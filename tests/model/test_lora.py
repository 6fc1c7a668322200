import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from transformers import AutoModelForCausalLM

from lit_reason.model.lora import dequantised, fuse_adapters, round_merged
from lit_reason.model.policy import Policy
from lit_reason.model.scorer import compute_in
from lit_reason.model.source import read_source
from lit_reason.sampling.merged_copy import merged_copy
from lit_reason.settings import PolicySettings
from tests.devices import DEVICE
from tests.tiny import load_policy, save_tiny_model

LAYER = "model.layers.0.self_attn.q_proj"


def share_kept(change, exact):
    """The slope of one on the other. Rounding noise is independent of the exact change, and averages out."""
    return ((change.double() * exact).sum() / exact.square().sum()).item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
def test_outputs_and_gradients_are_pefts_own(options, dtype, tolerance):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["0"], init_lora_weights=False, **options)
    plain = inject_adapter_in_model(config, nn.Sequential(nn.Linear(5, 7))).to(DEVICE)
    plain[0].base_layer.to(dtype)
    fused, found = copy.deepcopy(plain), []
    fuse_adapters(fused)
    assert (type(fused[0]) is not type(plain[0])) == (not options or "use_rslora" in options)
    inputs = torch.randn(2, 3, 5, device=DEVICE, requires_grad=True)
    for model in (fused, plain):
        with compute_in(dtype, torch.device(DEVICE)):
            output = model(inputs)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        found.append([output, *torch.autograd.grad(output.float().square().sum(), [inputs, *trained])])
    for ours, theirs in zip(*found, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "nf4", "name"),
    [
        ("llama", False, LAYER),
        ("qwen2", False, LAYER),
        ("qwen2", True, LAYER),
        ("gpt2", False, "transformer.h.0.mlp.c_fc"),
    ],
    ids=["plain", "bias", "qlora", "conv1d"],
)
def test_an_update_far_below_the_spacing_of_bf16_reaches_the_output(tmp_path, model_type, nf4, name):
    """The unmerged sampler runs the trainer's layer. PEFT's own forward pass keeps under half of this update."""
    if nf4:
        pytest.importorskip("bitsandbytes")
    folder = save_tiny_model(tmp_path, model_type, hidden_size=256, num_hidden_layers=1, head_dim=64)
    policy = load_policy(folder, torch.bfloat16, DEVICE, lora_rank=16, nf4=nf4)
    layer, inputs = policy.model.get_submodule(name), torch.randn(1024, 256, device=DEVICE).bfloat16()
    with torch.no_grad():
        before = layer(inputs), merged_copy(policy, prepack=False).get_submodule(name).weight
        up, down = layer.lora_B["default"].weight.normal_(std=1e-4), layer.lora_A["default"].weight
        after = layer(inputs), merged_copy(policy, prepack=False).get_submodule(name).weight
        with compute_in(torch.bfloat16, policy.device):
            pefts = super(type(layer), layer).forward(inputs) - layer.base_layer(inputs)
        update = 2 * (up @ down).double()
    exact = inputs.double() @ update.T
    assert share_kept(pefts, exact) < 0.5
    assert share_kept(after[0] - before[0], exact) == pytest.approx(1, abs=0.1)
    assert share_kept(after[1] - before[1], update.T if model_type == "gpt2" else update) == pytest.approx(1, abs=0.1)


def test_a_small_adapter_is_kept_when_it_is_merged_for_an_evaluation(tmp_path):
    base = save_tiny_model(tmp_path / "base", hidden_size=256, num_hidden_layers=1, head_dim=64)
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    plain.save_pretrained(base)
    adapted = get_peft_model(plain, LoraConfig(r=16, lora_alpha=16, target_modules=["q_proj"]))
    layer = plain.get_submodule(LAYER)
    update = (layer.lora_B["default"].weight.detach().normal_(std=2e-4) @ layer.lora_A["default"].weight).double()
    adapted.save_pretrained(folder := str(tmp_path / "adapter"))
    options = {"dtype": torch.bfloat16, "device": torch.device("cpu"), "learns": False}
    merged = Policy(read_source(folder), PolicySettings(folder), **options).model.get_submodule(LAYER).weight
    assert share_kept(merged - layer.base_layer.weight, update) == pytest.approx(1, abs=0.1)


def test_rounding_picks_a_neighbour_in_proportion_and_by_name_alone():
    weight = torch.tensor([1 + 2**-9, -3 - 2**-7, 0.75, 0], device=DEVICE)[:, None].repeat(1, 20_000)
    state, rounded = torch.get_rng_state(), round_merged(weight, torch.bfloat16, "a")
    assert [row.unique().tolist() for row in rounded] == [[1, 1 + 2**-7], [-3 - 2**-6, -3], [0.75], [0]]
    assert (rounded.abs() > weight.abs()).float().mean(1).tolist() == pytest.approx([0.25, 0.5, 0, 0], abs=0.02)
    assert torch.equal(round_merged(weight, torch.bfloat16, "a"), rounded) and torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(round_merged(weight, torch.bfloat16, "b"), rounded)


def test_qlora_has_the_gradients_of_its_dequantised_weight_and_does_not_keep_it(tiny_llama):
    pytest.importorskip("bitsandbytes")
    layer = load_policy(tiny_llama, device=DEVICE, lora_rank=2, nf4=True).model.get_submodule(LAYER)
    up, down = nn.init.normal_(layer.lora_B["default"].weight), layer.lora_A["default"].weight
    inputs, saved = torch.randn(3, 32, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        output = layer(inputs)
    expected = inputs @ (dequantised(layer.base_layer.weight, layer.base_layer) + 2 * up @ down).T
    found = [[each, *torch.autograd.grad(each.square().sum(), [inputs, up, down])] for each in (output, expected)]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
    assert saved and (32, 32) not in saved
