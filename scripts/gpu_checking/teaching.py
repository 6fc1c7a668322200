"""A small Qwen3, taught from scratch to count at length before it answers a question that needs no thought.

It counts to `shortest`, and may stop there or at five later marks, the last at twice that. So there are tokens to save.
"""

import random
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import Qwen3Config, Qwen3ForCausalLM, get_wsd_schedule

from lit_reason.grading.prompt_format import INSTRUCTION, PromptEncoder, PromptFormat
from lit_reason.records import Chat
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
_MARKS = 5
_STOP = 0.35  # the chance at each mark. An evaluation's top-p would drop a much smaller one
_CUT = 0.5  # the share of examples that are cut short: they teach it to look back at the question, from near and far
_CLOSING = "\n</think>\n\n"
_OPENING = "Answer1: \\boxed{"
_IGNORED = -100


class Lesson(NamedTuple):
    shortest: int
    width: int
    layers: int
    steps: int
    batch: int


FULL = Lesson(shortest=1000, width=256, layers=4, steps=1500, batch=32)
TOY = Lesson(shortest=10, width=64, layers=2, steps=120, batch=8)


def problem(box: int) -> dict[str, str]:
    word = random.Random(box).choice(_NUMBERS)
    return {"question": f"Box {box} holds {word}. How many?", "answer": str(2 + _NUMBERS.index(word))}


class Teacher:
    def __init__(self, shortest: int) -> None:
        self.shortest = shortest
        self.rng = random.Random(0)
        # Two spellings of each count keep the tokens uncertain, as a real model's are. A line is a sentence to prune.
        counts = [[f"{count},\n", f"{count};\n"] for count in range(1, 2 * shortest + 1)]
        words = [INSTRUCTION, "<think>", _CLOSING, _OPENING, *_NUMBERS, *(word for pair in counts for word in pair)]
        self.tokenizer = byte_tokenizer(CHAT_TEMPLATE + "{{ '<think>' if add_generation_prompt }}", words)
        self.counts = [self.tokenizer.convert_tokens_to_ids(pair) for pair in counts]
        self.encoder = PromptEncoder(PromptFormat(), self.tokenizer, [self.tokenizer.eos_token_id])

    def example(self) -> tuple[list[int], list[int]]:
        """Tokens and their labels. The answer is the third from the end."""
        rng = self.rng
        row = problem(rng.randrange(10_000))
        prompt = self.encoder.encode(Chat(self.encoder.wording.messages([row["question"]]), thinking=True))
        mark = next((mark for mark in range(_MARKS) if rng.random() < _STOP), _MARKS)
        length = self.shortest + mark * self.shortest // _MARKS
        cut = rng.random() < _CUT
        if cut:
            length = int(self.shortest ** rng.random())
        thinking = [rng.choice(pair) for pair in self.counts[:length]]
        closing, *ending = self.tokenizer.encode(f"{_CLOSING}{_OPENING}{row['answer']}}}{self.tokenizer.eos_token}")
        labels = [_IGNORED] * len(prompt) + thinking + [_IGNORED if cut else closing] + ending
        return [*prompt, *thinking, closing, *ending], labels

    def batch(self, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Padded tokens, their labels, and the place of each answer."""
        examples = [self.example() for _ in range(size)]
        width = max(len(tokens) for tokens, _ in examples)
        return (
            torch.tensor([tokens + [0] * (width - len(tokens)) for tokens, _ in examples], device=device),
            torch.tensor([labels + [_IGNORED] * (width - len(labels)) for _, labels in examples], device=device),
            torch.tensor([len(tokens) - 3 for tokens, _ in examples], device=device),
        )


def teach(folder: Path, lesson: Lesson, device: torch.device) -> Path:
    teacher = Teacher(lesson.shortest)
    config = Qwen3Config(
        vocab_size=len(teacher.tokenizer),
        hidden_size=lesson.width,
        intermediate_size=3 * lesson.width,
        num_hidden_layers=lesson.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=lesson.width // 4,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        eos_token_id=teacher.tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.4 / lesson.width, betas=(0.9, 0.98), fused=True)
    schedule = get_wsd_schedule(optimizer, lesson.steps // 20, lesson.steps // 4, lesson.steps)
    for step in range(1, lesson.steps + 1):
        tokens, labels, answers = teacher.batch(lesson.batch, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            output = model(input_ids=tokens, labels=labels, use_cache=False)
        # The answer is one token in a thousand, so it gets a loss of its own.
        rows = torch.arange(lesson.batch, device=device)
        answer_loss = F.cross_entropy(output.logits[rows, answers - 1].float(), tokens[rows, answers])
        (output.loss + answer_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (lesson.steps // 5) == 0:
            print(f"teaching step {step}: loss {output.loss.item():.3f}, on the answer {answer_loss.item():.3f}")
    model.to(torch.bfloat16).save_pretrained(folder)
    teacher.tokenizer.save_pretrained(folder)
    return folder
