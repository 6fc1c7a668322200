"""Write a made-up log of requests and responses, on which to time `audit`.

python scripts/make_log.py FILE ENTRIES
"""

import json
import random
import sys
from pathlib import Path

_WORDS = "so the order was placed and then we check if it has been paid for wait maybe not let me look again".split()  # noqa: SIM905
_REPLIES = {
    "sort": "billing",
    "extract": '{"order": 17, "paid": true}',
    "draft": "Thank you for writing to us. We have looked into your order, and it will be with you by Friday.",
}
_TEMPLATES = 5000


def entry(rng: random.Random) -> str:
    """A line of JSON in which NUMBER stands for the entry's own."""
    kind = rng.choices(list(_REPLIES), [6, 3, 1])[0]
    shop = min(int(rng.expovariate(1)), 3)
    system = f"You work for shop {shop}. Your job is to {kind}. " + "Follow the shop's rules closely. " * 8
    thinking = min(int(rng.lognormvariate(5.5 + len(kind) / 10, 1)), 8000)
    is_cut = thinking == 8000
    message = {"role": "assistant", "content": None if is_cut else _REPLIES[kind]}
    message["reasoning_content"] = "Wait, no. " * 90 if is_cut else " ".join(rng.choices(_WORDS, k=120))
    usage = {"prompt_tokens": rng.randrange(100, 900), "completion_tokens": thinking + len(_REPLIES[kind]) // 4}
    details = {"completion_tokens_details": {"reasoning_tokens": thinking}}
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Where is my order NUMBER?"}]
    choice = {"index": 0, "finish_reason": "length" if is_cut else "stop", "message": message}
    response = {"id": "chatcmpl-NUMBER", "object": "chat.completion", "choices": [choice], "usage": usage | details}
    return json.dumps({"request": {"model": "Qwen/Qwen3-8B", "messages": messages}, "response": response}) + "\n"


def main(path: str, entries: str) -> None:
    rng = random.Random(0)
    templates = [entry(rng) for _ in range(_TEMPLATES)]
    with Path(path).open("x") as file:
        file.writelines(rng.choice(templates).replace("NUMBER", str(number)) for number in range(int(entries)))


if __name__ == "__main__":
    main(*sys.argv[1:])
