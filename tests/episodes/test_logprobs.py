"""Three turns under real chat templates, against plain transformers on the chat as a client would send it."""

import json
import re
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.llm import LLM
from lit_reason.records import Episode, Problem, Prompt, Rollout, Turn
from lit_reason.rl.micro_batches import TrainingSample, pack, samples_of, split
from lit_reason.settings import Limits, PolicySettings, RolloutSettings
from lit_reason.tasks.choosing import make_task
from tests.episodes.world import TEMPLATE, Reciter, double, trl_template
from tests.tiny import byte_tokenizer, save_tiny_model

CPU = torch.device("cpu")
DAY = date(2024, 7, 26)  # prompts always have this date
THOUGHTS = ["First 3.", "Now 6.", "That is it."]
FORGETFUL = TEMPLATE.replace("{% if m.reasoning_content %}", "{% if false %}")
CALLS_AS_TEXT = FORGETFUL.replace("in m.tool_calls", "in []")
HARMONY = ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
CHAT_ML = ["<|im_start|>", "<|im_end|>"]


def smollm3_template():
    if not isinstance(path := try_to_load_from_cache("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"), str):
        pytest.skip("run `hf download HuggingFaceTB/SmolLM3-3B chat_template.jinja` first")
    return Path(path).read_text("utf-8")


def tagged(thought, number, gap="\n"):
    call = json.dumps({"name": "double", "arguments": {"number": number}})
    said = f"<tool_call>{gap}{call}{gap}</tool_call>" if number else "12"
    return f"<think>{gap}{thought}{gap}</think>{gap}{gap}{said}"


def harmony(thought, number):
    call = f'commentary to=functions.double <|constrain|>json<|message|>{{"number":{number}}}<|call|>'
    said = call if number else "final<|message|>12<|return|>"
    return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>{said}"


def parsed(key):
    def message(thought, number):
        calls = [{"type": "function", "function": {"name": "double", "arguments": {"number": number}}}]
        return {"role": "assistant", "content": "", key: thought, "tool_calls": calls}

    return message


def as_text(thought, number):
    return {"role": "assistant", "content": tagged(thought, number)}


def chat_ml(thought, number):
    return tagged(thought, number) + "<|im_end|>"


# The model's type, its template, marks and stops, its turn, that turn as a client sends it, and the branches it takes.
CASES = {
    "qwen3": ("qwen3", lambda: trl_template("qwen3"), CHAT_ML, 1, chat_ml, parsed("reasoning_content"), 1),
    "smollm3": ("smollm3", smollm3_template, CHAT_ML, 1, chat_ml, as_text, 1),
    "gpt-oss": ("gpt_oss", lambda: trl_template("gptoss"), HARMONY, 2, harmony, parsed("thinking"), 3),
    "forgetful": ("llama", lambda: FORGETFUL, ["<|end|>"], 1, lambda *a: tagged(*a, "") + "<|end|>", parsed("x"), 3),
    "text": ("llama", lambda: CALLS_AS_TEXT, ["<|end|>"], 1, lambda *a: tagged(*a) + "<|end|>", as_text, 1),
}


