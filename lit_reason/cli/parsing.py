"""A function's signature as a command line, with its docstring as the help."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from lit_reason.errors import UserError


class OneLineErrors:
    """Parser mixin: report a bad flag in one line, without the usage text."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message} (see --help)") from ex


class _Parser(OneLineErrors, ArgumentParser):
    pass


def call_with_flags(function: Callable[..., Any], argv: list[str]) -> Any:
    """Parse `argv` (the command's name first) and call `function`.

    Parameters before the `*` are positional, and a list there takes one or more values. Keyword-only parameters are
    flags, and a bool is a switch.
    """
    import docstring_parser

    doc = docstring_parser.parse(function.__doc__ or "")
    helps = {param.arg_name: (param.description or "").replace("%", "%%") for param in doc.params}
    parser = _Parser(prog=f"lit-reason {argv[0]}", description=doc.description)
    for name, param in inspect.signature(function, eval_str=True).parameters.items():
        options: dict[str, Any]
        if param.kind is not param.KEYWORD_ONLY:
            options = {"nargs": "+"} if param.annotation == list[str] else {}
            parser.add_argument(name, help=helps.get(name), **options)
            continue
        if param.annotation is bool:
            options = {"action": "store_true"}
        else:
            options = {"required": True} if param.default is param.empty else {"default": param.default}
            # Text is taken as typed: a column may be called `2024` or `null`.
            options |= {} if param.annotation in (str, str | None) else {"type": param.annotation}
        parser.add_argument(f"--{name}", help=helps.get(name), **options)
    return function(**parser.parse_args(argv[1:]).as_dict())
