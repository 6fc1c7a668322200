"""The symbolic stage. It may run for ever or fill the memory, so only workers import it."""

import functools
import random
import re
import zlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, ParamSpec, TypeVar

import sympy
from math_verify import verify
from sympy.core.function import AppliedUndef

from lit_reason.grading.expressions import parse
from lit_reason.grading.regions import read_region

_DIGITS = 120
_STEPPED = (sympy.floor, sympy.ceiling, sympy.Mod, sympy.Max, sympy.Min, sympy.Abs)
_COUNTING = (sympy.factorial, sympy.binomial, sympy.Sum, sympy.Product)
_BARE_LOG = re.compile(r"\\log(?! ?_)")
_COMMON_LOG = re.compile(r"(?i)base[ -]\$?(?:10|ten)|common log|\\log_\{10\}|\\lg")
_PARAMETER = re.compile(r"[kmnstcCK]\d?")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _or_else(default: bool | None) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """What cannot be parsed or computed is not shown to be equal. The parser raises plain Exceptions."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except MemoryError:
                raise
            except Exception:
                return default

        return guarded

    return decorate


class SympyAlgebra:
    """`scalars.Algebra` on sympy."""

    @_or_else(None)
    def value(self, text: str) -> Fraction | None:
        number = parse(text).doit()
        number = number if number.is_Rational else sympy.Rational(number.evalf(_DIGITS))
        # A value far beyond any written decimal would only be slow to compare.
        return Fraction(number.p, number.q) if max(number.p.bit_length(), number.q.bit_length()) < 10_000 else None

    @_or_else(False)
    def same_expression(self, answer: str, gold: str, question: str, factor: Fraction) -> bool:
        if _same_expression(answer, gold, question, factor):
            return True
        # A bare log is to base 10 at school and natural everywhere else.
        natural = [_BARE_LOG.sub(r"\\ln", text) for text in (answer, gold)]
        common = _COMMON_LOG.search(question) or (_BARE_LOG.search(question) and r"\ln" in question)
        return natural != [answer, gold] and not common and _same_expression(natural[0], natural[1], question, factor)

    @_or_else(False)
    def same_relation(self, answer: tuple[str, str], gold: tuple[str, str], *, directed: bool) -> bool:
        given, wanted = (parse(left) - parse(right) for left, right in (answer, gold))
        if not given.free_symbols or given.free_symbols != wanted.free_symbols:
            return False
        if given.has(sympy.Derivative) or wanted.has(sympy.Derivative):
            return _equal(given, wanted) or (not directed and _equal(-given, wanted))
        forms = [(given, wanted)]
        if not directed:  # y = 1/x and xy = 1
            forms.append((sympy.numer(sympy.together(given.doit())), sympy.numer(sympy.together(wanted.doit()))))
        return any(_proportional(first, second, directed) for first, second in forms)

    @_or_else(False)
    def same_region(self, answer: str, gold: str) -> bool:
        (given_names, given), (wanted_names, wanted) = read_region(answer, solved=True), read_region(gold, solved=False)
        if len(given_names | wanted_names) > 1:
            return False
        first, second = _pieces(given), _pieces(wanted)
        return len(first) == len(second) and all(
            one[2:] == other[2:] and _equal(one[0], other[0]) and _equal(one[1], other[1])
            for one, other in zip(first, second, strict=True)
        )


def _same_expression(answer: str, gold: str, question: str, factor: Fraction) -> bool:
    given, wanted = parse(answer), parse(gold)
    if factor != 1:
        given = given * sympy.Rational(factor.numerator, factor.denominator)
    if given.is_Matrix or wanted.is_Matrix:
        given, wanted = given.doit(), wanted.doit()
        return given.shape == wanted.shape and all(map(_equal, given, wanted))
    return _equal(_renamed(given, wanted, question), wanted)


def _pieces(region: Any) -> list[tuple[Any, Any, bool, bool]]:
    """The ends of each interval or point, from left to right."""
    pieces = []
    for part in region.args if isinstance(region, sympy.Union) else [region]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        else:
            pieces += [(point, point, False, False) for point in sympy.FiniteSet(*part.args)]
    return sorted(pieces, key=lambda piece: float(piece[0]))


def _renamed(given: Any, wanted: Any, question: str) -> Any:
    """Letters that the question never uses are the writer's choice: `n\\pi` for `k\\pi`, or `c_1` for `C_1`."""
    own, missing = (
        sorted(one.free_symbols - other.free_symbols, key=str) for one, other in ((given, wanted), (wanted, given))
    )
    is_constant = {symbol.name for symbol in own + missing} == {"c", "C"}
    if not (question or is_constant) or len(own) != len(missing):
        return given

    def unused(symbol: Any) -> bool:
        return not re.search(rf"(?<![a-zA-Z\\']){re.escape(symbol.name[0])}(?![a-z]{{2}})", question)

    pairs = list(zip(own, missing, strict=True))
    recased = all(new.name.lower() == old.name.lower() and (unused(old) or unused(new)) for old, new in pairs)
    chosen = len(pairs) == 1 and all(_PARAMETER.fullmatch(symbol.name) and unused(symbol) for symbol in pairs[0])
    return given.xreplace(dict(pairs)) if recased or chosen else given


