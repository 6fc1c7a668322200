"""An export's Modelfile. Ollama reads no Jinja, so its template is built from the prompts that ours gives."""

import re
from contextlib import suppress

from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.records import Chat

_FIRST, _LAST = "first", "last"  # in place of a role, before and after the turns
# The joints are read from the short chats, and must then give the long one too.
_CHATS = ("user", "system user", "user assistant user", "system user assistant user assistant user")
_RARE_CHATS = ("assistant user", "system assistant user", "user system user", "user assistant system user")
_MARK = "probe-turn"
Joints = dict[tuple[str, str], str]  # by two roles, the text between their turns


def modelfile(
    encoder: PromptEncoder, weights: str, parameters: dict[str, float], stop_ids: list[int], thinks: bool
) -> str | None:
    """None for a template that is more than the turns in order, with a fixed text between each two."""
    if not (joints := joints_of(encoder)):
        return None
    stops = encoder.tokenizer.convert_ids_to_tokens(stop_ids)
    lines = [
        f"FROM {weights}",
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop),
        f'TEMPLATE """{_go_template(joints, thinks)}"""',
    ]
    return "\n".join(lines) + "\n"


def joints_of(encoder: PromptEncoder) -> Joints | None:
    joints: Joints = {}
    for chat in _CHATS:
        if not (found := _with_chat(joints, chat.split(), encoder)):
            return None
        joints = found
    for chat in _RARE_CHATS:  # many templates refuse these, so nothing like them was judged
        joints = _with_chat(joints, chat.split(), encoder) or joints
    return joints


def _with_chat(known: Joints, roles: list[str], encoder: PromptEncoder) -> Joints | None:
    joints = dict(known)
    with suppress(UserError, ValueError):  # the template refuses the chat, or leaves a turn out
        text = encoder.render(Chat([{"role": role, "content": _MARK} for role in roles], encoder.wording.thinking))
        if encoder.bos:  # Ollama adds it
            text = text.removeprefix(encoder.tokenizer.bos_token)
        neighbours = zip([_FIRST, *roles], [*roles, _LAST], strict=True)
        for pair, joint in zip(neighbours, text.split(_MARK), strict=True):
            if joints.setdefault(pair, joint) != joint:
                return None
        return joints
    return None


def _go_template(joints: Joints, thinks: bool) -> str:
    lines = [f'{{{{- $before := "{_FIRST}" }}}}', "{{- range .Messages }}"]
    for (before, role), joint in joints.items():
        if role != _LAST:
            condition = f'and (eq $before "{before}") (eq .Role "{role}")'
            lines.append(f"{{{{- if {condition} }}}}{{{{ {_go_string(joint)} }}}}{{{{ end }}}}")
    if thinks:  # Ollama finds the tags of a think block in the template, and then returns the thinking apart
        lines.append("{{- if false }}<think>{{ .Thinking }}</think>{{ end }}")
    lines += ["{{- .Content }}{{ $before = .Role }}", "{{- end }}", f"{{{{- {_go_string(joints['user', _LAST])} }}}}"]
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """A Modelfile drops what is not printable, and ends its template at three quotes."""

    def escaped(found: re.Match[str]) -> str:
        return {"\n": "\\n", '"': '\\"', "\\": "\\\\"}.get(found[0]) or f"\\U{ord(found[0]):08x}"

    return '"' + re.sub(r'["\\]|[^ -~]', escaped, text) + '"'
