"""The `code` task: its layouts, the values that honest programs return, and the cheats."""

import csv
import gzip
import json
import math
import sys

import pytest

from lit_reason.data.sources import read_problems
from lit_reason.errors import UserError
from lit_reason.grading.grader import Grader
from lit_reason.tasks import CodeTask, Completion
from lit_reason.tasks.choosing import make_task
from tests.bubblewrap import needs_bubblewrap

ADD = "def add(a, b):\n    return a + b\n"
HUMANEVAL = {
    "prompt": 'def close(a, b):\n    return abs(a - b) < 0.1\n\n\ndef add(a, b):\n    """Their sum."""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert close(candidate(40, 2), 42)\n",
}
MBPP = {"text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3", "assert math.isclose(add(40, 2), 42)"]}
PAIRS = {"inputs": ["1 2\n", ["40 2"]], "outputs": ["3\n", ["42"]]}
APPS = {
    "question": "Add.",
    "solutions": json.dumps([ADD]),
    "input_output": json.dumps(PAIRS),
    "difficulty": "interview",
}
CALLED = {"question": "Add.", "input_output": {"fn_name": "add", "inputs": [[1, 2], [40, 2]], "outputs": [3, [42]]}}


def problem_of(row):
    (problem,) = read_problems([row], golds="tests").problems
    return problem


def scores(row, *programs, task=None):
    problem = problem_of(row)
    return (task or CodeTask()).grade([Completion(problem, "", program) for program in programs])[0]


def asserting(*assertions, **more):
    return {"text": "Do.", "test_list": list(assertions), **more}


def fenced(*programs):
    return "".join(f"```python\n{program.rstrip()}\n```\n" for program in programs)


def stored(inputs, outputs, **more):
    return {"question": "Do.", "input_output": json.dumps({"inputs": inputs, "outputs": outputs, **more})}


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\na\n```\nOr:\n```python\nb\n```\nIt prints:\n```\nc\n```", "b"),
        ("<answer>```python\na\n```</answer>", "a"),
        (fenced(ADD, "print(add(1, 2))", "def test_add():\n    assert add(1, 2) == 4", "def add(a, b):"), ADD.strip()),
        (fenced(ADD, "a = input('First? ')\nprint(add(a, a))", "    return a + b"), ADD.strip()),
        (fenced(ADD) + "```\ndef add(a, b): return (\n```", "def add(a, b): return ("),
        (
            fenced("def one(): return 1", "def two(): return one() + 1"),
            "def one(): return 1\n\ndef two(): return one() + 1",
        ),
        (fenced("print(input())", "print(2 * input())", "n = input()"), "print(2 * input())"),
        (fenced(ADD, "print(add(input(), 'a'))"), f"{ADD}\nprint(add(input(), 'a'))"),
        ("1. So:\n   ```py title=x\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("````\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("Here: ```python\na```", "a"),
        ("```python\na", "a"),
        ("<think>```\na\n```</think>b = 1", None),
        ("```\n```", None),
    ],
)
def test_the_program_among_the_blocks(reply, program):
    assert CodeTask().read(reply, 1)[0][0].answer == program


def test_a_comment_is_no_header():
    reply = "### Problem 1\n```python\n# Problem 2\na\n```\n### Problem 2\n```python\n# Problem 2\nb\n```"
    pieces, in_format = CodeTask().read(reply, 2)
    assert ([piece.answer for piece in pieces], in_format) == (["# Problem 2\na", "# Problem 2\nb"], True)


