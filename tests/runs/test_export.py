import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from lit_reason.exporting import exporter
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from tests.runs.sums import sum_flags, write_sums
from tests.tiny import CHAT_TEMPLATE, lit_reason, save_tiny_model

pytestmark = pytest.mark.slow

TOKENS = torch.arange(40, 90)[None]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    write_sums(folder / "sums.csv", 60)
    save_tiny_model(folder / "base", tie_word_embeddings=True, eos_token_id=[257, 258], hidden_size=64)
    return folder


def train(home, name, *flags, model="base", **named):
    settings = {"data__val": "null", "optim__lr": 1e-2, "budget__tokens": 60, "rollout__group_size": 2} | named
    flags = [*sum_flags(home / model, home / "sums.csv", wrong=1), "--data.prompts_per_step=1", *flags]
    lit_reason("fit", *flags, trainer__max_steps=1, output=home / name, **settings)
    return home / name


@pytest.fixture(scope="module")
def lora_run(home):
    wording = "--prompt.instruction=Add. ``` <script>"
    return train(home, "lora", "--config=lora", wording, data__val="holdout", eval__top_p=0.8, budget__eval_tokens=70)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def by_hand(run, base, nf4=False):
    """The checkpoint's weights put into a plain model, with none of the export's code."""
    weights = read_checkpoint(run / "checkpoints" / "last.ckpt")["state_dict"]
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if nf4 else None
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, quantization_config=quantised)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # that 4-bit kernel would compute in bfloat16
    start = logits(model)
    if not any("lora_" in name for name in weights):
        model.load_state_dict(weights, strict=False)
    for name in (name.removesuffix(".lora_A.weight") for name in weights if "lora_A" in name):
        change = 2 * weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]
        model.get_submodule(name).register_forward_hook(lambda _, args, out, change=change: out + args[0] @ change.T)
    assert (logits(model) - start).abs().max() > 0.1
    return logits(model)


def assert_same(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=0)


def refusal(capsys, *flags, **named):
    with pytest.raises(SystemExit, match="2"):
        lit_reason("export", *flags, **named)
    return capsys.readouterr().err


def test_full_fine_tuning_with_a_tied_head(home, tmp_path, capsys):
    run = train(home, "full")
    lit_reason("export", run, dtype="float32", output=tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same(model, by_hand(run, home / "base"))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert "No evaluation of this step was found" in (tmp_path / "model" / "README.md").read_text()
    assert "without --adapter" in refusal(capsys, run, "--adapter", output=tmp_path / "adapter")


def test_a_merged_model_carries_all_that_is_needed_to_use_it(home, lora_run, tmp_path, capsys):
    folder = tmp_path / "model"
    folder.mkdir()
    lit_reason("export", lora_run, dtype="float32", output=folder)
    assert float(re.search(r"gap to the trained policy: (\S+)", capsys.readouterr().out)[1]) < 1e-5
    assert_same(AutoModelForCausalLM.from_pretrained(folder), by_hand(lora_run, home / "base"))
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
    sampling = GenerationConfig.from_pretrained(folder)
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.eos_token_id) == (0.6, 0.8, 0, [257, 258])
    assert sampling.max_new_tokens is None
    card = (folder / "README.md").read_text()
    assert "4 paired problems" in card and "Inconclusive: " in card and "51.0" in card
    assert "````text\n<|start|>system\nAdd. ``` <script>" in card

    settings = folder / "lit_reason.yaml"
    assert settings.read_text().startswith("# lit-reason settings, format 1\n")
    lit_reason("validate", config=settings, policy__name=folder, data__val="generated[:1]", output=tmp_path / "eval")
    ours, theirs = read_evaluation(lora_run).settings, read_evaluation(tmp_path / "eval").settings
    assert (theirs.prompt_format, theirs.top_p, theirs.token_limit) == (ours.prompt_format, 0.8, 70)


def test_an_adapter_loads_in_peft_and_can_be_trained_on(home, lora_run, tmp_path):
    lit_reason("export", lora_run / "checkpoints" / "last.ckpt", "--adapter", output=home / "adapter")
    base = AutoModelForCausalLM.from_pretrained(home / "base")
    assert_same(PeftModel.from_pretrained(base, home / "adapter"), by_hand(lora_run, home / "base"))

    continued = train(home, "continued", "--config=lora", model="adapter")
    lit_reason("export", continued, dtype="float32", output=tmp_path / "merged")
    lit_reason("export", continued, "--adapter", output=tmp_path / "adapter")
    expected = by_hand(continued, home / "base")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)
    stored = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    base = AutoModelForCausalLM.from_pretrained(stored["base_model_name_or_path"])
    assert_same(PeftModel.from_pretrained(base, tmp_path / "adapter"), expected)


