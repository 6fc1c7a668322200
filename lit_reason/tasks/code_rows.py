"""A row's tests and the request that goes with them, in the layouts of HumanEval, MBPP, and APPS and TACO."""

import ast
import builtins
import json
import re
import sys
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from lit_reason.records import Problem
from lit_reason.sandbox.testing import Calls, Pairs, Tests

_ONE_BLOCK = "in one fenced code block."
# MBPP's assertions count on the solution's imports. From the program, these names could make any two values equal.
_CLASSES = dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections")
_CLASSES |= {"Decimal": "decimal", "Fraction": "fractions"}
# APPS stores results as JSON, and wraps some of them in a list.
_CALL_EACH = """
function = globals().pop(cases[0], None)  # its name may be one that is used below
import math
def same(got, due):
    if isinstance(due, list):
        return isinstance(got, (list, tuple)) and len(got) == len(due) and all(map(same, got, due))
    if isinstance(due, dict) and isinstance(got, dict):
        got = {str(key): value for key, value in got.items()}
        return got.keys() == due.keys() and all(same(got[key], due[key]) for key in due)
    if isinstance(due, float) and isinstance(got, (int, float)):
        return math.isclose(got, due, rel_tol=1e-6, abs_tol=1e-6)
    return got == due
for arguments, due in cases[1]:
    got = (getattr(Solution(), cases[0]) if function is None else function)(*arguments)
    assert same(got, due) or same([got], due)
"""


class BadTests(Exception):
    """Why no program can be scored on a row."""


def request_of(problem: Problem) -> str:
    """Of the tests it shows only MBPP's first assertion, since nothing else there names the function."""
    row, question = problem.row, problem.question
    if row.get("entry_point") and _as_code(question):
        return f"Complete this Python function. Give the whole function {_ONE_BLOCK}\n\n```python\n{question}\n```"
    wanted = "the Python program"
    with suppress(BadTests):
        if assertions := _lines(row.get("test_list")):
            shown = assertions[0].strip()
            unseen = ", ".join(f"`{name}`" for name in _needed_names(problem) if name not in re.findall(r"\w+", shown))
            wanted = f"Python code that {f'defines {unseen} and ' if unseen else ''}passes tests like `{shown}`,"
        elif name := row.get("entry_point") or _input_output(row).get("fn_name"):
            wanted = f"the Python function `{name}`"
        elif row.get("input_output"):
            wanted = "a Python program that reads standard input and prints its answer,"
    starter = row.get("starter_code")
    start = f"\n\n```python\n{starter.strip()}\n```" if isinstance(starter, str) and starter.strip() else ""
    return f"{question}{start}\n\nGive {wanted} {_ONE_BLOCK}"


def shows_all_its_tests(problem: Problem) -> bool:
    with suppress(BadTests):
        return not problem.chat and len(_lines(problem.row.get("test_list"))) == 1
    return False


def _needed_names(problem: Problem) -> tuple[str, ...]:
    with suppress(BadTests):
        return getattr(tests_of(problem), "names", ())
    return ()


def tests_of(problem: Problem) -> Tests:
    row = problem.row
    if row.get("test") and row.get("entry_point"):
        return _check_function(str(row["test"]), str(row["entry_point"]), _as_code(problem.question))
    if assertions := _lines(row.get("test_list")):
        return _assertions(assertions, [*_lines(row.get("test_imports")), *_lines(row.get("test_setup_code"))])
    if stored := _input_output(row):
        return _inputs_and_outputs(stored, str(row.get("starter_code")))
    raise BadTests("it has no `test` with an `entry_point`, no `test_list` and no `input_output`")


def _check_function(test: str, name: str, given: str) -> Calls:
    """The question's helpers are the tests' own copies, whatever the program does to its."""
    tests = f"{test}\ncheck({name})"
    defined = {node.name for node in _parsed(f"{given}\n{tests}").body if isinstance(node, ast.FunctionDef)}
    if "check" not in defined or not name.isidentifier():
        raise BadTests("its `test` defines no check(candidate), or its `entry_point` is not a name")
    return Calls(tests, (name,), given, given)


