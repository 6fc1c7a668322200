"""The starting model: a small Llama taught from scratch to imitate the teacher, in the product's prompt format."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_wsd_schedule

from lit_reason.grading.prompt_format import INSTRUCTION, PromptEncoder, PromptFormat
from lit_reason.records import Chat
from studying.task import LEVELS, draw_puzzle, teacher_thinking, words

MOST_PROBLEMS = 5
_SIZES = (1, 1, 1, 1, 2, 2, 3, 3, 4, 5)  # N, as often as it is taught
_FORCED, _NO_THINKING = 0.25, 0.03  # shares of the examples with N = 1; the first includes the second
_ALONE_AT_FIRST = 0.25  # of the steps have N = 1: the search is learned sooner with nothing beside it
_BATCH_TOKENS = 1200
_LEARNING_RATE = 4e-3
_END = "<|end|>"
_CLOSING = "\n</think>\n\n"
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>")
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)
IGNORED = -100

Example = tuple[list[int], list[int]]  # a prompt's tokens and a reply's


def build_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({"<|unknown|>": 0}, unk_token="<|unknown|>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens([_END, *_ROLES])
    for i in range(1, MOST_PROBLEMS + 1):
        core.add_tokens([f"Problem {i}: ", f"### Problem {i}", f"\nAnswer{i}: \\boxed{{"])
    core.add_tokens([INSTRUCTION, "<think>", _CLOSING, "\n" + _CLOSING, "\n\n", "Answer1: \\boxed{", *words()])
    core.add_tokens([f"{answer}}}" for answer in range(1, LEVELS[-1] + 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE)


def teach(folder: Path, steps: int) -> None:
    tokenizer = build_tokenizer()
    encoder = PromptEncoder(PromptFormat(), tokenizer, [tokenizer.eos_token_id])
    rng = random.Random(0)
    alone = itertools.islice(_batches(encoder, (1,), rng), int(_ALONE_AT_FIRST * steps))
    imitate(tokenizer, itertools.chain(alone, _batches(encoder, _SIZES, rng)), steps, folder)


def imitate(
    tokenizer: PreTrainedTokenizerFast, batches: Iterator[tuple[torch.Tensor, torch.Tensor]], steps: int, folder: Path
) -> None:
    """Train a new model on batches of tokens and labels, and save it."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=1024,
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = get_wsd_schedule(optimizer, steps // 30, steps // 4, steps)
    for step in range(1, steps + 1):
        tokens, labels = next(batches)
        loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 250 == 0:
            print(f"teaching step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def example(encoder: PromptEncoder, size: int, rng: random.Random) -> Example:
    """Some examples teach the best answer with no thinking, or after a cut, so that these alternatives are fair."""
    puzzles = [draw_puzzle(rng, rng.choice(LEVELS), "train") for _ in range(size)]
    thoughts = list(enumerate((teacher_thinking(puzzle, rng) for puzzle in puzzles), 1))
    work = "\n\n".join(f"### Problem {i}{text}\n{_answer(i, answer)}" for i, (text, answer) in thoughts)
    messages, encode = encoder.wording.messages([puzzle.question for puzzle in puzzles]), encoder.tokenizer.encode
    prompt, chance = encoder.encode(Chat(messages, thinking=True)), rng.random()
    if size > 1 or chance >= _FORCED:
        answers = "\n".join(_answer(i, answer) for i, (_, answer) in thoughts)
        return prompt, encode(work + _CLOSING + answers + _END)
    ending, thinking = encode(_answer(1, puzzles[0].answer) + _END), encode(work)
    if chance < _NO_THINKING:
        return encoder.encode(Chat(messages, thinking=False)), ending
    return prompt + thinking[: rng.randrange(1, len(thinking))] + encode(_CLOSING), ending


def _answer(number: int, answer: int) -> str:
    return f"Answer{number}: \\boxed{{{answer}}}"


def _batches(
    encoder: PromptEncoder, sizes: tuple[int, ...], rng: random.Random
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Examples of like length go together, which wastes little on padding."""
    while True:
        examples = sorted((example(encoder, rng.choice(sizes), rng) for _ in range(100)), key=_length)
        batches: list[list[Example]] = [[]]
        for each in examples:
            if _length(each) * (len(batches[-1]) + 1) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(each)
        yield from map(_padded, rng.sample(batches, len(batches)))


def _length(each: Example) -> int:
    return len(each[0]) + len(each[1])


def _padded(batch: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(_length, batch))
    tokens = [(prompt + reply + [0] * width)[:width] for prompt, reply in batch]
    labels = [([IGNORED] * len(prompt) + reply + [IGNORED] * width)[:width] for prompt, reply in batch]
    return torch.tensor(tokens), torch.tensor(labels)