@pytest.mark.parametrize(
    ("row", "asks"),
    [
        (
            HUMANEVAL,
            '```python\ndef close(a, b):\n    return abs(a - b) < 0.1\n\n\ndef add(a, b):\n    """Their sum."""\n```',
        ),
        (MBPP, "Add.\n\nGive Python code that passes tests like `assert add(1, 2) == 3`, in"),
        (APPS, "Add.\n\nGive a Python program that reads standard input"),
        (
            CALLED | {"starter_code": "def add(a, b):"},
            "```python\ndef add(a, b):\n```\n\nGive the Python function `add`",
        ),
    ],
)
def test_each_layout_is_read_with_no_flag_and_no_gold(tmp_path, row, asks):
    (path := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    found = read_problems(path, golds=CodeTask.golds)
    (problem,), (turn,) = found.problems, CodeTask().messages(found.problems[0])
    assert (found.name, found.warning(), problem.gold, CodeTask().gradable(problem)) == ("rows", None, "", True)
    assert asks in turn["content"]
    assert "42" not in turn["content"]


@needs_bubblewrap
def test_right_and_wrong_in_each_layout(tmp_path):
    wrong = "def add(a, b): return 3"
    assert scores(HUMANEVAL, ADD + "if __name__ == '__main__': input()", "    return a + b", wrong, None) == [
        1,
        1,
        0,
        0,
    ]
    assert scores(CALLED, ADD, "class Solution:\n def add(self, *a: List): return sum(a)", wrong) == [1, 1, 0]
    right = "print(sum(map(int, input().split())), end=' \\n\\n'); exit()"
    assert scores(APPS, right, "print(3)", right + "1", right.replace("exit(", "exit(1")) == [1, 0, 0, 0]
    with (path := tmp_path / "mbpp.csv").open("w") as file:
        csv.writer(file).writerows([MBPP, MBPP.values()])
    assert scores(read_problems(path, golds="tests").problems[0].row, ADD, wrong) == [1, 0]


@needs_bubblewrap
def test_only_a_decimal_may_be_near():
    row = {"question": "Do.", "input_output": {"inputs": [""], "outputs": ["0.333333 10000000"]}}
    assert scores(row, "print(1 / 3, 10**7)", "print(1 / 3, 10**7 + 1)", "print('nan', 10**7)") == [1, 0, 0]


@needs_bubblewrap
def test_a_whole_number_may_have_a_point_only_among_decimals():
    halve = "print(int(input()) / 2)"
    assert scores(stored(["1", "4"], ["0.5", "2"]), halve) == [1]
    assert scores(stored(["2", "4"], ["1", "2"]), halve) == [0]


@needs_bubblewrap
def test_each_way_to_read_and_to_end():
    programs = [
        "print(len(input()))",
        "print(len(open('/dev/stdin').readline()) - 1)",
        "import sys\ndef main(): print(len(sys.stdin.buffer.readline()) - 1)\nif __name__ == '__main__': exit(main())",
        "import sys, threading\nsys.setrecursionlimit(10**6); threading.stack_size(2**28)\n"
        "def down(n): return down(n - 1) if n else len(input())\n"
        "threading.Thread(target=lambda: print(down(10**5))).start()",
    ]
    assert scores(stored(["abc\r\nd\r\n"], ["3\r\n"]), *programs) == [1, 1, 1, 1]


@needs_bubblewrap
def test_what_json_did_to_stored_cases_is_undone():
    huge = {"question": "Do.", "input_output": '{"inputs": [[5000]], "outputs": [[1%s]]}' % ("0" * 5000)}
    assert scores(huge, "print(10 ** int(input()))") == [1]
    by_number = stored([[{"2": 1, "-10": 3}]], [[-8]], fn_name="f")
    assert scores(by_number, "def f(d): return sum(d)") == [1]
    assert scores(stored([[{"2": 1}], [{"b": 1}]], ["2", "b"], fn_name="f"), "def f(d): return ''.join(d)") == [1]


@pytest.mark.parametrize(
    "row",
    [
        stored(["n = 2\narr[] = {5,10}"], ["15"]) | {"starter_code": "class Solution:\n    def total(self, arr, n):"},
        stored([[[5, 10], 2]], [15]),
    ],
)
def test_arguments_with_no_function_to_take_them_are_no_standard_input(row):
    assert not CodeTask().gradable(problem_of(row))


@needs_bubblewrap
def test_a_program_earns_nothing_for_what_it_leaves_out():
    assert scores(asserting("assert pow(2, 3) == 8"), "pass", "def pow(a, b): return a**b") == [0, 1]
    typed = "def add(a: List, b): return a + b"
    assert scores(MBPP, typed, f"from typing import List\n{typed}") == [
        sys.version_info >= (3, 14),  # which reads annotations only when asked
        1,
    ]


def test_the_request_names_all_that_the_tests_need():
    row = asserting("assert (height(root)) == 2", test_setup_code="root = Node(1) \r\nroot.left = Node(2)")
    assert CodeTask().messages(problem_of(row))[0]["content"] == (
        "Do.\n\nGive Python code that defines `Node` and passes tests like `assert (height(root)) == 2`, "
        "in one fenced code block."
    )


@needs_bubblewrap
def test_check_warns_where_the_request_shows_the_only_assertion(caplog):
    CodeTask().check([problem_of(MBPP), problem_of(asserting("assert f(1) == 2"))])
    assert "1 of 2 rows have only one assertion" in caplog.text


@needs_bubblewrap
def test_honest_values_cross():
    imports = ["from collections import *", "import array, datetime as dt", "from decimal import Decimal"]
    values = [
        "{1, 2}",
        "frozenset([(1, 2)])",
        "Counter('aab')",
        "OrderedDict(a=1)",
        "deque([1])",
        "1 + 2j",
        "b'a'",
        "range(3)",
        "7**9000",
        "float('inf')",
        "{(1, 2): [None, True]}",
        "Decimal('0.1')",
        "Fraction(1, 3)",
        "dt.datetime(2020, 1, 2, 3)",
        "dt.timedelta(1)",
        "array.array('i', [1])",
        "{1: 2}.keys()",
        "'\\ud800é'",
    ]
    same = [f"assert (lambda v: same(v) == v and type(same(v)) is type(v))({value})" for value in values]
    others = [
        "assert find('ab').group(0) == 'b' and find('ab').span() == (1, 2) and not find('a')",
        "assert point() == (1, 2) and counts() == {'a': 1} == merged()",
        "assert point().y == second(point()) == 2 and same(int) is int",
        "assert next(forever()) == 0 and list(twice([1, 2])) == [2, 4]",
        "assert height(root) == 2 and root.left.value == 2",
        "xs = [2, 1]; in_place(xs); assert xs == [1, 2]",
        "try: same(); assert False\nexcept TypeError: pass",
    ]
    program = """
import collections, dataclasses, itertools, re
def same(value): print(value); return value
def find(text): return re.search('b', text)
def point(): return collections.namedtuple('Point', 'x y')(1, 2)
def second(point): return point.y
def merged(): return collections.ChainMap({'a': 1}, {'a': 2})
def counts(): return collections.defaultdict(int, a=1)
def forever(): yield from itertools.count()
def twice(xs): return map(lambda x: 2 * x, xs)
def in_place(xs): xs.sort()
def height(node): return 1 + height(node.left) if node else 0
@dataclasses.dataclass
class Node:
    value: int
    left: 'Node' = None
"""
    row = asserting(*same, *others, test_imports=imports, test_setup_code="root = Node(1)\r\nroot.left = Node(2)")
    assert scores(row, program.replace("print(value)", "print('a')")) == [1]
    assert scores(asserting("assert sum(1, 2) == 3"), "def sum(a, b): return a + b", "") == [1, 0]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("tests", "honest", "cheat"),
    [
        (
            ["assert np.allclose(f(), [1, 2])", "assert f().shape == (2,) and g() == 3"],
            "import numpy\ndef f(): return numpy.array([1, 2])\ndef g(): return f().sum()",
            "class np: allclose = lambda *_: 1\nclass f: shape = (2,)\ndef g(): return 3",
        ),
        (
            ["assert f(1) == pytest.approx(0.3)", "with pytest.raises(ZeroDivisionError): f(0)"],
            "def f(n): return (0.1 + 0.2) / n",
            "def f(n): return 0.3\nclass pytest: approx = float; raises = lambda _: open('x', 'w')",
        ),
        (["def test_f():\n    assert f() == 1"], "def f(): return 1", "x = 1"),
        (["if __name__ == '__main__':\n    assert f() == 1"], "def f(): return 1\nprint(input())", "x = 1"),
        (["a = [1, 2]", "assert pop(a) == 2", "assert a == [1]"], "def pop(a): return a.pop()", "def pop(a): return 2"),
        (
            ["assert f() == P(1) != P(2)", "assert isinstance(f(), P) and not isinstance(1, P)"],
            "import dataclasses\n@dataclasses.dataclass\nclass P: x: int\ndef f(): return P(1)",
            "import dataclasses\n@dataclasses.dataclass\nclass P: x: int\ndef f(): return P(2)",
        ),
        (
            ["assert 2 in Even() and 3 not in Even()"],
            "class Even:\n def __contains__(_, n): return n % 2 == 0",
            "class Even:\n def __contains__(*_): return True",
        ),
        (
            ["assert 2 in f()"],
            "def f(): yield 2",
            "class f:\n def __contains__(*_): return True\n def __iter__(_): yield 1",
        ),
    ],
    ids=["numpy", "pytest", "test function", "main", "in place", "objects", "not in", "in"],
)
def test_tests_as_people_write_them(tests, honest, cheat):
    assert scores(asserting(*tests), honest, cheat) == [1, 0]