def _assertions(assertions: list[str], setup: list[str]) -> Calls:
    """The program supplies the names that neither Python nor the tests define."""
    tests = "\n".join([*setup, *map(str.strip, assertions)])
    nodes = list(ast.walk(_parsed(tests)))
    if not any(isinstance(node, ast.Assert) for node in nodes):
        raise BadTests("its `test_list` holds no assertion")
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - set(map(_name_bound_by, nodes))
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    imports = {name: f"import {name}" for name in used & owners & sys.stdlib_module_names}
    imports |= {name: f"from {_CLASSES[name]} import {name}" for name in used & _CLASSES.keys()}
    names = sorted(used - imports.keys() - vars(builtins).keys())
    if not names:  # the function has a built-in's name, such as `sum`
        names = list(used - imports.keys())
        if len(names) != 1:
            raise BadTests("its assertions call no function that is clearly the program's")
    return Calls(tests, tuple(names), "\n".join(sorted(imports.values())))


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)


def _inputs_and_outputs(stored: dict[str, Any], starter: str) -> Tests:
    inputs, outputs, name = stored.get("inputs"), stored.get("outputs"), stored.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise BadTests("its `input_output` needs `inputs` and `outputs` lists of the same length, and not empty")
    if not name:
        # TACO's rows from GeeksforGeeks ask for a method, and their inputs are prose such as "arr[] = {1, 2}".
        if "class Solution" in starter and not re.search(r"input\(|stdin", starter):
            raise BadTests("its `starter_code` asks for a method, and its `input_output` has no `fn_name`")
        pairs = tuple((_text(given), _text(due)) for given, due in zip(inputs, outputs, strict=True))
        if not any(due.strip() for _, due in pairs):
            raise BadTests("all its outputs are empty")
        return Pairs(pairs)
    if not (str(name).isidentifier() and all(isinstance(each, list) for each in inputs)):
        raise BadTests("its inputs are not lists of arguments for its `fn_name`")
    cases = name, list(zip(_with_number_keys(inputs), outputs, strict=True))
    return Calls(_CALL_EACH, (name, "Solution"), given="from typing import *", cases=cases)


def _with_number_keys(inputs: list[list[Any]]) -> list[list[Any]]:
    """JSON turns a dict's keys into text. If all that the arguments have are whole numbers, they were numbers."""
    keys = [key for arguments in inputs for each in arguments if isinstance(each, dict) for key in each]
    if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", str(key)) for key in keys):
        return inputs
    return [
        [{int(key): value for key, value in each.items()} if isinstance(each, dict) else each for each in arguments]
        for arguments in inputs
    ]


def _input_output(row: Any) -> dict[str, Any]:
    stored = row.get("input_output") or {}
    with suppress(ValueError, RecursionError):  # by way of Decimal, since some numbers pass Python's limit on digits
        stored = (
            json.loads(stored, parse_int=lambda digits: int(Decimal(digits))) if isinstance(stored, str) else stored
        )
    if not isinstance(stored, dict):
        raise BadTests("its `input_output` is not a JSON object")
    return stored


def _text(value: Any) -> str:
    """A text or a list of lines. `input` would keep the carriage return of a line that was saved on Windows."""
    lines = value if isinstance(value, list) else [value]
    if any(isinstance(line, list | dict) for line in lines):
        raise BadTests("its inputs or outputs are not lines of text, and its `input_output` has no `fn_name`")
    end = "\n" if isinstance(value, list) else ""
    return "".join(f"{Decimal(line) if type(line) is int else line}{end}" for line in lines).replace("\r\n", "\n")


def _lines(value: Any) -> list[str]:
    """A list of statements, which a CSV file holds as the text of one."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    lines = value if isinstance(value, list | tuple) else [value] if value else []
    if not all(isinstance(line, str) for line in lines):
        raise BadTests("its tests are not text")
    return list(lines)


def _as_code(question: str) -> str:
    """The question as a module, if it is the start of a function and not prose."""
    for code in (question, f"{question} ..."):
        with suppress(BadTests):
            return code if any(isinstance(node, ast.FunctionDef) for node in _parsed(code).body) else ""
    return ""


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"its tests are not Python: {error}") from None
    for node in ast.walk(tree):
        modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for module in [node.module or "."] if isinstance(node, ast.ImportFrom) else modules:
            if module.partition(".")[0] not in sys.stdlib_module_names:
                raise BadTests(f"its tests import {module}, which is not in the standard library")
    return tree