def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(home, tmp_path, capsys):
    run = train(home, "qlora", "--config=qlora")
    lit_reason("export", run, dtype="float32", output=tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), by_hand(run, home / "base", nf4=True))
    lit_reason("export", run, "--adapter", output=tmp_path / "adapter")
    assert re.search(r"On the unquantised base, the gap is \S+ Avoid that", capsys.readouterr().out)
    assert yaml.safe_load((tmp_path / "adapter" / "lit_reason.yaml").read_text())["policy"]["nf4"]


@pytest.mark.parametrize("rank", [0, 4])
def test_bfloat16_keeps_a_change_that_the_nearest_rounding_would_undo(home, tmp_path, capsys, rank):
    shutil.copytree(home / "base", home / "bf16", dirs_exist_ok=True)
    AutoModelForCausalLM.from_pretrained(home / "base", dtype=torch.bfloat16).save_pretrained(home / "bf16")
    run = train(home, f"faint-{rank}", model="bf16", optim__lr=2e-5, policy__lora_rank=rank)
    lit_reason("export", run, dtype="float32", output=tmp_path / "exact")
    assert re.search(r"rounded to bfloat16, the gap is \S+ Avoid that", capsys.readouterr().out)
    for name in ("model", "again"):
        lit_reason("export", run, output=tmp_path / name)
    warning = "only an evaluation of the export itself holds"
    assert warning in capsys.readouterr().out and warning in (tmp_path / "model/README.md").read_text()

    def flat(folder):
        return torch.cat([weight.flatten() for _, weight in sorted(load_file(folder / "model.safetensors").items())])

    start, exact, stored = flat(home / "bf16").float(), flat(tmp_path / "exact"), flat(tmp_path / "model")
    assert stored.dtype == torch.bfloat16 and stored.equal(flat(tmp_path / "again"))

    def share_kept(weights):
        return ((weights.float() - start) @ (exact - start) / (exact - start).square().sum()).item()

    assert share_kept(exact.bfloat16()) < 0.1
    assert share_kept(stored) == pytest.approx(1, abs=0.3)


def test_a_wrong_weight_is_not_taken_for_rounding(lora_run, tmp_path, capsys, monkeypatch):
    rounded = exporter._rounded_weights
    monkeypatch.setattr(exporter, "_rounded_weights", lambda *given: ((n, w * 1.1) for n, w in rounded(*given)))
    assert "past the tolerance" in refusal(capsys, lora_run, output=tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_float16_is_refused_where_it_is_past_the_tolerance(lora_run, tmp_path, capsys):
    assert "leave --dtype out" in refusal(capsys, lora_run, dtype="float16", tolerance=1e-5, output=tmp_path / "m")
    lit_reason("export", lora_run, dtype="float16", output=tmp_path / "m")
    assert {weight.dtype for weight in load_file(tmp_path / "m" / "model.safetensors").values()} == {torch.float16}


def test_the_tokenizer_is_the_bases_own_under_the_names_of_transformers_4(home, lora_run, tmp_path):
    config = home / "base/tokenizer_config.json"
    saved = json.loads(config.read_text()) | {"extra_special_tokens": ["<|stop|>"], "kept": "as it is"}
    config.write_text(json.dumps(saved))
    lit_reason("export", lora_run, output=tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (home / "base/tokenizer.json").read_bytes()
    del saved["extra_special_tokens"]
    old_names = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<|stop|>"]}
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == saved | old_names
    assert "<|stop|>" in AutoTokenizer.from_pretrained(tmp_path).all_special_tokens


def test_a_checkpoint_alone_is_enough_and_its_base_may_have_moved(home, lora_run, tmp_path, capsys):
    shutil.copy(lora_run / "checkpoints" / "last.ckpt", tmp_path / "alone.ckpt")
    (home / "base").rename(tmp_path / "moved")
    try:
        assert "set --base" in refusal(capsys, tmp_path / "alone.ckpt", output=tmp_path / "model")
        lit_reason(
            "export", tmp_path / "alone.ckpt", base=tmp_path / "moved", dtype="float32", output=tmp_path / "model"
        )
    finally:
        (tmp_path / "moved").rename(home / "base")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), by_hand(lora_run, home / "base"))


def test_nothing_is_overwritten_or_left_half_written(lora_run, tmp_path, capsys, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "mine.txt").write_text("mine")
    assert "never overwritten" in refusal(capsys, lora_run, output=tmp_path)
    assert "never overwritten" in refusal(capsys, lora_run, output=tmp_path / "mine.txt")
    assert "no checkpoint" in refusal(capsys, tmp_path, output=tmp_path / "model")
    assert "not a checkpoint" in refusal(capsys, tmp_path / "mine.txt", output=tmp_path / "model")
    monkeypatch.setattr(exporter, "write_settings", full_disk)
    assert "No space left" in refusal(capsys, lora_run, output=tmp_path / "model")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.txt": "mine"}
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "you are in it" in refusal(capsys, lora_run, output=".")


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lit_reason", "export", "--help"], capture_output=True, text=True
    )
    assert "--adapter" in result.stdout and not re.search(r"\| +torch\n", result.stderr)
