"""Entries of logs, as OpenAI's API has them."""

import json

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}


def call(city, name="weather", id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps({"city": city})}}


def request(question, system=None, model="m", **more):
    messages = [{"role": "system", "content": system}] if system else []
    return {"model": model, "messages": [*messages, {"role": "user", "content": question}], **more}


def response(content, tokens=(10, 30, 20), ending="stop", **more):
    """`tokens` are those of the prompt, of the completion, and of the thinking within it."""
    choice = {"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": content, **more}}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m-2025", "choices": [choice]}
    if tokens:
        prompt, completion, thinking = tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        body["usage"] = usage | {"completion_tokens_details": {"reasoning_tokens": thinking}}
    return body


def pair(question, content, *said, system=None, **more):
    return {"request": request(question, system), "response": response(content, *said, **more)}


def save(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path
