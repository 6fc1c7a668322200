"""One spelling for the many ways to type the same answer."""

import re


def answer_key(answer: str) -> str:
    """A cheap canonical form: answers with the same key are the same answer."""
    key = re.sub(r"\\left|\\right|\\?\$|\s|(?<=\d),(?=\d{3})", "", answer).replace("dfrac", "frac").rstrip(".")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", key)
