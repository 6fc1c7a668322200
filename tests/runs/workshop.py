"""A tiny model that is sometimes right, five problems for it, and ways to run and read whole runs."""

import gc
import json
import multiprocessing
import os
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.shard_files import StoredTensor
from tests.tiny import byte_tokenizer, lit_reason, read_metrics, save_tiny_model


def furnish(folder, **sizes):
    """Write `model`, two problem files and `tiny.yaml` into a folder, and give the path of the last."""
    folder = Path(folder)
    answers = [f"\nAnswer {i}: \\boxed{{{gold}}}" + "." * n for i in (1, 2) for gold in (1, 2) for n in range(24)]
    # Many stop tokens, so that rollouts end at unequal lengths.
    save_tiny_model(folder / "model", tokenizer=byte_tokenizer(words=answers), eos_token_id=[*range(200, 240)], **sizes)
    for name, numbers in {"train": range(3, 8), "val": range(8, 13)}.items():
        rows = ({"question": f"{n} - {n - 1 - n % 2}?", "answer": str(1 + n % 2)} for n in numbers)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "policy": {"name": str(folder / "model")},
        "data": {"train": str(folder / "train.jsonl"), "val": str(folder / "val.jsonl"), "prompts_per_step": 3},
        "prompt": {"init_args": {"instruction": "Go."}},
        "rollout": {"group_size": 4},
        "budget": {"tokens": 8, "eval_tokens": 8},
        "optim": {"lr": 0.003},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))
    return folder / "tiny.yaml"


def save_trained_adapter(base, folder):
    """A LoRA adapter of rank 3 that really changes the model."""
    torch.manual_seed(1)
    config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return Path(folder)


def fit(config, output, *flags, **named):
    lit_reason("fit", f"--config={config}", *flags, output=output, **named)
    return Path(output)


def stop_after(monkeypatch, count, error, kind=BuiltinSampler):
    """The sampler raises once, when `count` streamed prompts have ended. Gives the list of all that end."""
    ended, stream, raised = [], kind.stream, []

    def stopping(*asked):
        for each in stream(*asked):
            ended.append(each)
            yield each
            if len(ended) == count and not raised:
                raised.append(error)
                raise error

    monkeypatch.setattr(kind, "stream", stopping)
    return ended


def last(run, name="last"):
    return _in_memory(read_checkpoint(Path(run, "checkpoints", f"{name}.ckpt")))


def _in_memory(value):
    if isinstance(value, dict):
        return {key: _in_memory(each) for key, each in value.items()}
    return value.read() if isinstance(value, StoredTensor) else value


def outcome(run):
    """All that a run leaves, but for its timings and its name."""
    run, checkpoint = Path(run), last(run)
    del checkpoint["callbacks"]["Checkpointer"]["run"]
    texts = {str(path.relative_to(run)): path.read_text() for path in sorted(run.glob("*/**/*.json*"))}
    metrics = [{name: v for name, v in row.items() if not name.startswith("time/")} for row in read_metrics(run)]
    tensors = {key: checkpoint[key] for key in ("global_step", "state_dict", "optimizer")}
    return {"tensors": tensors, "callbacks": checkpoint["callbacks"], "metrics": metrics, "texts": texts}


def assert_same_outcome(run, expected_run):
    actual, expected = outcome(run), outcome(expected_run)
    torch.testing.assert_close(actual.pop("tensors"), expected.pop("tensors"), rtol=0, atol=0)
    for part in expected:
        assert actual[part] == expected[part], part


def start_process(work, *arguments):
    """Run a function in a fork of a server that has imported the trainer but not yet started torch's threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_reason.cli.commands", "transformers.models.llama.modeling_llama", __name__])
    process = context.Process(target=_in_folder, args=(Path.cwd(), work, *arguments), daemon=True)
    process.start()
    return process


def _in_folder(folder, work, *arguments):
    os.chdir(folder)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would copy the server's pages
    work(*arguments)
