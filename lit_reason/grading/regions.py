"""Intervals, inequalities and set-builder notation as sets of real numbers. Only workers import this."""

import re
from typing import Any

import sympy

from lit_reason.grading import structure
from lit_reason.grading.expressions import parse
from lit_reason.grading.spelling import compact

_RELATIONS = {"<": sympy.Lt, r"\le": sympy.Le, ">": sympy.Gt, r"\ge": sympy.Ge, r"\ne": sympy.Ne}
_REALS = sympy.Interval(-sympy.oo, sympy.oo)


def read_region(text: str, *, solved: bool) -> tuple[set[str], Any]:
    """The names of the variable, and the set. Raises ValueError if the text describes none.

    With `solved`, an inequality must be linear: `x^2 < 4` restates a problem and does not answer it.
    """
    names: set[str] = set()
    return names, _region(text, names, solved)


def _region(text: str, names: set[str], solved: bool) -> Any:
    text = structure.peel(text)
    if len(parts := structure.split(text, r" or |\\cup")) > 1:
        return sympy.Union(*(_region(part, names, solved) for part in parts))
    if len(parts := structure.split(text, r"[,;]| and |\\cap")) > 1:
        regions = [_region(part, names, solved) for part in parts]
        common = sympy.Intersection(*regions)
        # People also list the pieces of a union with commas or "and".
        return sympy.Union(*regions) if common.is_empty and r"\cap" not in text else common
    if structure.name_of(text):
        names.add(structure.name_of(text) or "")
        value = structure.sides(text)[-1]
        is_set = re.search(r"\\(?:\{|mathbb)|,", value)
        return _region(value, names, solved) if is_set else sympy.FiniteSet(_number(value))
    if len(parts := structure.split(text, r"\\setminus|(?<=[)\]}]) ?- ?(?=\\\{)")) == 2:
        return _region(parts[0], names, solved) - _region(parts[1], names, solved)
    if chain := structure.inequality(text):
        return _solutions(*chain, names, solved)
    return _literal(text, solved)


def _literal(text: str, solved: bool) -> Any:
    if compact(text) in (r"\mathbb{R}", r"\mathbbR", "R"):
        return _REALS
    if ends := structure.sequence(text):
        low, high = map(_number, ends[1])
        if not low < high:
            raise ValueError("a pair, not an interval")
        return sympy.Interval(low, high, ends[0][0] == "(", ends[0][1] == ")")
    brackets, inside = structure.enclosed(text) or ("", "")
    if brackets != r"\{\}":
        raise ValueError("not a set")
    if builder := re.fullmatch(r"[a-z] ?(?:\\in ?(?:\\mathbb ?\{R\}|R) ?)?[|:] ?(.+)", inside):
        return _region(builder[1], set(), solved)
    return sympy.FiniteSet(*map(_number, structure.items(text)))


def _solutions(terms: list[str], signs: list[str], names: set[str], solved: bool) -> Any:
    sides = [parse(term).doit() for term in terms]
    (unknown,) = set().union(*(side.free_symbols for side in sides))
    names.add(unknown.name)
    real = sympy.Dummy(real=True)
    sides = [side.xreplace({unknown: real}) for side in sides]
    if solved and any(side.replace(sympy.Abs, lambda inner: inner).diff(real, 2) != 0 for side in sides):
        raise ValueError("not solved")
    links = zip(sides, signs, sides[1:], strict=False)
    return sympy.Intersection(_REALS, *(_where(left, sign, right, real) for left, sign, right in links))


def _where(left: Any, sign: str, right: Any, unknown: Any) -> Any:
    relation = _RELATIONS[sign]
    slope = (left - right).diff(unknown)
    if not (slope.is_number and slope.is_nonzero and (left - right).subs(unknown, 0).is_finite):
        return relation(left, right).as_set().intersect(_REALS)
    # sympy's general solver is slow even on a straight line.
    root = -(left - right).subs(unknown, 0) / slope
    pieces = {
        -1: sympy.Interval.open(-sympy.oo, root),
        0: sympy.FiniteSet(root),
        1: sympy.Interval.open(root, sympy.oo),
    }
    return sympy.Union(*(piece for side, piece in pieces.items() if relation(side * slope, 0)))


def _number(text: str) -> Any:
    number = parse(text).doit()
    if not number.is_extended_real or number.free_symbols:
        raise ValueError("not a real number")
    return number
