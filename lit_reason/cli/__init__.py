"""The `lit-reason` command. Each subcommand is imported only when it runs, so the light ones start fast."""

import importlib
import logging
import sys
from pathlib import Path

from lit_reason.cli import help
from lit_reason.cli.parsing import call_with_flags
from lit_reason.errors import CleanStop, UserError
from lit_reason.terminal import one_line

# name: (module, summary). The module has `run(argv)`, or else a function of that name whose parameters are the flags.
COMMANDS = {
    "audit": ("audit", "show how much of the bill in your logs is thinking"),
    "compress": ("compress", "do the whole job: from a model and a file to a verdict and a cheaper model"),
    "baselines": ("commands", "measure what a prompt, forcing or packing saves with no training"),
    "check": ("commands", "find what would go wrong in `fit`, before a long run"),
    "fit": ("commands", "train a model"),
    "validate": ("commands", "evaluate a model, adapter or checkpoint on --data.val"),
    "test": ("commands", "the same on --data.test"),
    "scale": ("commands", "measure accuracy and tokens against N and the budget"),
    "export": ("export", "write a Hugging Face model or a PEFT adapter"),
    "verify": ("verify", "repeat the verdict of a `compress` folder on the model as a server holds it"),
    "predict": ("commands", "answer questions that have no gold, N to a prompt"),
    "serve": ("serve", "run an OpenAI-compatible gateway that packs requests, N to a prompt"),
    "inspect": ("inspect", "show problems as they were read"),
    "grade": ("grade", "score saved responses"),
    "compare": ("compare", "give a verdict on two evaluations"),
    "report": ("report", "write an HTML report and plots"),
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: lit-reason COMMAND [--help]\n")
        print("\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items()))
        return
    if str(Path.cwd()) not in sys.path:  # a user's own classes and functions are found as under `python -m`
        sys.path.append(str(Path.cwd()))
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)  # on import, it misses an optional kernel
    try:
        if argv[0] not in COMMANDS:
            raise UserError(f"unknown command {argv[0]!r}: use one of {', '.join(COMMANDS)}")
        if argv[0] in help.COMMANDS.split() and {"-h", "--help"} & set(argv) and argv[-2:] != ["--help", "all"]:
            return print(help.short_help(argv[0], COMMANDS[argv[0]][1]))
        module = importlib.import_module(f"lit_reason.cli.{COMMANDS[argv[0]][0]}")
        if hasattr(module, "run"):
            return module.run(argv)
        call_with_flags(getattr(module, argv[0]), argv)
    except UserError as error:
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        sys.exit(2)
    except CleanStop as stop:
        print(f"stopped: {stop}", file=sys.stderr)
        sys.exit(stop.status)
    except KeyboardInterrupt:
        print("stopped: interrupted", file=sys.stderr)
        sys.exit(130)
