"""What may have been guessed wrongly about a table's columns. Each warning names its cure."""

from collections.abc import Iterator

from lit_reason.data import choices, names
from lit_reason.data.cells import difficulty_of, stored
from lit_reason.data.chats import tools_of
from lit_reason.data.columns import listed
from lit_reason.data.layout import Layout


def layout_warnings(layout: Layout) -> Iterator[str]:
    columns = layout.columns
    yield from columns.table.notes
    yield from (f"it has no column {name!r} for the {role}" for role, name in columns.absent.items())
    # Only the maths prompt has no use for the user's own wording around a question.
    may_wrap = layout.golds in ("final", None) or layout.has_chat()
    yield from _rival(layout, "question", names.RIVAL_QUESTION, may_wrap)
    if layout.has_chat() and columns.values(layout.lead_in):
        yield f"{layout.lead_in.name!r} is not part of its chats: if the model needs that text, put it in a message"
    if layout.tools.key != "function" and any(_lacks_schemas(value) for value in columns.values(layout.tools)):
        yield f"the model is not shown what {layout.tools.name!r} holds: if those are tools, list their JSON schemas"
    if odd := [value for value in columns.values(layout.difficulty) if difficulty_of(value) is None]:
        yield f"a difficulty such as {str(odd[0])[:40]!r} is not a number, and its problem is left unrated"
    if not layout.golds and {"a", "b"} <= {column.key for column in columns.unused()}:
        yield "its columns a and b were not read as options: if they are, name them option_a and option_b"
    if layout.golds in ("final", "whole"):
        yield from _answer_warnings(layout)


def _lacks_schemas(value: object) -> bool:
    return str(value).strip() not in ("[]", "{}", "null", "nan") and not tools_of(value)


def _answer_warnings(layout: Layout) -> Iterator[str]:
    columns, answer, is_final = layout.columns, layout.answer, layout.golds == "final"
    # A `label` may be a topic beside the real answer, or the real answer beside a list.
    is_list = any(isinstance(value, list) and value[1:] for value in columns.values(answer))
    rivals = names.SOLUTION if answer.key in names.LABEL else names.LABEL if is_list else frozenset()
    yield from _rival(layout, "answer", names.RIVAL_ANSWER | rivals, True)
    if rounded := [
        value for value in columns.values(answer) if isinstance(value, str) and type(stored(value)) is float
    ]:
        yield f"the answer {rounded[0]} was read as the sheet shows it: to use {stored(rounded[0])}, show more decimals"
    if not is_final:
        if columns.table.pads and any(_is_padded(value) for value in columns.values(answer)):
            yield "its answers have nulls, as Parquet writes a key that is missing: if so, store them as JSON text"
        if layout.examples and layout.pointer in choices.POSITIONS:
            yield "its answers are the positions of options, which no reply will equal: use --task=choice"
        return
    yield from layout.pointer_warnings
    if layout.worked and answer.key in names.MODEL_OUTPUT:
        yield f"it has no answer column, so the final answers in {answer.name!r} were taken as right"
    if not (layout.examples or layout.wrong_answers) and (unused := columns.unused()):
        asked = [(str(layout.question(row)), str(answer(row))) for row in columns.sample]
        if 2 * sum(gold in tuple("ABCDE") and not choices.has_labels(text) for text, gold in asked) > len(asked):
            cure = "name them option_a, option_b and so on, or choices for a list"
            yield f"its answers are letters, but no options were found: if they are among {listed(unused)}, {cure}"


def _is_padded(value: object) -> bool:
    return isinstance(value, dict) and None in value.values() and "arguments" not in value


def _rival(layout: Layout, role: str, keys: frozenset[str], may_wrap: bool) -> Iterator[str]:
    columns = layout.columns
    if role not in columns.chosen and (rival := columns.rival(role, keys, may_wrap=may_wrap)):
        used = columns.used[role].name
        yield f"the {role} was read from {used!r}, not {rival.name!r}: {columns.flag.format(role)} chooses the column"
