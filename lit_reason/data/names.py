"""The names that columns go by. In each tuple of ranks, an earlier rank wins over a later one."""

import re
from functools import lru_cache


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Final Answer`, `final_answer` and `FinalAnswer (cm)` are one column."""
    return re.sub(r"[\W_]+", "", re.split(r"(?<=\S)\s*[(（]", name[:200], maxsplit=1)[0]).casefold()


def _keys(names: str) -> frozenset[str]:
    return frozenset(map(column_key, names.split()))


QUESTION = (
    _keys("question problem questions problems question_text problem_text problem_statement"),
    _keys("prompt query input"),
    _keys("instruction messages conversations q"),
)
# Worked solutions: the gold is their box.
SOLUTION = (_keys("solution solutions"), _keys("output response completion"))
ANSWER = (
    _keys("gold gold_answer ground_truth final_answer correct_answer expected_answer reference_answer answer_key"),
    _keys("answer answers"),
    _keys("reward_model.ground_truth"),
    _keys("target label correct gt"),
    *SOLUTION,
    _keys("a"),
)
DIFFICULTY = (_keys("difficulty difficulty_level"), _keys("level"), _keys("extra_info.difficulty extra_info.level"))
LEAD_IN = (_keys("body context passage instruction"),)
CHOICES = (_keys("choices options answer_choices"),)

# A column that loses to another and says something else is worth a word to the user.
RIVAL_QUESTION = QUESTION[0] | QUESTION[1]
RIVAL_ANSWER = ANSWER[0] | ANSWER[1] | ANSWER[2] | _keys("target")

ALL_QUESTION = frozenset().union(*QUESTION)
ALL_ANSWER = frozenset().union(*ANSWER)