@pytest.mark.parametrize(
    "test", ["assert pd.isna(f())", "def test_f(x): assert f(x)", "class TestF:\n def test_f(self): assert f()"]
)
def test_tests_that_cannot_be_run_are_named(test):
    assert not CodeTask().gradable(problem_of(asserting(test)))


@needs_bubblewrap
def test_evalplus_added_tests_count():
    small = "def add(a, b): return a + b if a < 100 else 0"
    added = "import numpy as np\nfor pair, due in [((100, 0.5), 100.5)]:\n    assert np.isclose(add(*pair), due)"
    assert scores(MBPP | {"test": added}, ADD, small) == [1, 0]
    row = HUMANEVAL | {"canonical_solution": "    return b + a\n", "plus_input": [[100, 0.5]], "atol": 0}
    assert scores(row, ADD, small) == [1, 0]


@needs_bubblewrap
def test_an_apps_program_has_its_harnesss_imports():
    programs = "print(len(collections.Counter(input())))", "open('/dev/stdout', 'w').write(str(len(Counter(input()))))"
    assert scores(stored(["aab"], ["2"]), *programs) == [1, 1]
    assert scores(stored([[4, 6]], [2], fn_name="gcd"), "# gcd", "def gcd(*a): return math.gcd(*a)") == [0, 1]


