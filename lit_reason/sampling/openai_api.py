"""The requests, refusals and replies of the OpenAI-compatible routes, in the dialects of their servers."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from lit_reason.client.endpoints import NOT_TEXT, Refusal, TryAgain
from lit_reason.data.turns import standard_tools, standard_turns
from lit_reason.errors import UserError, require
from lit_reason.grading.chat_template import with_text_arguments, without_system_role
from lit_reason.records import Message
from lit_reason.sampling.sampler import Request, Sampling, TextRollout

_STANDARD = {"frequency_penalty": 0, "presence_penalty": 0}
# Servers turn these on by default, or take them from the model's generation config. Most ignore each other's names.
PLAIN_SOFTMAX = {**_STANDARD, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_LLAMA_CPP = {"repeat_penalty": 1, "samplers": ["temperature", "top_p"]}  # it would apply top-p first
_RAW_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}  # `<think>` may be special
# Each kind of server has its own switch: OpenAI and Ollama, DeepSeek, and those that render a chat template.
_THINKING_OFF = {
    "reasoning_effort": "none",
    "thinking": {"type": "disabled"},
    "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
}
_THINKING_ON = {"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
# These think only if they are given an effort. To any other model, one would change how much it thinks.
_EFFORTS = {r"gpt-5\.\d": "medium", r"mistral-(medium|small)": "high"}
_EMPTY_THOUGHT = 4  # the most tokens in an empty think block
_MARKUP = 64  # the most tokens that a server strips from a reply
_CHARACTERS_PER_TOKEN = 4
_OVERFLOW = re.compile(
    r"(?i)context[ _](length|size|window)|max_model_len|maximum model length|too long|tokens\W* is too large"
)
_NO_MODEL = re.compile(r"(?i)model_not_found|\bmodel\b[^,]{0,200}not (exist|found)|(unknown|valid|no such) model")
_NO_SYSTEM_ROLE = re.compile(r"(?i)system (role|message)|roles must alternate|does not support \W*system")
NO_TOOLS = re.compile(r"(?i)tool.choice|--jinja|not support tools")
NO_SWITCH = "cannot turn thinking off"
_STOPS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls")
_CUTS = ("length", "max_tokens", "model_length")


class _Served(dict[str, Any]):
    """A message as a server wrote it. Some want their own fields back, such as the thinking or a call's signature."""


@dataclass(frozen=True, kw_only=True)
class CallingRollout(TextRollout):
    """A reply in which the server has found tool calls."""

    message: Message


@dataclass
class Dialect:
    """What a server accepts. It starts with every setting, and gives up only those that the server refuses."""

    model: str
    effort: str | None = None  # the `reasoning_effort` that turns its thinking on
    left_out: set[str] = field(default_factory=set)
    limit_name: str = "max_tokens"
    system_role: bool = True
    settled: bool = False  # by the first answer, which also shows that the limit on tokens fits

    def body(self, request: Request, seed: int, sampling: Sampling) -> dict[str, Any]:
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed % 2**31}
        body: dict[str, Any] = {"model": self.model, self.limit_name: request.limit, **settings}
        if chat := request.chat:
            merged = not self.system_role and chat.messages[0]["role"] == "system"
            body["messages"] = _openai_messages(without_system_role(chat.messages) if merged else chat.messages)
            body |= _THINKING_ON if chat.thinking else _THINKING_OFF
            if chat.thinking and self.effort:
                body["reasoning_effort"] = self.effort
            if chat.tools:
                body["tools"] = list(standard_tools(chat.tools))
        else:
            body |= {"prompt": request.prompt_tokens.tolist(), "stop_token_ids": sorted(sampling.stop_ids), **_RAW_TEXT}
        return {key: value for key, value in (body | PLAIN_SOFTMAX | _LLAMA_CPP).items() if key not in self.left_out}

    def adapt(self, refusal: Refusal, sent: dict[str, Any]) -> bool:
        """Change what a refusal of `sent` objects to. False if nothing is left to change."""
        if self.settled or refusal.status not in (400, 422) or is_overflow(refusal) or _NO_MODEL.search(refusal.said):
            return False
        if "max_completion_tokens" in refusal.said and self.limit_name == "max_tokens":
            self.limit_name = "max_completion_tokens"
            return True
        if "messages" in sent and self.system_role and _NO_SYSTEM_ROLE.search(refusal.said):
            self.system_role = False
            return True
        # What the user chose is never given up, unless it is what a server does anyway.
        chosen = {name for name in ("temperature", "top_p") if sent.get(name, 1) != 1}
        switches = [name for name, off in _THINKING_OFF.items() if sent.get(name) == off]
        optional = sent.keys() - {"model", "prompt", "messages", "tools", self.limit_name, *chosen, *switches}
        named = {name for name in sent if re.search(rf"\b{name}\b", refusal.said)}
        # The switches go one at a time, since a refusal of one may mention another, and the last one stays.
        spare = set(sorted(switches, key=lambda name: name not in named)[:1]) if len(switches) > 1 else set()
        unnamed = optional - {"temperature", "top_p", "seed", *_STANDARD} or spare
        dropped = named & (optional | spare) or (set() if named & {*chosen, *switches} else unnamed)
        if "reasoning_effort" in optional and (len(dropped) > 1 or named & chosen):
            dropped -= {"reasoning_effort"}  # the model would stop thinking, so the effort goes last
        self.left_out |= dropped
        return bool(dropped)


