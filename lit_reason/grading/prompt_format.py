"""How N problems are put to a chat model, a thinking model or a base model."""

import hashlib
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from lit_reason.errors import require
from lit_reason.grading.chat_template import ASKING, PROBE, ChatTemplate, without_system_role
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
_BRIEF = "Be brief: use as few words as you can."
_SWITCH_IN_TEXT = re.compile(r"<?/(?:no_?)?think>?")


class _AddedSystem(dict[str, str]):
    """A system message of ours, in a chat that had none."""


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
        turns = []
        example = self.example or []
        size = len(questions)
        # All of it whatever N is, or a manner learned at one N would not carry over to another.
        for shown in (example[start : start + size] for start in range(0, len(example), size)):
            solutions = (
                f"### Problem {i}\n{worked.solution}\nAnswer{i}: \\boxed{{{worked.answer}}}"
                for i, worked in enumerate(shown, 1)
            )
            turns += [("user", listed([worked.question for worked in shown])), ("assistant", "\n\n".join(solutions))]
        turns.append(("user", listed(questions)))
        system = _AddedSystem(role="system", content=self._with_brief(self.instruction))
        return [system, *({"role": role, "content": content} for role, content in turns)]

    def around(self, chat: list[Message]) -> list[Message]:
        """The chat of any other task than math. It stays as it is, but for an instruction that the user has set."""
        own = type(self).messages is not PromptFormat.messages
        require(
            not (own or self.example),
            "--prompt.example and --prompt classes are for math: with another task, put your wording in the data",
        )
        instruction = "" if self.instruction == INSTRUCTION else self.instruction
        added = self._with_brief(instruction).strip()
        if not added:
            return chat
        if chat[0]["role"] == "system":
            return [chat[0] | {"content": f"{chat[0]['content']}\n\n{added}"}, *chat[1:]]
        if instruction:
            return [_AddedSystem(role="system", content=added), *chat]
        return _after_question(chat, added)  # a system message would take the place of the model's own

    def with_brief_text(self, chat: list[Message]) -> list[Message]:
        return _after_question(chat, self.brief_text) if self.brief_text else chat

    def _with_brief(self, instruction: str) -> str:
        return f"{instruction} {_BRIEF}" if self.brief else instruction

    @property
    def fingerprint(self) -> str:
        """Equal for two formats that differ at most in `thinking`, `brief` and `brief_text`."""
        wording = (type(self).__qualname__, self.template, self.instruction, self.example)
        return hashlib.sha256(repr(wording).encode()).hexdigest()[:12]


class PromptEncoder:
    """A format bound to one tokenizer."""

    checks_switch = True  # a chat whose own text overrides `thinking` is refused

    def __init__(self, wording: PromptFormat, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self.wording = wording
        self.tokenizer = tokenizer
        require(
            tokenizer.chat_template or wording.template != "chat",
            "the model has no chat template: set --prompt.template=plain",
        )
        self.chat = wording.template == "chat" or (wording.template == "auto" and self._is_chat_model(stop_ids))
        self.marks = ThinkingMarks.of(tokenizer)
        self.template = ChatTemplate(tokenizer) if self.chat else None
        self._control = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        bos = tokenizer.bos_token_id
        self.bos = [bos] if tokenizer.encode(PROBE)[0] == bos else []

        on = self._render(Chat(ASKING, True))
        off = self._render(Chat(ASKING, False))
        _, asked, opening = self.marks.standardised(on if wording.thinking else off).rpartition(PROBE)
        require(asked, "the model's chat template leaves a turn's text out: set --prompt.template=plain")
        self.in_think = opening.rfind("<think>") > opening.rfind("</think>")  # a reply starts inside a think block
        self._opening_when_off = off.rpartition(PROBE)[2]
        # What results say of the thinking. A base model's is ours to open or not.
        self.ignores_switch = self.chat and on == off
        self.thinking = wording.thinking or self.ignores_switch
        if self.ignores_switch and not wording.thinking:
            log.warning("--prompt.thinking=false changes nothing in this model's chat template, so it is ignored.")
        # A thinking model's own system message may be all that asks it to think.
        thinks = on != off or "<think>" in self.marks.standardised(on)
        self._keeps_default_system = bool(self.template and self.template.has_default_system and thinks)

    def starts_in_think(self, stopped: bool) -> bool:
        """Nothing tells a base model to close the block that we opened, so its stopping does."""
        return self.in_think and (self.chat or not stopped)

    def as_sent(self, chat: Chat) -> Chat:
        """The chat that the template is given. A server that is sent it can build the same prompt."""
        messages = chat.messages
        replaces_default = self._keeps_default_system and isinstance(messages[0], _AddedSystem)
        if replaces_default or (self.template and not self.template.shows_system):
            messages = without_system_role(messages)
        return replace(chat, messages=with_users_text(messages, self._as_text))

    def render(self, chat: Chat) -> str:
        chat = self.as_sent(chat)
        text = self._render(chat)
        if self.checks_switch and self.chat and not self.ignores_switch:
            self._require_switch(chat, text)
        return text

    def encode(self, chat: Chat) -> list[int]:
        """With exactly one BOS token where the model uses one, whether or not its template writes it."""
        tokens = self.tokenizer.encode(self.render(chat), add_special_tokens=False, verbose=False)
        return tokens if tokens[:1] == self.bos else self.bos + tokens

    def _render(self, chat: Chat) -> str:
        if not self.template:
            return self._render_plain(chat)
        text = self.template.render(chat)
        return text if chat.thinking else self.marks.closed(text)  # some templates have no switch

    def _render_plain(self, chat: Chat) -> str:
        require(
            not (chat.tools or any(turn.get("tool_calls") for turn in chat.messages)),
            "only a chat template can show the model its tools: use a chat model",
        )
        text = ""
        for turn in chat.messages:
            label = "" if turn["role"] == "system" else f"{turn['role'].title()}:\n"
            # After the example, so that a base model sees where to stop.
            end = (self.tokenizer.eos_token or "") if turn["role"] == "assistant" else ""
            text += f"{label}{turn['content']}{end}\n\n"
        opening = "<think>\n" if chat.thinking and not self.wording.example else ""
        return f"{text}Assistant:\n{opening}"

    def _require_switch(self, chat: Chat, text: str) -> None:
        """Some templates obey a word in the chat rather than the switch, on a server too."""
        words = [word for turn in chat.messages for word in _SWITCH_IN_TEXT.findall(str(turn.get("content")))]
        if not words or text != self._render(replace(chat, thinking=not chat.thinking)):
            return
        thinks = not text.endswith(self._opening_when_off)
        require(
            thinks == chat.thinking,
            f"the model's chat template turns thinking {'on' if thinks else 'off'} where a chat holds {words[0]}: "
            f"take that out of the chats, or set --prompt.thinking={str(thinks).lower()}",
        )

    def _is_chat_model(self, stop_ids: Collection[int]) -> bool:
        """Some base models ship a chat template. They give themselves away by not stopping where its turns end."""
        if not self.tokenizer.chat_template:
            return False
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}]
        ending = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition(PROBE)[2]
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


def _after_question(chat: list[Message], text: str) -> list[Message]:
    last = max((index for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat) - 1)
    said = chat[last]["content"]
    added = f"\n\n{text}"
    said = said + added if isinstance(said, str) else [*said, {"type": "text", "text": added}]
    return [*chat[:last], chat[last] | {"content": said}, *chat[last + 1 :]]