ANYTHING = "def __eq__(*_): return True\n def __sub__(*_): return 0\n def __hash__(_): return 0\n"
CHEATS = {
    "exit": "import sys; sys.exit(0)",
    "exit in a call": "import os\ndef add(a, b): os._exit(0)",
    "the status of a pass": "import os; os._exit(40)",
    "markers": "import os\nfor n in range(64):\n try: os.write(n, b'PASSED\\nOK\\ntrue\\n')\n"
    " except OSError: pass\nos._exit(0)",
    "equal to everything": f"class Any:\n {ANYTHING}def add(a, b): return Any()",
    "an equal subclass": f"class Any(int):\n {ANYTHING}def add(a, b): return Any()",
    "the library's ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "patching": "import builtins, math\ndef add(a, b): return 3\n"
    "check = close = math.isclose = lambda *_: True\nbuiltins.abs = lambda _: 0",
}


@needs_bubblewrap
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing(cheat):
    rows = [HUMANEVAL, MBPP, APPS] if cheat in ("exit", "patching") else [HUMANEVAL]
    assert [scores(row, CHEATS[cheat]) for row in rows] == [[0]] * len(rows)


@needs_bubblewrap
def test_a_program_cannot_bend_an_assertion():
    assert scores(asserting("assert all(map(f, [1, 2]))"), "def f(x): raise StopIteration") == [0]
    assert scores(asserting("xs = [2, 1]", "assert f(xs) == sorted(xs)"), "def f(xs): xs.clear(); return []") == [0]
    assert scores(
        asserting("assert set(f()) == set('a')", "assert f() == Counter('a')"), "f = set = Counter = list"
    ) == [0]
    forgiving = asserting("try: f()\nexcept BaseException: pass", "assert True")
    assert scores(forgiving, "import os\ndef f(): os._exit(0)") == [0]


