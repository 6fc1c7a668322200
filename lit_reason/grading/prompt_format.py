"""How N problems are put to a chat model, a thinking model or a base model."""

import functools
import hashlib
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import TYPE_CHECKING, Any, Literal

from lit_reason.errors import UserError, require
from lit_reason.grading.reply import defuse
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.records import Chat, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

INSTRUCTION = (
    "Solve the problems in order. Start each solution with a header like `### Problem 1`, and end it with a line like "
    "`Answer1: \\boxed{...}` before you begin the next."
)
_BRIEF = " Be brief: use as few words as you can."
_PROBE, _SYSTEM_PROBE = "probe", "Heed this system message."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DAY = date(2024, 7, 26)  # some templates would write today's, and a resume or a second evaluation would differ


@dataclass
class WorkedProblem:
    """One problem of the worked example."""

    question: str
    solution: str
    answer: str


@dataclass
class PromptFormat:
    """The wording of a prompt. Subclass it and override `messages` for your own.

    Args:
        template: `chat` uses the model's chat template and `plain` is text for a base model; `auto` tells which it is.
        instruction: The system message. For math it must ask for lines like `Answer1: \\boxed{...}`. Other tasks
            get none unless you set one.
        example: For math: worked problems, shown before the prompt as earlier turns of N problems each.
        thinking: Let a thinking model think, and open `<think>` for a base model that has no example to follow.
        brief: Ask for brevity: a baseline for evaluation. Neither method does so in training.
        brief_text: Your own request for brevity. It follows the user's last turn.
    """

    template: Literal["auto", "chat", "plain"] = "auto"
    instruction: str = INSTRUCTION
    example: list[WorkedProblem] | None = None
    thinking: bool = True
    brief: bool = False
    brief_text: str = field(default="", kw_only=True)  # so that a subclass's own fields keep their places

    def messages(self, questions: Sequence[str]) -> list[Message]:
        turns = [("system", self.instruction + _BRIEF * self.brief)]
        example, size = self.example or [], len(questions)
        # All of it whatever N is, or a manner learned at one N would not carry over to another.
        for shown in (example[start : start + size] for start in range(0, len(example), size)):
            solutions = (
                f"### Problem {i}\n{worked.solution}\nAnswer{i}: \\boxed{{{worked.answer}}}"
                for i, worked in enumerate(shown, 1)
            )
            turns += [("user", listed([worked.question for worked in shown])), ("assistant", "\n\n".join(solutions))]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", listed(questions))]]

    def around(self, chat: list[Message]) -> list[Message]:
        """The chat of any other task than math. It stays as it is, but for an instruction that the user has set."""
        own = type(self).messages is not PromptFormat.messages
        require(
            not (own or self.example),
            "--prompt.example and --prompt classes are for math: with another task, put your wording in the data",
        )
        added = (self.instruction * (self.instruction != INSTRUCTION) + _BRIEF * self.brief).strip()
        if added and chat[0]["role"] == "system":
            return [chat[0] | {"content": f"{chat[0]['content']}\n\n{added}"}, *chat[1:]]
        return [{"role": "system", "content": added}, *chat] if added else chat

    def with_brief_text(self, chat: list[Message]) -> list[Message]:
        if not self.brief_text:
            return chat
        last = max((index for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat) - 1)
        said, added = chat[last]["content"], f"\n\n{self.brief_text}"
        said = said + added if isinstance(said, str) else [*said, {"type": "text", "text": added}]
        return [*chat[:last], chat[last] | {"content": said}, *chat[last + 1 :]]

    @property
    def fingerprint(self) -> str:
        """Equal for two formats that differ at most in `thinking`, `brief` and `brief_text`."""
        wording = (type(self).__qualname__, self.template, self.instruction, self.example)
        return hashlib.sha256(repr(wording).encode()).hexdigest()[:12]


