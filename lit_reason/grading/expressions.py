"""Respelled LaTeX as sympy objects, through math-verify's parser. Only workers import this."""

import re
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
_MISREAD = re.compile(r"(?<![\w{])\d+_|\d \d|\\dots|\\variable")
_PREPARATIONS = [
    (TEXT, ""),
    (rf"(?<![\d,(]){GROUPED}", lambda found: found[0].replace(",", "")),
    (r"(?<![\w.])(\d+\.?\d*)e([+-]?\d+)", r"(\1\\cdot 10^{\2})"),
    (r"(\d+(?:\.\d+)?) ?°", r"(\\frac{\1\\pi}{180})"),
    (r"%", r"\\%"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    # It reads 2(3) and 2\binom{4}{2} as mixed numbers, n(n+1) as a call, and dk as a differential.
    (r"(?<=[\d)]) ?(?=\(|\\(?:binom|gcd|lcm|lfloor|lceil))|(?<=\)) ?(?=\d|\\frac)", r"\\cdot "),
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
    decimal numbers, exactly, and nothing else.
    """

    def read_decimal(text: str, *_: object, **__: object) -> Any:
        return sympy.Rational(text) if _DECIMAL.fullmatch(text) else refuse()

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ValueError("text is never evaluated")

    sympy_parser.parse_expr = read_decimal
    sympy_parser.eval_expr = refuse


@lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """An expression or a matrix. Raises ValueError for anything else."""
    if number := read_number(text):
        return sympy.Rational(number.value.numerator, number.value.denominator)
    if has_prose(text) or _MISREAD.search(text):
        raise ValueError("not an expression")
    for pattern, replacement in _PREPARATIONS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    if not re.search(r"\\int|\\frac\{ ?d ?(?:\^\{\d\} ?)?\\?\w* ?\}\{ ?d", text):
        text = re.sub(
            r"(\\[a-zA-Z]+)|d(?= ?(?:[a-zA-Z]|\\(?!cdot|r[fc]|div)))", lambda found: found[1] or r"d\cdot ", text
        )
    parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    if not isinstance(parsed, sympy.Expr | sympy.MatrixBase):
        raise ValueError("not an expression")
    if parsed.has(sympy.Sum, sympy.Product):
        return parsed
    return parsed.xreplace({sympy.Symbol("i"): sympy.I})
