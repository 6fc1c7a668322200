"""Tools and environments as one writes them for TRL, and stand-ins for a model that calls them."""

import asyncio
import json
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from lit_reason.records import Rollout
from lit_reason.sampling.sampler import Sampler, TextRollout
from tests.tiny import byte_tokenizer, save_tiny_model

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
UNREACHABLE = ()


def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    if number in UNREACHABLE:
        raise ConnectionRefusedError("the service is down")
    return 2 * number


async def halve(number: int) -> float:
    """Halve a number.

    Args:
        number: The number.
    """
    await asyncio.sleep(0)
    return number / 2


def stall(path: str) -> str:
    """Start a program that never ends, and wait for it.

    Args:
        path: The file in which to leave its id.
    """
    program = subprocess.Popen(["sleep", "600"])
    Path(path).write_text(str(program.pid))
    while True:
        program.wait()


def leave(number: int) -> str:
    """Exit.

    Args:
        number: The status.
    """
    sys.exit(number)


TOOLS = [double, halve]


class Tank:
    """It draws its own task, and its connection works only in the thread that made it."""

    made = 0

    def __init__(self):
        Tank.made += 1
        self._connection = sqlite3.connect(":memory:")

    def reset(self, **row) -> str:
        self.level, self.mark = 0, row.get("mark") or random.randint(1, 3)
        return f"Fill it to {self.mark}."

    def get_reward(self) -> float:
        return float(self.level == self.mark)

    def pour(self, litres: int) -> int:
        """Pour water in.

        Args:
            litres: How much.
        """
        [[self.level]] = self._connection.execute("select ? + ?", (self.level, litres))
        return self.level


class WordyTank(Tank):
    def reset(self, **row) -> str:
        told = super().reset(**row)
        return f"Up to the brim! {told}" if self.mark == 3 else told


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def trl_template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text("utf-8")


class Stub(Sampler):
    """Answers each chat by `reply`, with a token for each character. It gives one result, and then asks for more."""

    needs_weights = needs_tokenizer = False

    def __init__(self, reply=None):
        self.reply = reply or getattr(self, "reply", None)
        self.chats = []

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        return [[self._rollout(request) for _ in request.seeds] for request in requests]

    def stream(self, requests, sampling, progress):
        for index, request in enumerate(requests):
            yield index, self.sample([request], sampling, progress)[0]

    def _rollout(self, request):
        self.chats.append(messages := request.chat.messages)
        whole = self.reply(messages)
        text = whole[: request.limit]
        prompt = sum(len(each["content"]) + len(each.get("reasoning_content", "")) for each in messages) + 200
        return TextRollout(text == whole, text=text, length=len(text), prompt_length=prompt)


class Careful(Stub):
    """Thinks, doubles the number once, and answers."""

    thought, calls = "Let me think about that. " * 4, 1

    def reply(self, messages):
        results = [each["content"] for each in messages if each["role"] == "tool"]
        asked = call("double", number=int(re.search(r"\d+", messages[0]["content"])[0]))
        return f"<think>{self.thought}</think>{asked if len(results) < self.calls else results[-1]}"


class Brief(Careful):
    thought = "Easy."


class Sloppy(Brief):
    """Gets two numbers in three wrong."""

    def reply(self, messages):
        return "0" if messages[1:] and int(messages[-1]["content"]) % 3 else super().reply(messages)


class Hasty(Careful):
    """Thinks less than `Careful` and writes fewer tokens in all, but asks three times."""

    thought, calls = "", 3


class Obliging(Careful):
    """Is hasty when it is asked to be brief."""

    def reply(self, messages):
        return Careful.reply(Hasty if "brief" in messages[0]["content"] else Careful, messages)


class Pourer(Stub):
    """Fills a `Tank` in one go."""

    thought, most = "Let me think about that. ", 9

    def reply(self, messages):
        if messages[1:]:
            return f"It holds {messages[-1]['content']}."
        return f"<think>{self.thought}</think>{call('pour', litres=min(int(messages[0]['content'][-2]), self.most))}"


class ShortPourer(Pourer):
    thought, most = "", 2


class Reciter(Sampler):
    """Gives the tokens of `turns`, one after the other, and keeps the context of each."""

    def __init__(self, turns):
        self.turns, self.contexts = turns, []

    def serving(self, policy):
        return nullcontext()

    def sample(self, requests, sampling, progress):
        [request] = requests
        tokens = np.array(self.turns[len(self.contexts)], np.int32)
        self.contexts.append(request.prompt_tokens.tolist())
        return [[Rollout(tokens, np.full(len(tokens), np.nan, np.float32), True)]]


def save_babbler(folder, *calls):
    """A random model whose few likely tokens are whole calls, a digit, its thinking's end and its stop."""
    tokenizer = byte_tokenizer(TEMPLATE, words=[*calls, "</think>"])
    save_tiny_model(folder, tokenizer=tokenizer, initializer_range=0.05)
    model = AutoModelForCausalLM.from_pretrained(folder)
    likely = tokenizer.convert_tokens_to_ids([*calls, "4", "</think>", "<|end|>"])
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.5
        model.lm_head.weight[:, 0] = -5
        model.lm_head.weight[likely, 0] = 0
    model.save_pretrained(folder)
    return Path(folder)
