"""What a server builds from an export's files is the prompt that was judged, with the templates of real families."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

from lit_reason.exporting.ollama import joints_of, modelfile
from lit_reason.exporting.served_template import served_switches, served_template
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.records import Chat
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHATS = (["user"], ["system", "user"], ["system", "user", "assistant", "user"])


def encoder_of(template, thinking=True, bos=False):
    tokenizer = byte_tokenizer(template)
    tokenizer.bos_token = "<|stop|>"
    if bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|stop|> $A", None, [("<|stop|>", 258)])
    return PromptEncoder(PromptFormat("chat" if template else "plain", thinking=thinking), tokenizer, [257])


def assert_served_as_judged(encoder):
    """vLLM renders the chat with transformers, and adds no token to it."""
    for roles in CHATS:
        turns = [{"role": role, "content": f"Turn {number}."} for number, role in enumerate(roles)]
        chat = Chat(turns, encoder.wording.thinking)
        text = encoder.tokenizer.apply_chat_template(
            encoder.as_sent(chat).messages,
            chat_template=served_template(encoder),
            tokenize=False,
            add_generation_prompt=True,
            **served_switches(encoder),
        )
        assert encoder.tokenizer.encode(text, add_special_tokens=False) == encoder.encode(chat)


@pytest.mark.parametrize(
    ("family", "thinking", "has_own_file", "has_switches"),
    [
        ("qwen3", True, False, False),
        ("qwen3", False, False, True),
        ("gemma4", True, False, True),  # it does not think unless it is told to
        ("deepseek_r1_distill", False, True, False),  # it has no switch
        ("gptoss", True, True, False),  # it writes today's date
        ("gemma", True, False, False),  # it refuses a system message
    ],
)
def test_a_real_template(family, thinking, has_own_file, has_switches):
    encoder = encoder_of((TEMPLATES / f"{family}.jinja").read_text("utf-8"), thinking)
    assert (bool(served_template(encoder)), bool(served_switches(encoder))) == (has_own_file, has_switches)
    assert_served_as_judged(encoder)
    assert joints_of(encoder)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_a_bos_token_that_only_the_tokenizer_adds(template):
    encoder = encoder_of(template, bos=True)
    assert encoder.encode(Chat([{"role": "user", "content": "?"}], True))[0] == 258
    assert_served_as_judged(encoder)
    assert "<|stop|>" not in modelfile(encoder, ".", {}, [], thinks=False)  # Ollama would add a second


def test_a_modelfile_has_the_default_system_message_and_keeps_its_text_as_text():
    default = '{% if messages[0].role != "system" %}{{ \'Say """ {{ é\\n\' }}{% endif %}'
    text = modelfile(encoder_of(default + CHAT_TEMPLATE), ".", {"top_k": 0}, [257], thinks=False)
    assert text.startswith('FROM .\nPARAMETER top_k 0\nPARAMETER stop "<|end|>"\nTEMPLATE """')
    assert r'(eq $before "first") (eq .Role "user") }}{{ "Say \"\"\" {{ \U000000e9\n<|start|>user\n" }}' in text
    assert r'(eq $before "first") (eq .Role "system") }}{{ "<|start|>system\n" }}' in text
    assert r'(eq $before "system") (eq .Role "assistant") }}{{ "<|end|>\n<|start|>assistant\n" }}' in text
    assert text.endswith(r'{{- "<|end|>\n<|start|>assistant\n" }}"""' + "\n") and text.count('"""') == 2


def test_a_template_that_numbers_its_turns_gets_no_modelfile():
    numbered = CHAT_TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    assert modelfile(encoder_of(numbered), ".", {}, [257], thinks=False) is None