def _equal(given: Any, wanted: Any) -> bool:
    """Equal at every probe where both are defined. math-verify decides what cannot be probed."""
    if given == wanted:
        return not given.has(sympy.nan, sympy.zoo)
    if not (given.free_symbols or wanted.free_symbols):
        return _close(_concrete(given).doit(), _concrete(wanted).doit())
    if not any(side.has(sympy.Derivative, sympy.Integral, sympy.Limit) for side in (given, wanted)):
        agreed = 0
        for first, second in _probes(given, wanted):
            if not _close(first, second):
                return False
            agreed += first != 0 or given.doit() == 0 or wanted == 0
        if agreed >= 2:
            return True
    return bool(verify(wanted, given, timeout_seconds=None))


def _proportional(given: Any, wanted: Any, directed: bool) -> bool:
    ratios = [first / second for first, second in _probes(given, wanted) if second != 0]
    if len(ratios) < 3 or _close(ratios[0], sympy.S.Zero) or (directed and not ratios[0] > 0):
        return False
    return all(_close(ratio, ratios[0]) for ratio in ratios[1:])


def _probes(given: Any, wanted: Any) -> Iterator[tuple[Any, Any]]:
    """Both values at each point where both are finite, and real unless the expressions are complex."""
    given, wanted = _concrete(given), _concrete(wanted)
    both = sympy.Tuple(given, wanted)
    binds = both.has(sympy.Sum, sympy.Product)
    for point in _points(both):
        first, second = ((side.subs(point) if binds else side.xreplace(point)).doit() for side in (given, wanted))
        numbers = (first.evalf(15), second.evalf(15))
        if all(number.is_number and number.is_finite and (number.is_real or both.has(sympy.I)) for number in numbers):
            yield first, second


def _concrete(expression: Any) -> Any:
    """Each unknown function, such as `f(x)` or `u(t)`, replaced by an arbitrary one that depends on its name."""

    def arbitrary(call: Any) -> Any:
        offset = sympy.Rational(zlib.crc32(call.name.encode()) % 9973 + 1, 997)
        mixed = sum(argument * (offset + place) for place, argument in enumerate(call.args))
        return (mixed + offset) ** 3 / (mixed**2 + offset)

    return (
        expression.replace(lambda part: isinstance(part, AppliedUndef), arbitrary)
        if expression.has(AppliedUndef)
        else expression
    )


def _points(expressions: Any) -> Iterator[dict[Any, Any]]:
    """Seeded values for the letters: integers for those that count, and a wider range for functions with steps."""
    symbols = sorted(expressions.free_symbols, key=str)
    counting = expressions.has(*_COUNTING)
    stepped = expressions.has(*_STEPPED)
    # Several letters, as in physics, are taken to be positive unless bars say otherwise.
    signed = expressions.has(sympy.Abs) or len(symbols) == 1
    draw = random.Random(0)
    for index in range(36 if stepped else 12 if counting else 8):
        size = 10 ** (index % 4 + 1) if stepped and not counting else 12
        point = {}
        for symbol in symbols:
            if counting or re.fullmatch(r"[kmnKMN]\d?", symbol.name):
                in_turn = len(symbols) == 1 and size <= 12  # so that every small residue comes up
                point[symbol] = sympy.Integer(2 + index if in_turn else draw.randint(2, size))
            else:
                sign = draw.choice((-1, 1)) if signed and index >= 3 else 1
                point[symbol] = sympy.Rational(sign * draw.randint(1, 100 * size if index % 2 else 100), 101)
        yield point


def _close(given: Any, wanted: Any) -> bool:
    """Equal exactly if the difference is rational, else to 100 digits."""
    if given.is_finite is False or wanted.is_finite is False:
        return given == wanted and given in (sympy.oo, -sympy.oo)
    difference = given - wanted
    if difference.is_Rational:
        return bool(difference == 0)
    if not difference.has(sympy.Add):
        return bool(difference.is_zero)  # tiny is not zero, and without a sum nothing cancels
    scale = 1 if 0 in (given, wanted) else abs(wanted.evalf(15))
    return all(
        abs(given.evalf(digits) - wanted.evalf(digits)).evalf(15) <= scale * sympy.Rational(1, 10 ** (digits - 20))
        for digits in (30, _DIGITS)  # most differences show at once
    )
