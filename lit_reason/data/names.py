"""The names that columns go by."""

import re
from functools import lru_cache


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Final Answer`, `final_answer` and `FinalAnswer (cm)` are one column."""
    return re.sub(r"[\W_]+", "", re.split(r"(?<=\S)\s*[(（]", name[:200], maxsplit=1)[0]).casefold()


def _ranks(names: str) -> tuple[frozenset[str], ...]:
    """Names before a semicolon win over names after it."""
    return tuple(frozenset(map(column_key, rank.split())) for rank in names.split(";"))


def beside(path: tuple[str, ...], ranks: tuple[frozenset[str], ...]) -> tuple[frozenset[str], ...]:
    """The same names, first inside the object that holds `path`: `request.tools` belongs to `request.messages`."""
    inside = [frozenset(column_key(path[0]) + key for key in keys) for keys in ranks] if path[1:] else []
    return (*inside, *ranks)


QUESTION = _ranks(
    "question problem questions problems question_text problem_text problem_statement question.stem;"
    "prompt query input; instruction messages conversations q"
)
ANSWER = _ranks(
    "gold gold_answer ground_truth final_answer correct_answer expected_answer reference_answer answer_key;"
    "answer answers; reward_model.ground_truth; target label correct gt; solution solutions;"
    "output response completion; a"
)
LABEL, SOLUTION, MODEL_OUTPUT = ANSWER[3:6]  # the last two are worked answers, whose gold is their box
REFERENCE = (*ANSWER[:3], *_ranks("reference"), *ANSWER[3:])  # what a judge is shown
TEXT = _ranks("text; sentence")  # the question beside MBPP's tests, or beside a `label`
DIFFICULTY = _ranks("difficulty difficulty_level; level; extra_info.difficulty extra_info.level")
LEAD_IN = _ranks("body context passage instruction")
CHOICES = _ranks("choices options answer_choices question.choices")
GROUP = _ranks("conversation_id; dialogue_id; dialog_id; thread_id")
SYSTEM, TOOLS = _ranks("system system_prompt"), _ranks("tools; functions; function")

# In a table of saved responses, where `output` and the like are the model's.
SAVED = {
    "gold": _ranks(
        "gold; gold_answer; ground_truth; reward_model.ground_truth; expected_answer; reference; target; gt; answer"
    ),
    "response": _ranks("response; completion; model_response; model_output; output; generation; prediction; resps"),
    "question": _ranks("question; problem; prompt; input; messages; conversations; doc.question; doc.problem"),
}

# In the rows that `predict` and `validate` write, `answer` is the model's.
OWN_COLUMNS = {"answer", "tokens", "prompt_tokens"}
OWN_SAVED = SAVED | {
    "gold": (*SAVED["gold"][:-1], *_ranks("original_answer")),
    "response": (*_ranks("reasoning"), *SAVED["response"]),
}

# A column that loses to another and says something else is worth a word to the user.
RIVAL_QUESTION = QUESTION[0] | QUESTION[1]
RIVAL_ANSWER = ANSWER[0] | ANSWER[1] | ANSWER[2] | {"target"}

ALL_QUESTION = frozenset().union(*QUESTION)
ALL_ANSWER = frozenset().union(*ANSWER)
