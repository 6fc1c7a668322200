"""How a table's rows become problems."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from lit_reason.data import choices, names
from lit_reason.data.cells import Unusable, difficulty_of, gold_of, question_of, text_of
from lit_reason.data.columns import Column, Columns, flag
from lit_reason.data.header import is_blank
from lit_reason.data.rows import Row
from lit_reason.errors import UserError
from lit_reason.records import Problem

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "average")


class Layout:
    """Found once from a sample of rows, so that every row is read the same way.

    `named` maps `question`, `answer` or `difficulty` to the column that the user has asked for. One that the table
    lacks is listed in `absent`, and the usual names are tried: the same flags serve several sources. Without
    `graded`, no gold is needed and only `asked` applies.
    """

    def __init__(self, sample: Sequence[Row], named: Mapping[str, str], graded: bool = True) -> None:
        columns = Columns(sample)
        chosen = {role: column for role, name in named.items() if (column := columns.named(name))}
        self.absent = {role: name for role, name in named.items() if role not in chosen}
        taken = list(chosen.values())
        self.option_columns = _option_columns(columns, taken)
        taken += self.option_columns
        self.question = chosen.get("question") or self._required(columns, names.QUESTION, "question", taken)
        self.wrong_answers = [column for column in columns.all if column.key.startswith("incorrectanswer")]
        self.answer = Column(())
        if graded or self.wrong_answers:  # beside wrong answers, the right one is an option
            self.answer = chosen.get("answer") or self._required(columns, names.ANSWER, "answer", taken)
        taken += [self.question, self.answer]
        self.difficulty = chosen.get("difficulty")
        if graded and not self.difficulty:
            self.difficulty = columns.optional(names.DIFFICULTY, "difficulty", taken)
        self.lead_in = None if "question" in chosen else columns.optional(names.LEAD_IN, "lead-in", taken)
        self.option_list = None if self.option_columns else columns.optional(names.CHOICES, "options", taken)
        self.worked = "answer" not in chosen and any(self.answer.key in keys for keys in names.SOLUTION)
        self.columns = self._describe(columns)
        self.pointer, doubt = choices.find_pointer(self._examples(sample))
        self.notes = [*self._guesses(columns, chosen), *([doubt] if doubt else [])]

    def _examples(self, sample: Sequence[Row]) -> list[tuple[Any, list[str]]]:
        examples = []
        for row in sample:
            with suppress(Unusable):
                if (options := self._options(row)) and text_of(self.answer(row)):
                    examples.append((self.answer(row), options))
        return examples

    def _guesses(self, columns: Columns, chosen: Collection[str]) -> Iterator[str]:
        for role, name in self.absent.items():
            yield f"it has no column {name!r} for the {role}"
        taken = [self.question, self.answer, *filter(None, [self.lead_in])]
        for role, used, keys in (
            ("question", self.question, names.RIVAL_QUESTION),
            ("answer", self.answer, names.RIVAL_ANSWER),
        ):
            if used.path and role not in chosen and (rival := columns.rival(used, keys, taken)):
                yield f"the {role} was read from {used.name!r}, not {rival.name!r}: {flag(role)} chooses"
        if not (self.answer.path or self.option_columns) and {"a", "b"} <= {column.key for column in columns.all}:
            yield "its columns a and b were not read as options: if they are, name them option_a and option_b"
        if self.worked and self.answer.key in names.SOLUTION[-1]:
            yield f"it has no answer column, so the final answers in {self.answer.name!r} were taken as right"
        if self.difficulty:
            values = (self.difficulty(row) for row in columns.sample)
            if (odd := next((v for v in values if not is_blank(v) and difficulty_of(v) is None), None)) is not None:
                yield f"a difficulty such as {str(odd)[:40]!r} is not a number, and its problem is left unrated"

    def _required(self, columns: Columns, ranks: Sequence[frozenset[str]], role: str, taken: list[Column]) -> Column:
        if column := columns.ranked(ranks, role, taken):
            return column
        missing = f"no column {self.absent[role]!r}" if role in self.absent else f"no {role} column"
        raise UserError(f"found {missing} among {columns}: give the table a header, or name one with {flag(role)}")

    def _describe(self, columns: Columns) -> dict[str, str]:
        """What each part of a problem is read from."""
        parts: dict[str, list[Column | None]] = {
            "question": [self.lead_in, self.question],
            "options": [self.option_list, *self.option_columns, *self.wrong_answers],
            "answer": [self.answer],
            "difficulty": [self.difficulty],
        }
        used = {role: [c.name for c in found if c and not columns.is_empty(c)] for role, found in parts.items()}
        return {role: " + ".join(found) for role, found in used.items() if found}

    def asked(self, row: Row) -> str:
        """The question of `problem`, for a row that may have no gold."""
        if self.wrong_answers:
            return self.problem(row).question
        question, options = self._question(row), self._options(row)
        return choices.list_options(question, options) if options else question

    def _question(self, row: Row) -> str:
        question = question_of(self.question(row))
        if self.lead_in and (lead_in := text_of(self.lead_in(row))):
            question = _join(lead_in, question, is_whole=self.lead_in.key == "instruction")
        if not question:
            raise Unusable("no question")
        if len(question) < 20 and question.casefold().rstrip(":") in _TOTALS:
            raise Unusable("a spreadsheet's row of totals")
        return question

    def problem(self, row: Row) -> Problem:
        question = self._question(row)
        gold = gold_of(self.answer(row), worked=self.worked)
        if not gold:
            raise Unusable("no answer")
        if self.wrong_answers and (wrong := choices.options_of([column(row) for column in self.wrong_answers])):
            options, gold = choices.shuffle_in(gold, wrong, question)
        elif options := self._options(row):
            gold = choices.letter_of(gold, options, self.pointer)
        else:
            gold = choices.bare_letter(question, gold)
        question = choices.list_options(question, options) if options else question
        return Problem(question, gold, difficulty_of(self.difficulty(row)) if self.difficulty else None)

    def _options(self, row: Row) -> list[str]:
        value = self.option_list(row) if self.option_list else [column(row) for column in self.option_columns]
        return [] if value is None else choices.options_of(value)


def _option_columns(columns: Columns, taken: list[Column]) -> list[Column]:
    """Columns such as `A`, `B`, `C`, or `option_a`, or `choice1`."""
    free = {column.key: column for column in columns.all if all(column.path != other.path for other in taken)}
    for prefix in ("option", "choice", ""):
        for labels in [ascii_lowercase, "0123456789", "123456789"] if prefix else [ascii_lowercase]:
            count = next((index for index, label in enumerate(labels) if prefix + label not in free), len(labels))
            found = [free[prefix + label] for label in labels[:count]]
            # Generated sums often keep their operands in `a` and `b`, so bare letters need more evidence.
            if count >= 2 and (prefix or _has_letter_answers(columns, found)):
                return found
    return []


def _has_letter_answers(columns: Columns, options: list[Column]) -> bool:
    letters = {column.key for column in options}
    others = [column for column in columns.all[:100] if column.key not in letters]
    return any(
        2 * sum(str(column(row)).strip("() ").lower() in letters for row in columns.sample) > len(columns.sample)
        for column in others
    ) or (len(options) > 2 and all(column.name.isupper() for column in options))


def _join(lead_in: str, question: str, *, is_whole: bool) -> str:
    """`is_whole` says that the lead-in can stand alone, as an instruction with no input does."""
    if not question:
        return lead_in if is_whole else ""
    return question if lead_in in question else f"{lead_in}\n{question}"
