"""What real chat templates make of the thinking switch, of our system text and of a chat with tools."""

import pytest

from lit_reason.errors import UserError
from lit_reason.grading.prompt_format import INSTRUCTION, PromptEncoder, PromptFormat
from lit_reason.records import Chat, Problem
from lit_reason.tasks import Task
from lit_reason.tasks.maths import MathTask
from tests.grading.test_prompt_format import real_template
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

# It acts as SmolLM3's does: only its own system message asks for thinking, and words in any other switch it.
WORD_SWITCH = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' -%}
{%- set on = '/no_think' not in system and ('/think' in system or enable_thinking) -%}
{{- system or ('Muse in <think></think> first.' if on else 'Help.') -}}
{%- for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor -%}
[assistant]{{ '' if on else '<think></think>' }}"""
QUESTION = {"role": "user", "content": "How many?"}
TOOL = {
    "type": "function",
    "function": {"name": "count", "description": "Count.", "parameters": {"type": "object", "properties": {}}},
}
CALL = {"id": "call00001", "type": "function", "function": {"name": "count", "arguments": {"item": "lamps"}}}
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "41"},
]


def encoder(template, **wording):
    tokenizer = byte_tokenizer(template)
    tokenizer.bos_token = "<|start|>"
    return PromptEncoder(PromptFormat(template="chat", **wording), tokenizer, ())


def prompt(template, task=None, system=None, **wording):
    made = encoder(template, **wording)
    chat = ({"role": "system", "content": system}, QUESTION) if system else ()
    messages = (task or Task()).prompt([Problem("How many?", "", chat=chat)], made.wording)
    return made.render(Chat(messages, made.wording.thinking))


@pytest.mark.parametrize(
    ("task", "wording", "turn"),
    [
        (Task(), {"brief": True}, "How many?\n\nBe brief: use as few words as you can."),
        (Task(), {"instruction": "Go."}, "Go.\n\nHow many?"),
        (MathTask(), {}, f"{INSTRUCTION}\n\nProblem 1: How many?"),
    ],
)
def test_text_that_we_add_leaves_a_thinking_model_its_own_system_message(task, wording, turn):
    assert prompt(WORD_SWITCH, task, **wording) == f"Muse in <think></think> first.[user]{turn}[assistant]"
    assert "You are OLMo" in prompt(real_template("olmo3_think"), task, **wording)


def test_a_users_own_system_message_replaces_it_as_on_a_server():
    assert prompt(WORD_SWITCH, system="Mine.", instruction="Go.") == "Mine.\n\nGo.[user]How many?[assistant]"
    assert prompt(WORD_SWITCH, MathTask(), system="Mine.").startswith(f"Mine.\n\n{INSTRUCTION}[user]")


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3"])
def test_the_instruction_is_the_system_message_where_no_thinking_prompt_is_lost(name):
    assert prompt(real_template(name), MathTask()).startswith(f"<|im_start|>system\n{INSTRUCTION}<|im_end|>")


@pytest.mark.parametrize(("word", "thinks"), [("</think>", True), ("/think", True), ("/no_think", False)])
def test_a_chat_that_overrides_the_switch_is_refused(word, thinks):
    assert prompt(WORD_SWITCH, system=f"Use {word}.", thinking=thinks).endswith("[assistant]") == thinks
    with pytest.raises(UserError, match=f"holds {word}: .* --prompt.thinking={str(thinks).lower()}"):
        prompt(WORD_SWITCH, system=f"Use {word}.", thinking=not thinks)
    assert prompt(real_template("qwen3"), system=f"Use {word}.", thinking=False).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("deepseekv3_v5", "｜><think>", "</think>"),
        ("mistral_medium_3_5", '"reasoning_effort": "high"', '"reasoning_effort": "none"'),
        ("glm5_2", "Reasoning Effort: Max", "</think>"),
        ("gptoss", "Reasoning: medium", "Reasoning: medium"),
    ],
)
def test_each_family_gets_its_own_switch_and_keeps_its_default_effort(name, on, off):
    assert on in prompt(real_template(name))
    assert off in prompt(real_template(name), thinking=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "gemma4", "mistral_medium_3_5"])
def test_a_call_and_its_result_reach_the_model(name):
    text = encoder(real_template(name)).render(Chat(HISTORY, True, (TOOL,)))
    assert "lamps" in text and "41" in text and '\\"' not in text


def test_a_template_that_takes_arguments_only_as_a_string_gets_one():
    assert '{"item": "lamps"}' in encoder(real_template("deepseekv3_v5")).render(Chat(HISTORY, True))


@pytest.mark.parametrize(
    ("template", "turns", "tools", "part"),
    [
        (CHAT_TEMPLATE, [QUESTION], (TOOL,), "the tools"),
        ("{{ tools[0] if tools }}" + CHAT_TEMPLATE, [QUESTION], (TOOL, TOOL), "the tools"),
        (CHAT_TEMPLATE, HISTORY, (), "a tool call"),
        (real_template("qwen3"), [QUESTION, {"role": "critic", "content": "No."}, QUESTION], (), "role 'critic'"),
    ],
    ids=["tools", "second tool", "call", "turn"],
)
def test_what_a_template_drops_is_an_error(template, turns, tools, part):
    with pytest.raises(UserError, match=f"{part} out"):
        encoder(template).render(Chat(turns, True, tools))
