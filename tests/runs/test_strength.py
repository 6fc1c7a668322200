"""The dial: an export at a multiple of the trained change, and the one that `compress` chooses."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_reason import compare, compress, export
from lit_reason.errors import UserError
from tests.guesser import save_chain
from tests.runs.test_compress import SMALL

RELEASED = Path(__file__).parents[1] / "fixtures/released"
OPENING = "Answer1: \\boxed{"
WORDS = ["read\n", "plan\n", "work\n", "check\n"]


def weights(folder):
    return {name: weight.float() for name, weight in load_file(Path(folder, "model.safetensors")).items()}


@pytest.mark.parametrize("adapter", [False, True])
def test_half_of_an_adapters_change_is_halfway_between_the_models(tmp_path, monkeypatch, adapter):
    monkeypatch.chdir(RELEASED)
    export("fit", output=str(tmp_path / "half"), strength=0.5, adapter=adapter, dtype="float32")
    start, full = weights("model"), weights("export")
    if adapter:
        merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), tmp_path / "half")
        half = {name: weight for name, weight in merged.merge_and_unload().state_dict().items() if name in start}
    else:
        half = weights(tmp_path / "half")
    assert max((full[name] - start[name]).abs().max() for name in start) > 1e-3
    torch.testing.assert_close(half, {name: (start[name] + full[name]) / 2 for name in start}, rtol=0, atol=1e-6)
    card = (tmp_path / "half/README.md").read_text()
    assert "0.5 times the trained change" in card and "nothing is claimed" in card


def test_a_strength_is_a_number_from_zero_up(tmp_path):
    with pytest.raises(UserError, match="--strength must be"):
        export(str(RELEASED / "fit"), output=str(tmp_path / "out"), strength=-1)


class Overdo(Callback):
    """Stands for training. Past a strength of 0.3 the model drops its check, and past `skips_at` its work too."""

    skips_at = 0.7

    def on_train_batch_end(self, trainer, module, *_):
        head = module.policy.model.lm_head.weight
        opening = module.llm.source.tokenizer.convert_tokens_to_ids(OPENING)
        if trainer.global_step == 1:
            gap = torch.tensor(9.0).log() / 32**0.5  # between the odds of going on and of answering
            head.data[opening, 1] += gap / self.skips_at
            head.data[opening, 3] += gap / 0.3


def needs_work_or_no_check(completions, hard, **_):
    pairs = zip(completions, hard, strict=True)
    return [float("7" in reply and ("work" in reply if is_hard else "check" not in reply)) for reply, is_hard in pairs]


@pytest.fixture
def overdone(tmp_path, monkeypatch):
    """Half of the problems need the work, and the others gain from either cut."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # it would take a third of the time
    follows = {word: {after: 0.9, OPENING: 0.1} for word, after in itertools.pairwise(WORDS)}
    follows |= {WORDS[-1]: {OPENING: 1.0}, OPENING: {"7}": 1.0}, "7}": {"<|end|>": 1.0}}
    model = save_chain(tmp_path / "start", {WORDS[0]: 1.0}, follows)
    rows = [{"question": f"What is {n} - {n} + 7?", "answer": "7", "hard": n % 2 == 0} for n in range(300)]
    flags = [*SMALL, "--optim.lr=0", "--policy.lora_rank=0", "--eval.temperature=0", "--trainer.max_steps=2"]
    flags += [f"--trainer.callbacks+={__name__}.Overdo", "--test_size=40", "--general_instructions=false"]
    flags += ["--baselines.allowance=1"]
    return lambda: compress(model, rows, task=needs_work_or_no_check, margin=0.2, output=tmp_path / "out", flags=flags)


@pytest.mark.slow
def test_compress_judges_the_strongest_setting_that_holds(overdone, tmp_path):
    result = overdone()
    verdict = json.loads((result.folder / "verdict.json").read_text())
    assert (result.verdict, verdict["strength"], verdict["tuned"]["accuracy"]["value"]) == ("shown", 0.6, 1)
    assert verdict["token_ratio"]["value"] == pytest.approx(6 / 7)
    assert "--strength=0.6" in result.summary and "Saving shown" in (result.model / "README.md").read_text()
    assert not (result.folder / "fit/checkpoints/best.ckpt").exists()

    same = export(str(result.folder), output=str(tmp_path / "same")).folder
    torch.testing.assert_close(weights(same), weights(result.model), rtol=0, atol=0)
    whole = export(str(result.folder), output=str(tmp_path / "whole"), strength=1).folder
    assert "Saving shown" not in (whole / "README.md").read_text()
    start, whole = weights(tmp_path / "start"), weights(whole)
    expected = {name: start[name].lerp(whole[name], 0.6) for name in start}
    torch.testing.assert_close(weights(same), expected, rtol=2**-6, atol=2**-7)


@pytest.mark.slow
def test_a_checkpoint_that_holds_at_no_strength_is_not_handed_over(overdone, monkeypatch, tmp_path):
    monkeypatch.setattr(Overdo, "skips_at", 0.1)
    monkeypatch.setattr("lit_reason.workflows.compressing.choosing.LOWER_STRENGTHS", [0.2])
    result = overdone()
    assert (result.verdict, result.model) == ("worse", None)
    assert "Nothing was put on the test set, as on the validation set accuracy fell by 100.0" in result.summary
    assert not any((result.folder / name).exists() for name in ("judging", "model", ".candidate"))
    assert compare(result.folder).outcome == "worse"
    assert "validation accepted no checkpoint" in export(str(result.folder), output=str(tmp_path / "anyway")).summary
