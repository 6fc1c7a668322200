"""Reading the examples out of a page of the manual."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^```$|(?P<indented>(?:^    .*\n)+)", re.MULTILINE)
_FILE = re.compile(r"(?:#|//) ([\w-]+\.\w+)\n")
_COMMAND = re.compile(r"(?:^|\s)lit-reason ([a-z].*)", re.MULTILINE)


class File(NamedTuple):
    """A fenced block whose first line names it."""

    name: str
    text: str


class Python(NamedTuple):
    code: str


class Command(NamedTuple):
    """One in a shell block may need a GPU or another program, and an indented one runs anywhere."""

    argv: list[str]
    runs_anywhere: bool


def examples(page):
    for block in _BLOCK.finditer(page.read_text("utf-8")):
        if block["indented"] or block["language"] in ("sh", "bash"):
            lines = (block["indented"] or block["fenced"]).replace("\\\n", " ")
            for command in _COMMAND.findall(lines):
                yield Command(shlex.split(command, comments=True), runs_anywhere=bool(block["indented"]))
        elif named := _FILE.match(block["fenced"]):
            yield File(named[1], block["fenced"][named.end() :])
        elif block["language"] == "python":
            yield Python(block["fenced"])


def page_id(page):
    return str(page.relative_to(ROOT))
