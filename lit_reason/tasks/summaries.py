"""The end of a packed reply's section, where no next header marks it: what follows may be about other problems."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lit_reason.grading.claims import is_calculation
from lit_reason.grading.markers import LABEL
from lit_reason.tasks.fences import blocks
from lit_reason.tasks.maths import MathTask
from lit_reason.tasks.packing import Piece, cut
from lit_reason.tasks.task import Task

NOT_ITS_OWN = "the answer cannot be told from those of the other problems"

_SENTENCE_END = re.compile(r"\s*\n\s*|(?<=[^\d\s][.!?]) +|(?<=\d[.!?]) +(?=[A-Z])|(?<=。)")
_MENTION = re.compile(r"(?i)\b(?:(?:problem|question|answer(?=.{0,8}:))[ _#({]{0,4}|q(?=\d+\W{0,2}:))(\d{1,4})\b")
_ALL_ANSWERS = re.compile(r"(?i)\b(?:answers|results|solutions)\b[*_ ]*(?::|\Z|\bare\b)|\brespectively\b")
_SUMMING_UP = re.compile(r"(?i)\W*(?:in |to )?(?:summar|sum up|recap|conclu|overall|all in all|altogether)")
_LEAD_IN = re.compile(r"(?:\n+(?:[-*_=]{3,}|(?:#+ |\*\*)[A-Za-z ]*(?i:summary|answers)[A-Za-z :*]*))+\Z")
_WORD = re.compile(r"[^\W\d]{4,}|\d+(?:\.\d+)?")
_LAYOUT = re.compile(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b|(?<=[\"\]}][:,]) |(?<=,) (?=\")")  # of a number or of JSON
_LAST_SENTENCES = 32  # of a section, in which a summary is looked for


@dataclass
class OpenSection:
    """A problem's section that the next problem's header does not end."""

    text: str
    position: int
    task: Task
    questions: Sequence[str]
    answers: Sequence[str | None]  # of all the reply's problems
    lenient: bool

    def summary_start(self) -> int | None:
        """Where the text starts to speak of the other problems."""
        count = len(self.questions)
        sentences = self._sentences
        if self.position < count - 1 and self.answers[self.position + 1] is None and len(sentences) > 1:
            return sentences[1][0]  # the next problem's answer may stand here, without its header
        others = set(range(1, count + 1)) - {self.position + 1}
        for index, (start, sentence) in list(enumerate(sentences))[-_LAST_SENTENCES:]:
            if others & {int(number) for number in _MENTION.findall(sentence)}:
                return start
            if index and self._starts_summary(index):
                return start
        return None

    def private_text(self) -> str | None:
        """The text, less any last sentences with the words of other questions. None if its answer needs those."""
        answer = self.answers[self.position] or ""
        own = _words(f"{self.questions[self.position]} {self._sentences[0][1]}")
        foreign = _words(" ".join([*self.questions, *filter(None, self.answers)])) - own
        summary = self.summary_start()
        is_in_doubt = summary is not None
        for start, sentence in self._sentences[-_LAST_SENTENCES:]:
            lists_others = "=" not in sentence and all(_holds(sentence, each) for each in self._other_answers)
            is_closing = lists_others or _SUMMING_UP.match(sentence) or not _holds(self.text[start:summary], answer)
            if start == summary or (start and is_closing and _words(self.text[start:]) & foreign):
                if self.answer_before(start) == answer:
                    return _LEAD_IN.sub("", self.text[:start].rstrip())
                is_in_doubt = is_in_doubt or answer == self.text  # free text is all answer
        return None if is_in_doubt else self.text

    def answer_before(self, end: int) -> str | None:
        question = self.questions[self.position]
        (piece,), _ = self.task.read(self.text[:end].strip(), 1, lenient=self.lenient, questions=[question])
        return piece.answer

    @cached_property
    def _other_answers(self) -> set[str]:
        return {answer for position, answer in enumerate(self.answers) if answer and position != self.position}

    @cached_property
    def _sentences(self) -> list[tuple[int, str]]:
        """Each one's start and text. A code block is no sentence."""
        text = self.text
        for block in blocks(text):
            text = text[: block.start] + "`" * (block.end - block.start) + text[block.end :]
        starts = [0, *(gap.end() for gap in _SENTENCE_END.finditer(text) if gap.end() < len(text))]
        return [(start, text[start:end].strip()) for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    def _starts_summary(self, index: int) -> bool:
        """It brings up another problem's answer, or it begins a short list of all the answers."""
        start, sentence = self._sentences[index]
        rest = self.text[start:]
        others = self._other_answers
        if not any(_holds(rest, answer) for answer in others):
            return False
        if _ALL_ANSWERS.search(sentence):
            return True
        if self._brings_up_another(start, sentence):
            return self.answer_before(start) is not None
        is_short = len(self._sentences) - index <= len(self.questions) + 2 and "=" not in rest
        took_another = any(_holds(self.answers[self.position] or "", answer) for answer in others)
        earlier = self.answer_before(start) if is_short and took_another else None
        return earlier is not None and all(_holds(rest, answer) for answer in (earlier, *others))

    def _brings_up_another(self, start: int, sentence: str) -> bool:
        """A number that the question gives, or that the working reaches, may be another's answer by chance."""
        own_text = f"{self.questions[self.position]} {self.text[:start]}"
        news = {answer for answer in self._other_answers if _holds(sentence, answer) and not _holds(own_text, answer)}
        foreign = (_words(sentence) & _words(" ".join(self.questions))) - _words(own_text) - news
        if is_calculation(sentence):
            return bool(news) and any(word[0].isdigit() for word in foreign)
        return bool(news and (foreign or own_text.endswith("\n") or _SUMMING_UP.match(sentence)))


def open_sections(
    text: str, task: Task, questions: Sequence[str], pieces: Sequence[Piece], in_think: bool, lenient: bool
) -> list[OpenSection]:
    """Those that have an answer. In maths, a box with its problem's label is that problem's wherever it stands."""
    sections = cut(text, len(pieces), True, in_think, task.fenced)
    spans = [span for span, _, _ in sections]
    answers = [piece.answer for piece in pieces]
    found = []
    for position, ((span, said, _), following) in enumerate(zip(sections, [*spans[1:], None], strict=True)):
        if not span or not said or answers[position] is None or (following and following[0] == span[1]):
            continue
        if isinstance(task, MathTask) and any(int(label["number"]) == position + 1 for label in LABEL.finditer(text)):
            continue
        found.append(OpenSection(said, position, task, questions, answers, lenient))
    return found


def without_doubtful_answers(
    text: str, task: Task, questions: Sequence[str], pieces: list[Piece], in_think: bool, lenient: bool
) -> list[Piece]:
    """An answer stands only if it is the same without the text about other problems. Training credits that one."""
    pieces = list(pieces)
    for section in open_sections(text, task, questions, pieces, in_think, lenient):
        start = section.summary_start()
        piece = pieces[section.position]
        if start is not None and (own := section.answer_before(start)) != piece.answer:
            pieces[section.position] = replace(piece, answer=None, error=NOT_ITS_OWN, draft=own)
    return pieces


def _holds(text: str, answer: str) -> bool:
    written = re.escape(_LAYOUT.sub("", answer))
    return re.search(rf"(?<!\w)(?<!\d\.){written}(?!\w|\.\d)", _LAYOUT.sub("", text)) is not None


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))