class Played:
    def __init__(self, folder, name, **policy):
        kind, template, marks, stops, self.turn, self.message, self.branches = CASES[name]
        self.tokenizer = tokenizer = byte_tokenizer(template(), words=marks)
        tokenizer.eos_token = marks[-1]
        experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 64} if kind == "gpt_oss" else {}
        stop_ids = tokenizer.convert_tokens_to_ids(marks[-stops:])
        save_tiny_model(folder, kind, tokenizer, eos_token_id=stop_ids, max_position_embeddings=4096, **experts)
        self.plain = AutoModelForCausalLM.from_pretrained(folder)
        self.sampler = Reciter(self.turns(THOUGHTS))
        settings = PolicySettings(str(folder), activation_checkpointing=False, **policy)
        llm = LLM.open(settings, PromptFormat(), self.sampler, Limits(999))
        self.llm = llm.loaded(CPU, torch.float32, learns=True)
        self.collector = llm.collector(make_task("number", tools=[double]))
        self.sampling = llm.sampling(RolloutSettings())
        [self.group] = self.collector.collect(
            [Prompt((Problem("Twice twice 3?", "12"),), 0)], 1, llm.limit_for, self.sampling
        )

    def turns(self, thoughts):
        return [self.tokenizer.encode(self.turn(*each)) for each in zip(thoughts, (3, 6, None), strict=True)]

    def served(self, thoughts):
        """Each turn's context, as a server renders it."""
        chat = [{"role": "user", "content": "Twice twice 3?"}]
        for thought, number in zip(thoughts[:2], (3, 6), strict=True):
            chat += [self.message(thought, number), {"role": "tool", "name": "double", "content": str(2 * number)}]
        template = re.sub(r"strftime_now\((.*?)\)", lambda call: f"{DAY:{call[1]}}", self.tokenizer.chat_template)
        options = {"tools": [double], "add_generation_prompt": True, "chat_template": template}
        return [self.tokenizer.apply_chat_template(chat[:end], **options)["input_ids"] for end in (1, 3, 5)]

    def plain_logprobs(self, thoughts):
        found = []
        for context, turn in zip(self.served(thoughts), self.turns(thoughts), strict=True):
            logits = self.plain(torch.tensor([context + turn])).logits[0, len(context) - 1 : -1]
            found.append(logits.log_softmax(-1)[range(len(turn)), turn])
        return torch.cat(found)

    def logprobs(self, samples):
        return self.llm.policy(pack(samples, CPU), 1.0)[0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (CASES[name][0] != "llama")) for name in CASES]
)
def test_logprobs_and_gradients_are_those_of_the_models_own_tokens_as_served(tmp_path, name):
    played = Played(tmp_path, name)
    assert played.sampler.contexts == played.served(THOUGHTS)
    assert played.group.correct.all()
    assert played.group.lengths[0] == sum(map(len, played.turns(THOUGHTS)))

    [[sample]] = samples_of([played.group], [[1.0]])
    ours, theirs = played.logprobs([sample]), played.plain_logprobs(THOUGHTS)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    ours.sum().backward()
    theirs.sum().backward()
    for weight, plain in zip(played.llm.policy.model.parameters(), played.plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, plain.grad, atol=1e-3 * plain.grad.abs().max().item(), rtol=0)

    # A model that takes no tree of sequences gets a plain one for each branch.
    parts = split([sample], 0)
    assert [len(pack(part, CPU).sequence_lengths) for part in parts] == [1] * played.branches
    with torch.no_grad():
        torch.testing.assert_close(torch.cat(list(map(played.logprobs, parts))), theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["forgetful", "text"])
@torch.no_grad()
def test_deleted_thinking_leaves_the_later_contexts_too(tmp_path, name):
    played = Played(tmp_path, name)
    [rollout] = played.group.rollouts
    text = "".join(played.tokenizer.decode([token])[0] for token in rollout.tokens)
    keep = np.ones(len(text), bool)
    for words in ("First ", "Now "):
        keep[text.index(words) : text.index(words) + len(words)] = False
    [group] = played.collector.graded([(played.group.prompt, rollout.keeping(keep))], played.sampling)
    assert group.correct.all() and group.lengths[0] == len(text) - 10

    samples = [own[0] for own in samples_of([group, played.group], [[1.0], [1.0]])]
    expected = torch.cat([played.plain_logprobs(["3.", "6.", THOUGHTS[2]]), played.plain_logprobs(THOUGHTS)])
    torch.testing.assert_close(played.logprobs(samples), expected, atol=2e-4, rtol=0)


def test_a_teacher_that_takes_one_sequence_at_a_time_scores_every_turn(tmp_path, monkeypatch):
    played = Played(tmp_path, "forgetful", lora_rank=2)
    monkeypatch.setattr("lit_reason.llm.deal", lambda samples, *_: split(samples, 0)[::-1])
    [ours] = played.llm.reference_logprobs(samples_of([played.group], [[1.0]])[0], 1.0, 0)
    np.testing.assert_allclose(ours, played.plain_logprobs(THOUGHTS).detach(), atol=2e-4)


def test_what_episodes_share_is_computed_once():
    def sample(tokens, *edits):
        turns = tuple(Turn(dropped, np.array(given, int), length, 0, "", {}) for dropped, given, length in edits)
        return TrainingSample(
            None, prompt, Rollout(np.array(tokens), np.zeros(len(tokens)), True, episode=Episode(turns))
        )

    prompt = np.array([1, 2, 3])
    # Both see the observation 4 in place of the prompt's last token. The second loses its 30 after its first turn.
    batch = pack(
        [sample([10, 11, 12], (1, [4], 2), (0, [5], 1)), sample([30, 31, 32], (1, [4], 2), (2, [31, 6], 1))], CPU
    )
    assert batch.tokens.tolist() == [1, 2, 4, 10, 11, 5, 30, 31, 6]
    assert batch.positions.tolist() == [0, 1, 2, 3, 4, 5, 3, 3, 4]
    assert batch.ancestors == ((), (0,), (0,), (0,))
    assert batch.logit_indices.tolist() == [2, 3, 5, 2, 6, 8]
    assert batch.targets.tolist() == [10, 11, 12, 30, 31, 32]
