"""The small agent's task, and the wasteful teacher whose episodes it learns from.

Each page of a wiki has a left and a right link. A problem gives a start and one to three steps:
`Start at page 7. Step 1: go left. Step 2: go right. Which page is that?`. Every problem has its own wiki, so the answer
can only be looked up, with one call for each step.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

PAGES = range(1, 17)
SIDES = ("left", "right")
STEPS = range(1, 4)
CALL = ('<tool_call>{"name": "open_page", "arguments": {"page": ', "}}</tool_call>")
ANSWER = "The answer is "

# The teacher's waste, as chances. It makes no errors and no needless calls, so training has none of them to cure.
_RESTATE, _REREAD, _CHECK, _MOST_CHECKS = 0.5, 0.5, 0.45, 2


class Wiki:
    """The environment, as one would write it for TRL."""

    def reset(self, wiki: int, **_: Any) -> None:
        self._wiki = wiki

    def open_page(self, page: int) -> str:
        """Give a page's two links.

        Args:
            page: The page's number.
        """
        return page_text(self._wiki, page)


def links(wiki: int, page: int) -> dict[str, int]:
    return dict(zip(SIDES, random.Random(f"{wiki} {page}").sample(PAGES, 2), strict=True))


def page_text(wiki: int, page: int) -> str:
    return "".join(_link(side, target) for side, target in links(wiki, page).items())


@dataclass(frozen=True)
class Walk:
    wiki: int
    start: int
    sides: tuple[str, ...]

    @classmethod
    def drawn(cls, wiki: int) -> "Walk":
        rng = random.Random(wiki)
        return cls(wiki, rng.choice(PAGES), tuple(rng.choices(SIDES, k=rng.choice(STEPS))))

    @property
    def pages(self) -> list[int]:
        """From the start to the answer."""
        pages = [self.start]
        for side in self.sides:
            pages.append(links(self.wiki, pages[-1])[side])
        return pages

    @property
    def route(self) -> str:
        steps = "".join(f" Step {step}: go {side}." for step, side in enumerate(self.sides, 1))
        return f"Start at page {self.start}.{steps}"

    @property
    def question(self) -> str:
        return f"{self.route} Which page is that?"

    @property
    def row(self) -> dict[str, Any]:
        answer = str(self.pages[-1])
        return {"question": self.question, "answer": answer, "difficulty": len(self.sides), "wiki": self.wiki}


def teacher_turns(walk: Walk, rng: random.Random) -> Iterator[tuple[str, str, str]]:
    """Each turn's thinking, what it then says, and the tool's result. It restates, rereads and checks again."""
    result = ""
    for step, page in enumerate(walk.pages):
        is_last = step == len(walk.sides)
        work = f"\nStep {step} goes {walk.sides[step - 1]}, to page {page}" if step else f"\nI am at page {page}"
        lines = [f"\nThe task says: {walk.route}"] if rng.random() < _RESTATE else []
        if result and rng.random() < _REREAD:
            lines.append(f"\nThe page says: {result}")
        lines.append(work)
        for _ in range(_MOST_CHECKS):
            if rng.random() < _CHECK:
                lines += ["\nWait, let me check.", work]
        lines.append("\nNo step is left." if is_last else "\nI have to open it.")
        result = "" if is_last else page_text(walk.wiki, page)
        yield "".join(lines), f"{ANSWER}{page}" if is_last else f"{CALL[0]}{page}{CALL[1]}", result


def _link(side: str, page: int) -> str:
    return f"[{side}: {page}]"


def words() -> list[str]:
    """A token for each piece of a question, a turn or a result."""
    return [
        *(word for page in PAGES for word in (str(page), f"Start at page {page}.")),
        *(_link(side, page) for side in SIDES for page in PAGES),
        *(f" Step {step}: go {side}." for step in STEPS for side in SIDES),
        *(f"\nStep {step}" for step in STEPS),
        *(f" goes {side}, to page " for side in SIDES),
        *(" Which page is that?", "\nThe task says: ", "\nThe page says: ", "\nI am at page ", "\nWait, let me check."),
        *("\nNo step is left.", "\nI have to open it.", ANSWER, *CALL),
    ]
