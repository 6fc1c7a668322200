"""How a table's rows become problems."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lit_reason.data import choices, names
from lit_reason.data.cells import Unusable, difficulty_of, gold_of, id_of, is_total, stored, text_of, unpack, whole_text
from lit_reason.data.chats import (
    answer_of,
    asking,
    filed_context,
    question_of,
    text_in,
    tools_of,
    turns_of,
    without_nulls,
)
from lit_reason.data.columns import Column, Columns
from lit_reason.data.json_text import json_text
from lit_reason.data.rows import Row, Skipped
from lit_reason.errors import UserError
from lit_reason.records import MAY_LACK_GOLD, Golds, Message, Problem


class Layout:
    """Found once from a sample of rows, so that every row is read the same way.

    With `golds=None` no gold is read. For responses that are already `saved`, a row needs no question and no gold.
    """

    def __init__(self, columns: Columns, golds: Golds | None, *, saved: bool = False) -> None:
        self.columns, self.golds, self._saved = columns, golds, saved
        self._forgiven = (Unusable, UserError) if saved or golds in MAY_LACK_GOLD else ()
        self.option_columns = choices.find_option_columns(columns)
        self.wrong_answers = [c for c in columns.all if c.key.startswith("incorrectanswer") and not saved]
        columns.used |= {f"option {column.name}": column for column in self.option_columns + self.wrong_answers}
        has_tests = any(column.name == "test_list" for column in columns.all)
        has_label = any(column.key == "label" for column in columns.all)
        self.question = columns.find("question", names.QUESTION + (names.TEXT if has_tests or has_label else ()))
        if not (self.question or saved):
            raise columns.missing("question")
        is_named = "question" in columns.chosen
        self.chat = self.question if is_named else self._find_chat()
        if golds in ("final", None) and any(
            column.key in names.LABEL and columns.values(column) for column in columns.all
        ):
            self._take_answers_for_options()
        self.answer = Column()
        with suppress(*self._forgiven):
            if golds not in (None, "tests") or self.wrong_answers:  # beside wrong answers, the right one is an option
                self.answer = columns.used["answer"] = columns.used["gold"] if saved else self._find_answer()
        self.difficulty = columns.find("difficulty", names.DIFFICULTY if golds and not saved else ())
        self.group = columns.find("group", names.GROUP if golds and not saved else ())
        stands_alone = is_named or saved or (self.has_chat() and golds in ("whole", *MAY_LACK_GOLD))
        self.lead_in = columns.find("lead-in", () if stands_alone else names.LEAD_IN)
        self.option_list = columns.find("options", () if self.option_columns else names.CHOICES)
        self.system = columns.find("system", names.beside(self.chat.path, names.SYSTEM))
        self.tools = columns.find("tools", names.beside(self.chat.path, names.TOOLS))
        is_solution = self.answer is self.chat or self.answer.key in names.SOLUTION | names.MODEL_OUTPUT
        self.worked = is_solution and "answer" not in columns.chosen and not saved
        self.examples = list(self._find_examples())
        self.pointer, self.pointer_warnings = choices.find_pointer(self.examples)

    def has_chat(self) -> bool:
        return any(map(turns_of, self.columns.values(self.chat)))

    def _find_chat(self) -> Column:
        """TRL's and verl's data often keep the bare question beside the chat that asks it."""
        for column in (self.question, *(c for c in self.columns.unused() if c.key in names.ALL_QUESTION)):
            row = next((row for row in self.columns.sample if turns_of(column(row))), None)
            with suppress(Unusable):
                if row and question_of(self.question(row)) in question_of(column(row)):
                    return column if column is self.question else self.columns.used.setdefault("chat", column)
        return self.question

    def _take_answers_for_options(self) -> None:
        """Beside a `label`, a list of several `answers` is what the label points into."""
        for column in self.columns.unused():
            values = map(unpack, self.columns.values(column)) if column.key == "answers" else ()
            if {isinstance(value, list) and len(value) > 1 for value in values} == {True}:
                self.columns.find("options", (*names.CHOICES, frozenset([column.key])))

    def _find_answer(self) -> Column:
        if column := self.columns.find("answer", names.REFERENCE if self.golds == "reference" else names.ANSWER):
            return column
        if any(turns[-1]["role"] == "assistant" for turns in map(turns_of, self.columns.values(self.chat)) if turns):
            return self.chat
        raise self.columns.missing("answer")

    def _find_examples(self) -> Iterator[tuple[Any, list[str]]]:
        for row in self.columns.sample:
            with suppress(Unusable):
                if (options := self._options(row)) and text_of(self.answer(row)):
                    yield self.answer(row), options

    def read(self) -> Iterator[tuple[int, Row, Problem | Skipped]]:
        """Each row of the table with its line, and its problem or why it has none."""
        for entry in self.columns.table.rows:
            line, row = (entry.line, {}) if isinstance(entry, Skipped) else entry
            try:
                yield line, row, entry if isinstance(entry, Skipped) else self._problem(row)
            except Unusable as reason:
                yield line, row, Skipped(line, str(reason))

    def _problem(self, row: Row) -> Problem:
        question, gold = question_of(self.question(row)), ""
        if (lead_in := text_of(self.lead_in(row))) and lead_in not in question:
            # An instruction with no input stands alone, and a passage does not.
            question = f"{lead_in}\n{question}".strip() if question or self.lead_in.key == "instruction" else ""
        if not self._saved and (not question or is_total(question)):
            raise Unusable("a spreadsheet's row of totals" if question else "no question")
        options: list[str] = []
        with suppress(*self._forgiven):
            gold = self._gold(answer_of(self.answer(row)))
            if self.answer and not gold:
                raise Unusable("no answer")
        with suppress(*self._forgiven):
            options, gold = self._choice(row, question, gold)
        question = choices.list_options(question, options)
        chat, tools = self._chat(row, question, options), tools_of(self.tools(row))
        cells = {name: stored(cell) for name, cell in row.items()}
        difficulty = difficulty_of(self.difficulty(row))
        filed = filed_context(self.chat(row), text_of(self.system(row)), self.tools(row)) if tools or chat[1:] else None
        group = id_of(self.group(row))
        return Problem(question, gold, difficulty, tuple(chat), tools, cells, group_value=group, filed_context=filed)

    def _gold(self, value: Any) -> str:
        if self.golds in ("final", None):
            return gold_of(value, worked=self.worked)
        if self.golds == "whole" and isinstance(value, bool):
            return json_text(value)
        # Each call has been given the arguments of all the others.
        is_padded = self.columns.table.pads and '"arguments": {' in whole_text(value)
        return whole_text(without_nulls(value) if is_padded else value)

    def _choice(self, row: Row, question: str, gold: str) -> tuple[list[str], str]:
        """The options, and the gold as their letter where it is a final answer."""
        is_final = self.golds == "final"
        if gold and (wrong := choices.options_of([column(row) for column in self.wrong_answers])):
            options, letter = choices.shuffle_in(gold, wrong, question)
            return options, letter if is_final else gold
        if options := self._options(row):
            return options, choices.letter_of(gold, options, self.pointer) if is_final else gold
        return [], choices.bare_letter(question, gold) if is_final else gold

    def _options(self, row: Row) -> list[str]:
        return choices.options_of([column(row) for column in self.option_columns] or self.option_list(row))

    def _chat(self, row: Row, question: str, options: list[str]) -> list[Message]:
        turns = turns_of(self.chat(row))
        if options and (asked := [turn for turn in turns if turn["role"] == "user"]):
            asked[-1]["content"] = choices.list_options(text_in(asked[-1]), options)
        return asking(turns, text_of(self.system(row)), question)
