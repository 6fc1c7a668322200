"""How N problems are put to a chat model, a thinking model or a base model."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lit_reason.errors import require
from lit_reason.grading.reply import defuse

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

INSTRUCTION = (
    "Solve the problems in order. Start each solution with a header like `### Problem 1`, and end it with a line like "
    "`Answer1: \\boxed{...}` before you begin the next."
)
_BRIEF = " Be brief: use as few words as you can."
_PROBE = "probe"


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
        instruction: The system message. It must ask for lines like `Answer1: \\boxed{...}`.
        example: Worked problems, shown before the prompt as earlier turns of N problems each.
        thinking: Let a thinking model think, and open `<think>` for a base model that has no example to follow.
        brief: Ask for brevity: a baseline for evaluation. Neither method does so in training.
    """

    template: Literal["auto", "chat", "plain"] = "auto"
    instruction: str = INSTRUCTION
    example: list[WorkedProblem] | None = None
    thinking: bool = True
    brief: bool = False

    def messages(self, questions: Sequence[str]) -> list[dict[str, str]]:
        turns = [("system", self.instruction + _BRIEF * self.brief)]
        example, size = self.example or [], len(questions)
        # All of it whatever N is, or a manner learned at one N would not carry over to another.
        for shown in (example[start : start + size] for start in range(0, len(example), size)):
            solutions = (
                f"### Problem {i}\n{worked.solution}\nAnswer{i}: \\boxed{{{worked.answer}}}"
                for i, worked in enumerate(shown, 1)
            )
            turns += [("user", _listed([worked.question for worked in shown])), ("assistant", "\n\n".join(solutions))]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", _listed(questions))]]

    @property
    def fingerprint(self) -> str:
        """Equal for two formats that differ at most in `thinking` and `brief`."""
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
        opening = self.render([_PROBE]).rpartition(_PROBE)[2]
        self.in_think = opening.rfind("<think>") > opening.rfind("</think>")  # a reply starts inside a think block

    def starts_in_think(self, stopped: bool) -> bool:
        """Nothing tells a base model to close the block that we opened, so its stopping does."""
        return self.in_think and (self.chat or not stopped)

    def render(self, questions: Sequence[str]) -> str:
        messages = self.wording.messages([self._as_text(question) for question in questions])
        if self.chat:
            return self._render_chat(messages)
        labels = {"system": "", "user": "User:\n", "assistant": "Assistant:\n"}
        end = self.tokenizer.eos_token or ""  # after the example, so that a base model sees where to stop
        turns = (labels[m["role"]] + m["content"] + end * (m["role"] == "assistant") + "\n\n" for m in messages)
        return "".join(turns) + labels["assistant"] + "<think>\n" * (self.wording.thinking and not self.wording.example)

    def encode(self, questions: Sequence[str]) -> list[int]:
        """With exactly one BOS token where the model uses one, whether or not its template writes it."""
        tokens = self.tokenizer.encode(self.render(questions), add_special_tokens=False, verbose=False)
        return tokens if tokens[:1] == self._bos else self._bos + tokens

    def _render_chat(self, messages: list[dict[str, str]]) -> str:
        from jinja2 import TemplateError

        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": self.wording.thinking}
        dated = {"date_string": "26 Jul 2024"}  # else Llama's templates write today's, and a resume would differ
        try:
            text = self.tokenizer.apply_chat_template(messages, **options, **dated)
        except TemplateError:  # some templates have no system role
            text = self.tokenizer.apply_chat_template(without_system_role(messages), **options, **dated)
        if not self.wording.thinking and text.rstrip().endswith("<think>"):  # it ignores `enable_thinking`
            return text.rstrip() + "\n\n</think>\n\n"
        return text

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
        return defuse(question)


def _listed(questions: Sequence[str]) -> str:
    return "\n\n".join(f"Problem {i}: {question}" for i, question in enumerate(questions, 1))


def without_system_role(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """The system message, which comes first, becomes the start of the next turn."""
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
