"""Respelled LaTeX as sympy objects, through math-verify's parser. Only workers import this."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.parsing import sympy_parser

from lit_reason.grading.numerals import GROUPED, read_number
from lit_reason.grading.spelling import FUNCTIONS, TEXT
from lit_reason.grading.words import has_prose

_CONVERSION = ConversionConfig(lowercase_symbols=False)  # R - r is not r - R
_DECIMAL = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?")
# What the parser would misread in silence: it drops a numeral's base, and adds two numbers that stand side by side.
_MISREAD = re.compile(r"(?<![\w{])\d+_|\d \d|\\dots|\\variable|!!")
# It also drops primes, and takes d for a differential, E for an exponent, T for a transpose and gamma for a constant.
_LETTER = re.compile(r"\\(?:begin|end)\{\w+\}(?:\{[lcr]+\})?|(\\[a-zA-Z]+|[a-zA-Z])('*)(_\{[^{}]*\})?('*)")
_CALCULUS = re.compile(r"\\int|\\frac\{ ?d ?(?:\^\{\d\} ?)?\\?\w* ?\}\{ ?d")
_PREPARATIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\^\{\\prime\}", "'"),
    (r"\\bmod", r"\\mod"),
    (TEXT, ""),
    (rf"(?<![\d,(]){GROUPED}", lambda found: found[0].replace(",", "")),
    (r"(?<![\w.])(\d+\.?\d*)e([+-]?\d+)", r"(\1\\cdot 10^{\2})"),
    (r"(\d+(?:\.\d+)?) ?°", r"(\\frac{\1\\pi}{180})"),
    (r"%", r"\\%"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    # It reads 2(3) and 2\binom{4}{2} as mixed numbers, n(n+1) as a call, and dk as a differential.
    (
        r"(?<=[\d)]) ?(?=[(\[{]|\\(?:binom|gcd|lcm|lfloor|lceil|max|min))|(?<=[)\]])(?<!\[\d\]) ?(?=\d|\\frac)",
        r"\\cdot ",
    ),
    (
        r"(\\frac\{[^{}]*\}\{[^{}]*\}|\\binom\{[^{}]*\}\{[^{}]*\}|\\r(?:floor|ceil)) ?(?=[\d(]|\\frac|\\binom)",
        r"\1\\cdot ",
    ),
    (
        rf"(\\(?:{FUNCTIONS}|max|min|det|Gamma|cdot|div|lfloor|lceil)(?:[_^]\{{[^{{}}]*\}})*)"
        r"|((?:\\[a-zA-Z]+|[a-eg-zA-Z])(?:_\{[^{}]*\})?) ?(?=\((?!\w\)|[^()]*,))",
        lambda found: found[1] or rf"{found[2]}\cdot ",
    ),
]


def forbid_evaluation() -> None:
    """Make sympy refuse to run text as Python.

    The LaTeX parser hands pieces of its input to `sympify`, which would `eval` them. From here on that path reads
    a decimal number, exactly, or a name, and nothing else.
    """

    def read_token(text: str, *_: object, **__: object) -> Any:
        if _DECIMAL.fullmatch(text):
            return sympy.Rational(text)
        return sympy.Symbol(text) if text.isidentifier() else refuse()

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ValueError("text is never evaluated")

    sympy_parser.parse_expr = read_token
    sympy_parser.eval_expr = refuse


@lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """An expression or a matrix. Raises ValueError for anything else."""
    if number := read_number(text):
        return sympy.Rational(number.value.numerator, number.value.denominator)
    if has_prose(text) or _MISREAD.search(text):
        raise ValueError("not an expression")
    for pattern, replacement in _PREPARATIONS:
        text = re.sub(pattern, replacement, text)
    special = {"E", "T", r"\gamma"} | (set() if _CALCULUS.search(text) else {"d"})
    text = _LETTER.sub(lambda found: _as_variable(found) if found[1] in special or "'" in found[0] else found[0], text)
    if "'" in text:
        raise ValueError("a prime on no letter")
    parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    if not isinstance(parsed, sympy.Expr | sympy.MatrixBase):
        raise ValueError("not an expression")
    if parsed.has(sympy.Sum, sympy.Product):
        return parsed
    return parsed.xreplace({sympy.Symbol("i"): sympy.I})


def _as_variable(letter: re.Match[str]) -> str:
    name = letter[0].replace("'", "prime")
    return rf"\variable{{{re.sub('[^a-zA-Z0-9]', '', name.replace('+', 'plus').replace('-', 'minus'))}}}"
