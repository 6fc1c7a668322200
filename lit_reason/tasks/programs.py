"""The program among a reply's fenced blocks."""

import re

from lit_reason.tasks.fences import blocks

_PYTHON = re.compile(r"(?i)py(?:thon)?3?")
# A function or a class, unless it only tries the program out.
_DEFINES = re.compile(
    r"(?m)^(?:(?:async )?def (?!(?:test\w*|main)\((?:self)?\))|class (?!Test)|(?=\w+ *= *lambda\b))"
    r"(\w+)(?= *[(:=])"
)
_ONLY_IMPORTS = re.compile(r"(?:(?:import |from \S+ import ).*+\s*+)+")
_READS = re.compile(r"\binput\(\)|\bstdin\b|\bopen\(0\)")  # an example asks for its input with a prompt
_WRITES = re.compile(r"\bprint\(|\bstdout\b")
_MOST_PARTS = 16  # or a model that repeats itself would make the time grow with the square of its blocks


def program_in(reply: str) -> str | None:
    """A later block takes the place of one that it rewrites, and follows one that it adds to.

    A block that only uses the program, quotes it or shows its output is no part of it.
    """
    found = [block for block in blocks(reply) if block.code]
    python = [block.code for block in found if _PYTHON.fullmatch(block.language)]
    kept: list[str] = []
    for code in (block.code for block in found if block.code in python or not block.language):
        is_quotation = any(_quotes(code, earlier) for earlier in kept)
        if (_is_whole(code) or _defined(code) or (not kept and _ONLY_IMPORTS.fullmatch(code))) and not is_quotation:
            kept = [*(earlier for earlier in kept[-_MOST_PARTS:] if _outlives(earlier, code)), code]
    return "\n\n".join(kept or python[-1:] or [block.code for block in found[-1:]]) or None


def _defined(code: str) -> set[str]:
    return set(_DEFINES.findall(code))


def _is_whole(code: str) -> bool:
    """A program that reads its input and prints, or the indented body of a function that the question began."""
    is_body = code.lstrip("\r\n")[:1].isspace() and "return" in code
    return is_body or bool(_READS.search(code) and _WRITES.search(code))


def _quotes(code: str, earlier: str) -> bool:
    """A part of it, line for line. Comments may differ, but not indentation, which may be all that was mended."""
    own, other = (re.sub(r"(?m)(?<![ \t])[ \t]*+(?:#.*)?$", "", each) for each in (code, earlier))
    return f"\n{own}\n" in f"\n{other}\n"


def _outlives(earlier: str, code: str) -> bool:
    old, new = _defined(earlier), _defined(code)
    is_needed = (old - new) & set(re.findall(r"\w+", code))
    is_rewritten = old & new or _is_whole(code) or earlier.lstrip("\r\n")[:1].isspace()
    return bool(is_needed or not is_rewritten or _ONLY_IMPORTS.fullmatch(earlier))
