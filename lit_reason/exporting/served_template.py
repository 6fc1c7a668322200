"""What a server that renders Jinja must be told, to turn a chat into the prompt that the model was judged with."""

import json
from typing import Any

from lit_reason.grading.chat_template import ASKING, with_fixed_date
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.records import Chat

# `PromptEncoder` writes the same for a base model.
_PLAIN = (
    "{%- for turn in messages -%}"
    "{%- if turn.role != 'system' -%}{{- turn.role | capitalize -}}{{- ':\\n' -}}{%- endif -%}"
    "{{- turn.content -}}{%- if turn.role == 'assistant' -%}{{- eos_token -}}{%- endif -%}{{- '\\n\\n' -}}"
    "{%- endfor -%}"
)


def served_template(encoder: PromptEncoder) -> str | None:
    """None where the model's own template serves.

    Ours has a fixed date, and may have a BOS token before it, or an empty think block after it.
    """
    tokenizer = encoder.tokenizer
    own = tokenizer.get_chat_template() if encoder.template else None
    template = with_fixed_date(own) if own else _PLAIN
    judged = encoder.render(Chat(ASKING, encoder.wording.thinking))
    ending = judged.removeprefix(_rendered(encoder, template, served_switches(encoder)))
    if ending and ending != judged:
        template += f"{{%- if add_generation_prompt -%}}{{{{- {json.dumps(ending)} -}}}}{{%- endif -%}}"
    if encoder.bos and not judged.startswith(tokenizer.bos_token):
        template = "{{- bos_token }}" + template
    return None if template == own else template


def served_switches(encoder: PromptEncoder) -> dict[str, Any]:
    """The template's variables for thinking, unless it does the same without them."""
    if not encoder.template:
        return {}
    switches = encoder.template.switches(encoder.wording.thinking)
    template = with_fixed_date(encoder.tokenizer.get_chat_template())
    return {} if _rendered(encoder, template, switches) == _rendered(encoder, template, {}) else switches


def _rendered(encoder: PromptEncoder, template: str, variables: dict[str, Any]) -> str:
    return encoder.tokenizer.apply_chat_template(
        ASKING, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
    )
