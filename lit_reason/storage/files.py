"""What all stored files share: each is written whole or not at all, and has a version."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lit_reason.errors import UserError, require

DRAFT_SUFFIX = ".lit-reason.partial"  # a bare .partial may be the user's


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk. Until then the old one stays whole."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write {path} ({error.strerror}); the earlier one is untouched: make room, or change --output"
        ) from error


def replace_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def replace_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    replace_file(path, text.getvalue())


def require_version(path: Path, found: object, known: int) -> None:
    require(found == known, f"{path} has format {found}, not {known}: upgrade lit-reason")
