"""What runs in a sandbox: a whole program, a program that answers calls, or the tests that make them.

The tests are in a sandbox of their own, and its exit status is the verdict. A program may rewrite all of this file in
its own process, and gains nothing: it can only send values.
"""

from __future__ import annotations

import builtins
import io
import json
import operator
import os
import resource
import sys
import types

from lit_reason.sandbox.values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

READY = b"\x02"  # the first byte of output, which tells a program that failed from a sandbox that did
PASSED, FAILED, UNFIT = 40, 41, 42  # the tests' exit status
MOST_BYTES = 2**24  # of a program's output, of its files, and of one value
# No comparison and no arithmetic is among these, so an object cannot claim to equal or to be near anything.
_OPERATIONS: dict[str, Any] = {"call": operator.call, "getitem": operator.getitem, "setitem": operator.setitem}
_OPERATIONS |= {each.__name__: each for each in (getattr, setattr, iter, next, len, bool, str, repr)}
# These are asked only where the program's word decides nothing that it could not decide anyway.
_GUARDED: dict[str, Any] = {"eq": operator.eq, "contains": operator.contains, "isinstance": isinstance}


class _Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")

    def send(self, data: Any) -> None:
        self._writing.write(json.dumps(data).encode() + b"\n")
        self._writing.flush()

    def receive(self) -> Any:
        return json.loads(self._reading.readline(MOST_BYTES))


def _run(name: str, *sources: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    for source in sources:
        exec(compile(source, name, "exec", dont_inherit=True), vars(module))  # not with this file's `__future__`
    return module


def _answer_calls(channel: _Channel, sources: list[str], in_place: bool) -> NoReturn:
    try:
        program = _run("solution", *sources)
    except EOFError:  # a demonstration after the functions has asked for input
        program = sys.modules["solution"]
    objects, numbers = [program], {id(program): 0}

    def handle_of(value: Any) -> int:
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return numbers[id(value)]

    while True:
        operation, arguments, named = decode(channel.receive(), objects.__getitem__)
        try:
            result = (_OPERATIONS | _GUARDED)[operation](*arguments, **named)
            reply = None, result, arguments if (result is None or in_place) and operation == "call" else ()
        except Exception as error:
            reply = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error), ()  # type: ignore[assignment]
        channel.send(encode(reply, handle_of))


def _program_behind(channel: _Channel, in_place: bool, tests_absence: bool) -> Any:
    """A stand-in for the program's module. What is plain comes as a value, and the rest as more stand-ins."""
    stand_ins: dict[int, Any] = {}
    numbers: dict[int, int] = {}

    def object_of(number: int) -> Any:
        numbers[id(stand_ins.setdefault(number, stand_in()))] = number
        return stand_ins[number]

    def ask(operation: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        try:
            request = encode((operation, arguments, named), lambda value: numbers[id(value)])
        except KeyError:  # an object of the tests' own, through which the program could read them
            os._exit(UNFIT)
        try:
            channel.send(request)
            raised, result, changed = decode(channel.receive(), object_of)
            # A function that returns nothing may have worked in place. Any other must not change what is due.
            for old, new in zip(arguments, changed if result is None or in_place else (), strict=False):
                if type(old) in (list, dict, set) and type(new) is type(old):
                    old.clear()
                    old.extend(new) if isinstance(old, list) else old.update(new)
            kind = raised and getattr(builtins, raised)
            # StopIteration would end a loop over the cases as if all had passed.
            if raised and not (issubclass(kind, Exception) and (kind is not StopIteration or operation == "next")):
                os._exit(FAILED)
        except BaseException:  # the program has ended, or sent nonsense: no `except` in a test may forgive that
            os._exit(FAILED)
        if raised:
            raise kind(result)
        return result

    def method(operation: str) -> Any:
        return lambda *arguments, **named: ask(operation, arguments, named)

    def equals(own: Any, other: Any) -> bool:
        """The program made both, so it could as well have returned one object twice."""
        return own is other or (type(other) is stand_in and ask("eq", (own, other), {}) is True)

    def contains(own: Any, value: Any) -> bool:
        """An object that claims to hold everything is found out only by a test with `not in`."""
        if tests_absence:
            return ask("contains", (own, value), {}) is True
        try:
            return any(each == value for each in own)
        except TypeError:
            os._exit(UNFIT)

    methods = {f"__{operation}__": method(operation) for operation in _OPERATIONS}
    methods |= {"__eq__": equals, "__hash__": object.__hash__, "__contains__": contains}
    methods["__instancecheck__"] = lambda kind, value: ask("isinstance", (value, kind), {})
    stand_in = type("StandIn", (), methods)
    return object_of(0)


def _test(channel: _Channel, before: str, names: list[str], tests: str, cases: Any, in_place: bool) -> NoReturn:
    """Only `names` come from the program, so it cannot replace a helper or a built-in that the tests rely on."""
    if "random" in tests:
        __import__("random").seed(0)
    program = _program_behind(channel, in_place, " not in " in tests)
    scope = vars(_run("tests", before))
    scope["__name__"] = "__main__"  # or assertions under that guard would never run
    for name in names:
        scope[name] = getattr(program, name, None)  # if it is missing, no built-in of that name may do its work
    exec(compile(tests, "tests", "exec", dont_inherit=True), scope | {"cases": decode(cases, int)} if cases else scope)
    os._exit(PASSED)


def _open(file: Any, *arguments: Any, **named: Any) -> Any:
    """Without /proc, nothing in the file system leads to a process's own output."""
    stream = {"/dev/stdout": 1, "/dev/stderr": 2}.get(file)
    return io.open(os.dup(stream) if stream else file, *arguments, **named)  # noqa: UP020 (this replaces `open`)


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as file:
        job = json.load(file)
    for name, most in job["limits"].items():
        hard = resource.getrlimit(kind := getattr(resource, name))[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    sys.set_int_max_str_digits(0)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site`, which adds them, is left out
    vars(builtins).update(open=_open)
    os.write(1, READY)
    if "tests" in job:
        _test(_Channel(*job["channel"]), **job["tests"])
    elif job["channel"]:
        _answer_calls(_Channel(*job["channel"]), job["sources"], job["in_place"])
    else:
        _run("__main__", *job["sources"])
