"""A row's tests and the request that goes with them, in the layouts of HumanEval, MBPP, and APPS and TACO."""

import ast
import builtins
import json
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from lit_reason.records import Problem
from lit_reason.sandbox.bubblewrap import packages
from lit_reason.sandbox.testing import Calls, Pairs, Tests

_ONE_BLOCK = "in one fenced code block."
# MBPP's assertions count on the solution's imports. From the program, these names could make any two values equal.
_CLASSES = dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections")
_CLASSES |= {"Decimal": "decimal", "Fraction": "fractions"}
_LIBRARIES = {"np": "numpy", "pd": "pandas"} | {name: name for name in ("numpy", "pytest", "scipy", "sympy", "torch")}
# What APPS's own harness imports for a program.
_HARNESS = {
    "collections": "ChainMap Counter OrderedDict defaultdict deque",
    "functools": "lru_cache",
    "heapq": "heapify heappop heappush heappushpop heapreplace merge nlargest nsmallest",
    "itertools": "accumulate combinations permutations product",
    "math": "ceil cos exp fabs floor gcd log log2 sin sqrt tan",
    "typing": "List Tuple",
} | dict.fromkeys(("fractions", "np", "random", "sys", "time"), "")
_SAME = """
function = globals().pop(cases[0], None)  # its name may be one that is used below
import math
def same(got, due, tolerance=1e-6):
    if isinstance(due, (list, tuple)):
        return isinstance(got, (list, tuple)) and len(got) == len(due) and all(
            same(*pair, tolerance) for pair in zip(got, due)
        )
    if isinstance(due, dict) and isinstance(got, dict):
        got, due = ({str(key): value for key, value in each.items()} for each in (got, due))
        return got.keys() == due.keys() and all(same(got[key], due[key], tolerance) for key in due)
    if isinstance(due, float) and isinstance(got, (int, float)):
        return math.isclose(got, due, rel_tol=1e-6, abs_tol=tolerance)
    return got == due
"""
# HumanEval+ stores only its added inputs, and the row's own solution says what is due.
_AS_THE_SOLUTION = """
import copy
exec(cases[1], solution := {})
for arguments in cases[2]:
    due = solution[cases[0]](*copy.deepcopy(arguments))
    assert same(function(*arguments), due, cases[3])
"""
# APPS stores results as JSON, and wraps some of them in a list.
_CALL_EACH = f"""{_SAME}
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
        shown = _lines(problem.row.get("test_list"))
        return not (problem.chat or problem.row.get("test")) and len(shown) == 1
    return False


def _needed_names(problem: Problem) -> tuple[str, ...]:
    with suppress(BadTests):
        return getattr(tests_of(problem), "names", ())
    return ()


def tests_of(problem: Problem) -> Tests:
    row = problem.row
    if row.get("test") and row.get("entry_point"):
        calls = _check_function(str(row["test"]), str(row["entry_point"]), _as_code(problem.question))
        return _with_added_inputs(calls, row) if row.get("plus_input") else calls
    if assertions := _lines(row.get("test_list")):
        setup = [*_lines(row.get("test_imports")), *_lines(row.get("test_setup_code"))]
        return _assertions([*assertions, *_lines(row.get("test"))], setup)  # MBPP+ adds its tests in `test`
    if stored := _input_output(row):
        return _inputs_and_outputs(stored, str(row.get("starter_code")))
    raise BadTests("it has no `test` with an `entry_point`, no `test_list` and no `input_output`")


def _check_function(test: str, name: str, given: str) -> Calls:
    """The question's helpers are the tests' own copies, whatever the program does to its."""
    tests = f"{test}\ncheck({name})"
    tree = _parsed(f"{given}\n{tests}")
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "check" not in defined or not name.isidentifier():
        raise BadTests("its `test` defines no check(candidate), or its `entry_point` is not a name")
    before = "\n".join([given, *_imports(tree).values()])
    return Calls(tests, (name,), before, given, in_place=_may_work_in_place(tree))


def _with_added_inputs(calls: Calls, row: Any) -> Calls:
    inputs = row["plus_input"]
    if not (row.get("canonical_solution") and isinstance(inputs, list) and all(isinstance(i, list) for i in inputs)):
        raise BadTests("its `plus_input` is not lists of arguments, or it has no `canonical_solution` to check them")
    solution = f"{calls.given.removesuffix(' ...')}\n{row['canonical_solution']}"
    cases = calls.names[0], solution, inputs, row.get("atol") or 1e-6
    return replace(calls, tests=calls.tests + _SAME + _AS_THE_SOLUTION, cases=cases, in_place=False)


def _assertions(assertions: list[str], setup: list[str]) -> Calls:
    """The program supplies the names that neither Python nor the tests define."""
    tests = "\n".join([*setup, *map(str.strip, assertions)])
    tree = _parsed(tests)
    if not any(isinstance(node, ast.Assert | ast.With) for node in ast.walk(tree)):
        raise BadTests("its `test_list` holds no assertion")
    used, imports = _unbound(tree), _imports(tree)
    names = sorted(used - imports.keys() - vars(builtins).keys())
    if not names:  # the function has a built-in's name, such as `sum`
        names = list(used - imports.keys())
        if len(names) != 1:
            raise BadTests("its assertions call no function that is clearly the program's")
    before = "\n".join(imports.values())
    return Calls(tests + _calls_of_tests(tree), tuple(names), before, in_place=_may_work_in_place(tree))


def _unbound(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - set(map(_name_bound_by, ast.walk(tree)))


def _imports(tree: ast.Module) -> dict[str, str]:
    """By name, the statement for each module and class that the tests use and do not import."""
    used, attributes = _unbound(tree), (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    owners = used & {node.value.id for node in attributes if isinstance(node.value, ast.Name)}
    modules = sorted(name for name in owners if name in sys.stdlib_module_names or name in _LIBRARIES)
    imports = {name: f"import {_LIBRARIES.get(name, name)} as {name}" for name in modules}
    _parsed("\n".join(imports.values()))  # refuses a library that the sandbox lacks
    return imports | {name: f"from {_CLASSES[name]} import {name}" for name in sorted(used & _CLASSES.keys())}


def _calls_of_tests(tree: ast.Module) -> str:
    """The calls that a test runner would make, without which any program would pass."""
    used, calls = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, ""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name not in used:
            if not (node.name.lower().startswith("test") or any(isinstance(n, ast.Assert) for n in ast.walk(node))):
                continue
            if not isinstance(node, ast.FunctionDef) or node.args.args:
                raise BadTests(f"nothing runs its `{node.name}`: write it as a plain function with no arguments")
            calls += f"\n{node.name}()"
    return calls


def _may_work_in_place(tree: ast.Module) -> bool:
    """Whether the tests have variables, and compare them only with constants, which no changed argument can bend."""

    def names(node: ast.AST) -> set[str]:
        return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

    bound = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg))
    variables = set(map(_name_bound_by, bound)) - {None, "candidate"}
    claims = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert) and names(node.test) & variables]
    return bool(claims) and all(isinstance(each, ast.Compare) and not names(each.comparators[-1]) for each in claims)


def harness_imports(program: str, tests: Tests) -> str:
    """For an APPS row, those of its harness's imports that the program names. All would slow each start."""
    if isinstance(tests, Calls) and tests.tests != _CALL_EACH:
        return ""
    words = set(re.findall(r"\w+", program)) - set(getattr(tests, "names", ()))
    lines = [
        f"import {_LIBRARIES.get(name, name)} as {name}\n" for name in _HARNESS if re.search(rf"\b{name}\.", program)
    ]
    lines += [f"from {name} import {each}\n" for name in _HARNESS for each in _HARNESS[name].split() if each in words]
    return "".join(lines)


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
            if module.partition(".")[0] not in sys.stdlib_module_names and module.partition(".")[0] not in packages():
                raise BadTests(
                    f"its tests import {module}: they have the standard library, NumPy and any installed pytest"
                )
    return tree