class PromptEncoder:
    """A format bound to one tokenizer."""

    def __init__(self, wording: PromptFormat, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self.wording, self.tokenizer = wording, tokenizer
        require(
            tokenizer.chat_template or wording.template != "chat",
            "the model has no chat template: set --prompt.template=plain",
        )
        self.chat = wording.template == "chat" or (wording.template == "auto" and self._is_chat_model(stop_ids))
        self._control = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer.encode(_PROBE)[0] == bos else []
        self.marks, asking = ThinkingMarks.of(tokenizer), [{"role": "user", "content": _PROBE}]
        self._shows_system = True
        self._shows_system = _SYSTEM_PROBE in self.render(
            Chat([{"role": "system", "content": _SYSTEM_PROBE}, *asking], True)
        )
        _, asked, opening = self.marks.standardised(self.render(Chat(asking, wording.thinking))).rpartition(_PROBE)
        require(asked, "the model's chat template leaves a turn's text out: set --prompt.template=plain")
        self.in_think = opening.rfind("<think>") > opening.rfind("</think>")  # a reply starts inside a think block
        # What results say of the thinking. A base model's is ours to open or not.
        self.ignores_switch = self.chat and self.render(Chat(asking, True)) == self.render(Chat(asking, False))
        self.thinking = wording.thinking or self.ignores_switch
        if self.ignores_switch and not wording.thinking:
            log.warning("--prompt.thinking=false changes nothing in this model's chat template, so it is ignored.")

    def starts_in_think(self, stopped: bool) -> bool:
        """Nothing tells a base model to close the block that we opened, so its stopping does."""
        return self.in_think and (self.chat or not stopped)

    def render(self, chat: Chat) -> str:
        messages = with_users_text(chat.messages, self._as_text)
        if self.chat:
            return self._render_chat(replace(chat, messages=messages))
        require(not chat.tools, "only a chat template can show the model its tools: use a chat model")
        end = self.tokenizer.eos_token or ""  # after the example, so that a base model sees where to stop
        labels = ["" if turn["role"] == "system" else f"{turn['role'].title()}:\n" for turn in messages]
        turns = (
            f"{a}{m['content']}{end * (m['role'] == 'assistant')}\n\n" for a, m in zip(labels, messages, strict=True)
        )
        return "".join(turns) + "Assistant:\n" + "<think>\n" * (chat.thinking and not self.wording.example)

    def encode(self, chat: Chat) -> list[int]:
        """With exactly one BOS token where the model uses one, whether or not its template writes it."""
        tokens = self.tokenizer.encode(self.render(chat), add_special_tokens=False, verbose=False)
        return tokens if tokens[:1] == self._bos else self._bos + tokens

    def _render_chat(self, chat: Chat) -> str:
        from jinja2 import TemplateError

        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": chat.thinking}
        template = self.tokenizer.get_chat_template(tools=list(chat.tools) or None)
        options["chat_template"] = _TODAY.sub(lambda call: repr(_DAY.strftime(call[2])), template)
        apply = functools.partial(self.tokenizer.apply_chat_template, tools=list(chat.tools) or None, **options)
        try:
            try:
                text = apply(messages := chat.messages if self._shows_system else without_system_role(chat.messages))
            except TemplateError:  # some templates skip a system message, and others refuse it
                text = apply(messages := without_system_role(chat.messages))
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template refuses a chat ({error}): correct its turns") from error
        require(
            not chat.tools or text != apply(messages, tools=None),
            "the model's chat template leaves the tools out: use a model that takes tools, or describe them in a turn",
        )
        return text if chat.thinking else self.marks.closed(text)  # some templates ignore `enable_thinking`

    def _is_chat_model(self, stop_ids: Collection[int]) -> bool:
        """Some base models ship a chat template. They give themselves away by not stopping where its turns end."""
        if not self.tokenizer.chat_template:
            return False
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        ending = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_PROBE)[2]
        marks = set(self.tokenizer.encode(ending, add_special_tokens=False)) & set(self.tokenizer.added_tokens_decoder)
        return not marks or not marks.isdisjoint(stop_ids)

    def _as_text(self, question: str) -> str:
        """Break up control tokens, so that a question cannot end its turn."""
        for token in self._control:
            if token in question:
                question = question.replace(token, f"{token[0]} {token[1:]}")
        return question


def listed(questions: Sequence[str]) -> str:
    """An echo of a question holds no header and no box."""
    return "\n\n".join(f"Problem {i}: {defuse(question)}" for i, question in enumerate(questions, 1))


def without_control_tokens(text: str) -> str:
    """The usual ones are broken up after their first character. With no tokenizer, the model's own are not known."""
    return re.sub(
        r"<(?=[|｜][\w▁|｜]+>|/?s>|[be]os>|\w+_of_turn>|\w+\|>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])", r"\g<0> ", text
    )


def with_users_text(messages: list[Message], change: Callable[[str], str]) -> list[Message]:
    """The chat, with a change made to the text that users and tools wrote."""
    theirs = [turn["role"] in ("user", "tool") and isinstance(turn.get("content"), str) for turn in messages]
    return [m | {"content": change(m["content"])} if own else m for m, own in zip(messages, theirs, strict=True)]


def without_system_role(messages: list[Message]) -> list[Message]:
    """A system message becomes the start of the next turn."""
    if messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
