"""Each family of models through LoRA `fit` and `export`, against plain transformers and PEFT."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from lit_reason.sampling.builtin import BuiltinSampler
from tests.families import FAMILIES, own_class, save_family
from tests.runs.sums import write_sums
from tests.runs.workshop import last
from tests.sampling.test_builtin import assert_logprobs_match
from tests.tiny import lit_reason, read_metrics

TOKENS = torch.arange(40, 90)[None]


def fit(model, output, *flags):
    data = write_sums(output.parent / "sums.csv", 4)
    sizes = {"data__prompts_per_step": 1, "rollout__group_size": 2, "budget__tokens": 6, "budget__eval_tokens": 6}
    settings = {"data__val": "null", "optim__lr": 0.01, "trainer__max_steps": 2, "trainer__accelerator": "cpu"}
    named = {"policy__name": model, "data__train": data, "reward": "tests.families.Alternating", "output": output}
    lit_reason("fit", *flags, "--prompt.instruction=Add.", **sizes, **settings, **named)
    return output


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def with_trained_weights(model, run):
    """The checkpoint's adapter, added by hand."""
    weights = last(run)["state_dict"]
    for name in (name.removesuffix(".lora_A.weight") for name in weights if "lora_A" in name):
        model.get_submodule(name).weight.data += 2 * weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_trains_and_exports_with_plain_transformers_logprobs(model_type, tmp_path, monkeypatch):
    base, load, sampled = save_family(tmp_path / "base", model_type), own_class(model_type).from_pretrained, []
    (base / "preprocessor_config.json").write_text('{"size": 8}')

    def watched(sampler, requests, *rest, sample=BuiltinSampler.sample):
        sampled.append((requests, sample(sampler, requests, *rest)))
        return sampled[-1][1]

    monkeypatch.setattr(BuiltinSampler, "sample", watched)
    run = fit(base, tmp_path / "run", "--config=lora", "--loss.kl=0.1")
    assert_logprobs_match(load(base), *sampled[0])
    rows = read_metrics(run)
    assert [row["train/sampler_gap"] < 1e-4 for row in rows] == [True, True]  # so the trainer's are plain ones too
    assert rows[0]["train/kl"] == 0 < rows[1]["train/kl"]

    expected = logits(with_trained_weights(load(base), run))
    assert (expected - logits(load(base))).abs().max() > 0.05
    lit_reason("export", run, dtype="float32", output=tmp_path / "merged")
    lit_reason("export", run, "--adapter", output=tmp_path / "adapter")
    for model in (load(tmp_path / "merged"), PeftModel.from_pretrained(load(base), tmp_path / "adapter")):
        torch.testing.assert_close(logits(model), expected, atol=5e-4, rtol=0)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "merged"))
    tower = [name for name in before if "vision" in name or "visual" in name]
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in tower)
    assert bool(tower) == (len(FAMILIES[model_type]) == 3) == (tmp_path / "merged/preprocessor_config.json").exists()
    configs = [json.loads((folder / "config.json").read_text()) for folder in (base, tmp_path / "merged")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    if model_type == "llama":  # what transformers 4 reads
        assert (configs[1]["rope_theta"], configs[1]["rope_scaling"]) == (500000, None)