def effort_for(identity: str) -> str | None:
    """By the model's name, or the path of its weights."""
    return next((effort for name, effort in _EFFORTS.items() if re.search(name, identity.lower())), None)


def _openai_messages(messages: list[Message]) -> list[Message]:
    """Chat templates take a tool call's arguments as an object. The API wants a string."""
    turns = list(map(with_text_arguments, standard_turns(messages)))
    for turn in turns:
        if "tool_calls" in turn and not turn["content"]:
            del turn["content"]  # some servers refuse empty text
    if not any(isinstance(each, _Served) for each in messages):
        return turns
    return [own if isinstance(own, _Served) else turn for own, turn in zip(messages, turns, strict=True)]


def explained(refusal: Refusal, chat: bool) -> UserError:
    """The refusal of a request for a rollout, with its cure."""
    if NOT_TEXT in refusal.said:
        cure = "it cannot send bytes that are not text, so use the built-in sampler"
    elif refusal.status not in (400, 404, 405, 413, 422, 501):
        return refusal
    elif is_overflow(refusal):
        cure = "lower --budget.eval_tokens or the problems per prompt, or start the server with a longer context"
    elif _NO_MODEL.search(refusal.said):
        cure = "set --sampler.model to the server's name for the model"
    elif refusal.status in (404, 405, 501):
        cure = "check --sampler.urls"
        if not chat:
            cure += ", or set --sampler.route=chat if that is its only route"
    elif re.search(r"\b(temperature|top_p)\b", refusal.said):
        cure = "set --eval.temperature=1 and --eval.top_p=1 for a model that takes no others"
    elif chat and any(name in refusal.said for name in _THINKING_OFF):
        cure = f"it {NO_SWITCH}, so set --prompt.thinking=true"
    elif not chat:
        cure = "check that --policy.name is the served model, or set --sampler.route=chat if it takes no token ids"
    else:
        return refusal
    return UserError(f"{refusal.cause}: {cure}")


def is_overflow(refusal: Refusal) -> bool:
    return refusal.status == 413 or (refusal.status in (400, 422) and _OVERFLOW.search(refusal.said) is not None)


def refused_cut(refusal: Refusal, request: Request) -> TextRollout | None:
    """OpenAI may answer 400 where a reply meets its limit while it thinks. It counts no prompt, so that is a guess."""
    if refusal.status != 400 or "Could not finish the message because max_tokens" not in refusal.said:
        return None
    characters = sum(len(str(turn.get("content"))) for turn in request.chat.messages) if request.chat else 0
    prompt_length = len(request.prompt_tokens) or characters // _CHARACTERS_PER_TOKEN + 1
    return TextRollout(stopped=False, text="", length=request.limit, prompt_length=prompt_length, hidden=request.limit)


