"""No command removes or replaces a file that it did not write, or one of its own inputs.

Inside a run folder a file is known by its name, as the folder was claimed before it held any such file. Anywhere else
it is known by a mark in its content.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_reason.errors import UserError, require
from lit_reason.storage.evaluation import SETTINGS_FILE

PNG_METADATA = {"Software": "lit-reason"}
PNG_MARK = b"Software\0lit-reason"
_MARKED_BYTES = 4096  # a mark stands near the start of its file


def require_own(path: Path, mark: bytes | None = None) -> None:
    """Refuse to replace a file that the user has named, unless it is empty or bears our `mark`."""
    if not path.exists():
        return
    try:
        with path.open("rb") as file:
            start = file.read(_MARKED_BYTES)
    except OSError as error:
        raise UserError(f"cannot replace {path} ({error.strerror}): choose another name") from error
    own = mark is not None and mark in start
    require(own or not start, f"{path} already exists, and is never overwritten: remove it, or choose another name")


def require_apart(config: Mapping[str, Any], written: Iterable[Path]) -> None:
    """Refuse an input, of --data or --methods, that the command may remove or replace. It may be a whole evaluation."""
    names = _source_names([config.get("data"), config.get("methods")])
    sources = {os.path.realpath(os.path.expanduser(name)) for name in names}  # noqa: PTH111 (pathlib raises on ~user)
    for path in written:
        in_evaluation = path.name == SETTINGS_FILE and os.path.realpath(path.parent) in sources
        require(
            os.path.realpath(path) not in sources and not in_evaluation,
            f"{path} is an input, but this command may remove or replace it: copy it elsewhere, and name the copy",
        )


def _source_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield re.sub(r"\[[^]]*:[^]]*\]$", "", value)  # without its [:K]
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _source_names(each)


def remove_files(paths: Iterable[Path], root: Path) -> None:
    """Remove these files, and the folders below `root` that this leaves empty."""
    for path in list(paths):
        path.unlink(missing_ok=True)
        for folder in path.relative_to(root).parents[:-1]:
            with suppress(OSError):  # it holds more
                (root / folder).rmdir()
