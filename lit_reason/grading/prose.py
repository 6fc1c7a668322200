"""Lenient reading: the answer of a reply that was not written for our format."""

import re

from lit_reason.grading.markers import Marker


def lenient_answer(text: str, box: Marker | None) -> str | None:
    if box:
        return box.content
    found = re.findall(r"(?i)answer(?: is|:) ?(.{1,200})", text)
    return found[-1].strip(" .") if found else None
