"""The requests, refusals and replies of the OpenAI-compatible routes, in the dialects of their servers."""

import re
from dataclasses import dataclass, field
from typing import Any

from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import without_system_role
from lit_reason.sampling.exchange import Refusal, TryAgain
from lit_reason.sampling.sampler import Request, Sampling, TextRollout

_STANDARD = {"frequency_penalty": 0, "presence_penalty": 0}
# Servers turn these on by default, or take them from the model's generation config. Most ignore each other's names.
_EXTENSIONS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "samplers": ["temperature", "top_p"],  # llama.cpp would apply top-p first
}
_RAW_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}  # `<think>` may be special
_OVERFLOW = re.compile(
    r"(?i)context[ _](length|size|window)|max_model_len|maximum model length|too long|tokens\W* is too large"
)
_NO_SYSTEM_ROLE = re.compile(r"(?i)system (role|message)|roles must alternate|does not support \W*system")
_STOPS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls")
_CUTS = ("length", "max_tokens", "model_length")


@dataclass
class Dialect:
    """What a server accepts. It starts with every setting, and gives up only those that the server refuses."""

    model: str
    left_out: set[str] = field(default_factory=set)
    limit_name: str = "max_tokens"
    system_role: bool = True

    def body(self, request: Request, seed: int, sampling: Sampling) -> dict[str, Any]:
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed % 2**31}
        body: dict[str, Any] = {"model": self.model, self.limit_name: request.limit, **settings}
        if request.chat:
            body["messages"] = self._messages(request.chat.messages)
            body["chat_template_kwargs"] = {"enable_thinking": request.chat.thinking}
        else:
            body |= {"prompt": request.prompt_tokens.tolist(), "stop_token_ids": sorted(sampling.stop_ids), **_RAW_TEXT}
        return {name: value for name, value in (body | _STANDARD | _EXTENSIONS).items() if name not in self.left_out}

    def adapt(self, refusal: Refusal, sent: dict[str, Any]) -> bool:
        """Change what a refusal of `sent` objects to. False if nothing is left to change."""
        if refusal.status not in (400, 422) or is_overflow(refusal) or _is_about_the_model(refusal):
            return False
        if "max_completion_tokens" in refusal.said and self.limit_name == "max_tokens":
            self.limit_name = "max_completion_tokens"
            return True
        if "messages" in sent and self.system_role and _NO_SYSTEM_ROLE.search(refusal.said):
            self.system_role = False
            return True
        # What the user chose is never given up, unless it is what a server does anyway.
        usual = {"temperature": 1, "top_p": 1, "chat_template_kwargs": {"enable_thinking": True}}
        chosen = {name for name in usual if name in sent and sent[name] != usual[name]}
        optional = sent.keys() - {"model", "prompt", "messages", self.limit_name, *chosen}
        named = {name for name in sent if re.search(rf"\b{name}\b", refusal.said)}
        unnamed = set() if named & chosen else optional - {"temperature", "top_p", "seed", *_STANDARD}
        dropped = named & optional or unnamed
        self.left_out |= dropped
        return bool(dropped)

    def _messages(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        if self.system_role or messages[0]["role"] != "system":
            return messages
        return without_system_role(messages)


def explained(refusal: Refusal, chat: bool) -> UserError:
    """The refusal of a request for a rollout, with its cure."""
    if refusal.status not in (400, 404, 405, 413, 422, 501):
        return refusal
    if is_overflow(refusal):
        cure = "lower --budget.eval_tokens or the problems per prompt, or start the server with a longer context"
    elif _is_about_the_model(refusal):
        cure = "set --sampler.model to the server's name for the model"
    elif refusal.status in (404, 405, 501):
        cure = "check --sampler.urls" + ", or set --sampler.route=chat if that is its only route" * (not chat)
    elif re.search(r"\b(temperature|top_p)\b", refusal.said):
        cure = "set --eval.temperature=1 and --eval.top_p=1 for a model that takes no others"
    elif "chat_template_kwargs" in refusal.said:
        cure = "it cannot turn thinking off, so set --prompt.thinking=true"
    elif not chat:
        cure = "check that --policy.name is the served model, or set --sampler.route=chat if it takes no token ids"
    else:
        return refusal
    return UserError(f"{refusal.cause}: {cure}")


def is_overflow(refusal: Refusal) -> bool:
    return refusal.status == 413 or (refusal.status in (400, 422) and _OVERFLOW.search(refusal.said) is not None)


def _is_about_the_model(refusal: Refusal) -> bool:
    missing = r"(?i)model_not_found|\bmodel\b[^,]{0,200}(not exist|not found)|(unknown|invalid|no such|a valid) model"
    return re.search(missing, refusal.said) is not None


def read_rollout(reply: dict[str, Any], chat: bool) -> tuple[TextRollout, bool]:
    """The rollout, and whether a limit on tokens cut it."""
    (choice,) = reply["choices"]
    reason = choice["finish_reason"]
    if reason not in (*_STOPS, *_CUTS, "content_filter"):
        raise ValueError("the reply was not finished")
    if not reply.get("usage"):
        raise TryAgain("a reply without token counts in `usage`")
    prompt_length, length, reasoned = _counts(reply["usage"])
    reasoning, content = _parts(choice["message"]) if chat else ("", _joined(choice["text"]))
    text = f"<think>{reasoning}{'</think>' * bool(content)}{content}" if reasoning else content
    hidden = 0 if reasoning or "</think>" in text else min(reasoned, length)
    stopped = reason in _STOPS
    rollout = TextRollout(stopped=stopped, text=text, length=length, prompt_length=prompt_length, hidden=hidden)
    return rollout, reason in _CUTS


def _counts(usage: dict[str, Any]) -> tuple[int, int, int]:
    """The tokens of the prompt, the reply and its reasoning. Some servers count reasoning only in the total."""
    prompt_length, completion = int(usage["prompt_tokens"]), int(usage["completion_tokens"] or 0)
    length = max(completion, int(usage.get("total_tokens") or 0) - prompt_length)
    if min(prompt_length, length) < 1:
        raise TryAgain("a reply of no tokens")
    reasoned = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    return prompt_length, length, max(reasoned, length - completion)


def _parts(message: dict[str, Any]) -> tuple[str, str]:
    """The reasoning, and what was said after it."""
    return _joined(message.get("reasoning_content") or message.get("reasoning")), _joined(message.get("content"))


def _joined(content: str | list[dict[str, Any]] | None) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())
