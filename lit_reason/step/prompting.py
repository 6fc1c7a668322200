"""What is read of a model to put prompts to it, which depends on the sampler."""

from dataclasses import replace

from lit_reason.errors import require
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat, with_users_text, without_control_tokens
from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.model.source import ModelSource, read_served_source, read_source, unread_source
from lit_reason.records import Chat
from lit_reason.sampling.sampler import Sampler


class ChatEncoder(PromptEncoder):
    """A format with no tokenizer: the server holds that, and applies the chat template."""

    def __init__(self, wording: PromptFormat) -> None:
        require(wording.template != "plain", "--prompt.template=plain is not a chat: set --sampler.route=completions")
        self.wording, self.chat, self.in_think = wording, True, False
        self.marks, self.thinking = ThinkingMarks.of(None), wording.thinking

    def as_sent(self, chat: Chat) -> Chat:
        return replace(chat, messages=with_users_text(chat.messages, without_control_tokens))

    def encode(self, chat: Chat) -> list[int]:
        return []


def read_model(name: str, sampler: Sampler) -> ModelSource:
    """As much of the model as the sampler needs."""
    if not sampler.needs_tokenizer:
        return unread_source(name)
    return read_source(name) if sampler.needs_weights else read_served_source(name)


def connect(name: str, wording: PromptFormat, sampler: Sampler) -> tuple[ModelSource, PromptEncoder]:
    """Read the model's small files, and tell the sampler which model it is to serve."""
    source = read_model(name, sampler)
    encoder = encoder_for(wording, source, sampler)
    sampler.connect(name)
    return source, encoder


def encoder_for(wording: PromptFormat, source: ModelSource, sampler: Sampler) -> PromptEncoder:
    if not sampler.needs_tokenizer:
        return ChatEncoder(wording)
    return PromptEncoder(wording, source.tokenizer, source.stop_ids)