def ollama_context(loaded: dict[str, Any], model: str) -> int | None:
    """The context with which Ollama has loaded the model, from its `/api/ps`."""
    names = (model.lower(), f"{model.lower()}:latest")
    return next((each.get("context_length") for each in loaded["models"] if each["name"].lower() in names), None)


def read_rollout(reply: dict[str, Any], chat: bool) -> tuple[TextRollout, bool]:
    """The rollout, and whether a limit on tokens cut it."""
    (choice,) = reply["choices"]
    reason = choice["finish_reason"]
    if reason not in (*_STOPS, *_CUTS, "content_filter"):
        raise ValueError("the reply was not finished")
    if not reply.get("usage"):
        raise TryAgain("a reply without token counts in `usage`")
    reasoning, content = _parts(choice["message"]) if chat else ("", _joined(choice["text"]))
    text = content
    if reasoning:
        text = f"<think>{reasoning}</think>{content}" if content else f"<think>{reasoning}"
    stopped = reason in _STOPS
    answer = text.rpartition("</think>")[2] if chat and stopped else ""
    prompt_length, length, reasoned = _counts(reply["usage"], answer)
    require(
        length >= _fewest_tokens(text),
        f"the server counts {length} tokens for a reply of {len(text)} characters, which cannot be true: "
        "use a server whose `usage` counts the whole reply, or the built-in sampler",
    )
    hidden = 0 if reasoning or "</think>" in text else reasoned
    rollout = TextRollout(stopped=stopped, text=text, length=length, prompt_length=prompt_length, hidden=hidden)
    if chat and choice["message"].get("tool_calls"):
        message = _Served({"role": "assistant"} | {key: value for key, value in choice["message"].items() if value})
        rollout = CallingRollout(**vars(rollout), message=message)
    return rollout, reason in _CUTS


def has_thought(rollout: TextRollout, is_first: bool) -> bool:
    """A lone `</think>` shows a template that always opens a thought. After replies without one, it is a slip."""
    before, closed, _ = rollout.text.lstrip().partition("</think>")
    shown = (before.startswith("<think>") or (closed and is_first)) and before.removeprefix("<think>").strip()
    unseen = rollout.length - len(rollout.text.encode(errors="replace"))  # a token has at least one byte
    return bool(shown) or rollout.hidden > _EMPTY_THOUGHT or unseen > _MARKUP


def _counts(usage: dict[str, Any], answer: str) -> tuple[int, int, int]:
    """The tokens of the prompt, the reply and its reasoning. `answer` is text that is known not to be reasoning.

    Some servers leave a part out of its whole, and give it only in the total or in the details.
    """
    prompt_length, completion = int(usage["prompt_tokens"]), int(usage["completion_tokens"] or 0)
    cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    prompt_length += cached if cached > prompt_length else 0
    details = usage.get("completion_tokens_details") or {}
    reasoned = int(details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)
    completion = max(completion, int(details.get("text_tokens") or 0))
    length = max(completion, int(usage.get("total_tokens") or 0) - prompt_length)
    if length < reasoned + max(_fewest_tokens(answer), bool(answer.strip())):
        length = max(length, completion + reasoned)
    if min(prompt_length, length) < 1:
        raise TryAgain("a reply of no tokens")
    return prompt_length, length, max(reasoned, length - completion)


def _fewest_tokens(text: str) -> int:
    """In no tokenizer does the mean token hold more than two words or 32 letters."""
    return max(len(text.split()) // 2, sum(map(str.isalnum, text)) // 32)


def _parts(message: dict[str, Any]) -> tuple[str, str]:
    """The reasoning, and what was said after it. Tool calls come last, as most chat templates write them."""
    said = [_joined(message.get("content"))]
    (turn,) = standard_turns([{"role": "assistant", "tool_calls": message.get("tool_calls")}])
    for call in turn.get("tool_calls", ()):
        said.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
    reasoning = _joined(message.get("reasoning_content") or message.get("reasoning"))
    if isinstance(message.get("content"), list):  # Mistral's reasoning is a part of the content
        reasoning += "".join(_joined(part.get("thinking")) for part in message["content"])
    return reasoning, "\n".join(filter(None, said))


def _joined(content: str | list[dict[str, Any]] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())