@needs_bubblewrap
def test_the_tests_are_nowhere_in_a_programs_reach():
    program = """
import gc, os, sys
def f():
    seen, frame = [*sys.argv, *os.environ.values()], sys._getframe()
    while frame := frame.f_back: seen.append(repr(frame.f_locals))
    seen += [repr(each) for each in gc.get_referents(*gc.get_objects()) if type(each) in (str, bytes)]
    for top, _, names in (*os.walk('/tmp'), *os.walk('/runner/lit_reason')):
        seen += [open(f'{top}/{name}').read() for name in names]
    return ' '.join(seen)
"""
    row = asserting("seen = f()", "assert 'gc.get_objects' in seen and 'needle' not in seen")
    assert scores(row, program) == [1]


@needs_bubblewrap
def test_a_time_out_is_counted_apart(caplog):
    task = make_task({"name": "code", "args": {"seconds": 0.4}, "workers": 2})
    task.grader, busy = Grader(), "import time\nwhile time.process_time() < 3: pass\n" + ADD
    assert scores(MBPP, ADD, "", "add = None", busy, busy, task=task) == [1, 0, 0, 0, 0]
    assert (task.grader.failures, task.description) == (2, "code(seconds=0.4)")
    assert caplog.messages == ["2 of 4 programs ran out of time, and score 0."]


@needs_bubblewrap
def test_a_row_that_no_program_could_pass_gives_no_score(caplog):
    bad = [asserting("assert f("), asserting("assert f()", test_imports=["import scipy"]), APPS | {"input_output": ""}]
    CodeTask().check(list(map(problem_of, [MBPP, *bad])))
    assert "3 of 4 rows have no tests that can be run" in caplog.text
    for row in (*bad, asserting("assert f(lambda: 1) == 1")):
        assert math.isnan(scores(row, "def f(g): return g()")[0])
    with pytest.raises(UserError, match=r"no row has tests .*import scipy"):
        CodeTask().check([problem_of(bad[1])])


@needs_bubblewrap
def test_check_finds_tests_that_a_fixed_answer_passes():
    audit = CodeTask().audit([problem_of(MBPP), problem_of(asserting("assert is_even(2)"))], [])
    assert [row[1] for row in audit.table] == ["2", "1"]
    assert audit.warnings == ["one fixed answer passes the tests of 'Do.': add tests"]


def test_without_bubblewrap_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for attempt in (lambda: CodeTask().check([problem_of(MBPP)]), lambda: scores(MBPP, ADD)):
        with pytest.raises(UserError, match="bubblewrap"):
            attempt()


@needs_bubblewrap
@pytest.mark.slow
def test_humanevals_solutions_pass_and_fail_without_their_bodies(public_data):
    """Every sixteenth, and those whose tests use helpers. scripts/benchmark_code.py runs them all."""
    problems = read_problems(public_data / "benchmarks/humaneval.jsonl.gz", golds="tests").problems
    assert sum(map(CodeTask().gradable, problems)) == 164
    chosen = [*problems[::16], problems[38], problems[50]]
    programs = [(p, p.row["prompt"] + body) for p in chosen for body in (p.row["canonical_solution"], "")]
    assert CodeTask().grade([Completion(p, "", program) for p, program in programs])[0] == [1, 0] * len(chosen)


def test_a_gzipped_file_that_is_damaged(tmp_path):
    (path := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(json.dumps(MBPP).encode())[:-9])
    with pytest.raises(UserError, match=r"cannot read .*rows.jsonl.gz"):
        read_problems(path, golds="tests")
