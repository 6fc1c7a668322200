"""How a problem is put to the model, and how its reply is scored."""

from lit_reason.tasks.agree import AgreeTask
from lit_reason.tasks.code import CodeTask
from lit_reason.tasks.function import FunctionTask
from lit_reason.tasks.json_values import JsonTask
from lit_reason.tasks.judge import JudgeTask
from lit_reason.tasks.label import LabelTask
from lit_reason.tasks.maths import MathTask
from lit_reason.tasks.short_answers import ChoiceTask, ExactTask, NumberTask
from lit_reason.tasks.task import Completion, Task

__all__ = [
    "AgreeTask",
    "ChoiceTask",
    "CodeTask",
    "Completion",
    "ExactTask",
    "FunctionTask",
    "JsonTask",
    "JudgeTask",
    "LabelTask",
    "MathTask",
    "NumberTask",
    "Task",
]
