"""The small agent: a Llama taught from scratch to imitate the teacher's episodes in `wiki`."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast

from studying.teaching import IGNORED, imitate
from studying.wiki import Walk, teacher_turns, words

_FIRST_WIKI = 10**6  # those of the problems have lower numbers
_NO_THINKING = 0.03  # of the episodes, so that this free alternative is fair
_BATCH_EPISODES = 20
_SORTED_TOGETHER = 10  # batches
_END = "<|end|>"
_CLOSING = "\n</think>\n\n"
_OPENING = "<|assistant|><think>"
_ROLES = ("<|user|>", "<|assistant|>", "<|tool|>")
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>"
    "{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' if m.role == 'assistant' }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)

Example = tuple[torch.Tensor, torch.Tensor]  # tokens and labels


def build_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({"<|unknown|>": 0}, unk_token="<|unknown|>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens([_END, *_ROLES])
    core.add_tokens(["open_page", "<think>", _CLOSING, "\n" + _CLOSING, *words()])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE)


def teach(folder: Path, steps: int) -> None:
    tokenizer = build_tokenizer()
    imitate(tokenizer, _batches(tokenizer), steps, folder)


def example(tokenizer: PreTrainedTokenizerFast, walk: Walk, rng: random.Random) -> Example:
    """Only the agent's own tokens have labels."""
    thinks = rng.random() >= _NO_THINKING
    given = f"open_page<|user|>{walk.question}"
    tokens: list[int] = []
    labels: list[int] = []
    for thinking, said, result in teacher_turns(walk, rng):
        context = tokenizer.encode(given + _OPENING if thinks else f"{given}{_OPENING}\n{_CLOSING}")
        own = tokenizer.encode(thinking + _CLOSING + said + _END if thinks else said + _END)
        tokens += context + own
        labels += [IGNORED] * len(context) + own
        given = f"<|tool|>{result}"
    return torch.tensor(tokens), torch.tensor(labels)


def _batches(tokenizer: PreTrainedTokenizerFast) -> Iterator[Example]:
    """Episodes of like length go together, which wastes little on padding."""
    rng = random.Random(0)
    examples = (example(tokenizer, Walk.drawn(wiki), rng) for wiki in itertools.count(_FIRST_WIKI))
    while True:
        drawn = sorted(itertools.islice(examples, _SORTED_TOGETHER * _BATCH_EPISODES), key=lambda each: len(each[0]))
        for start in rng.sample(range(0, len(drawn), _BATCH_EPISODES), _SORTED_TOGETHER):
            tokens, labels = map(list, zip(*drawn[start : start + _BATCH_EPISODES], strict=True))
            yield pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=IGNORED)
