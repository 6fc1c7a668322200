"""Opening a command's run folder, and saving its config there."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lit_reason.config import Config
from lit_reason.errors import UserError
from lit_reason.ranks import Ranks
from lit_reason.runs.opening import FolderChoice
from lit_reason.storage.files import replace_file
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.trust import remember

log = logging.getLogger(__name__)


def open_folder(
    config: Config, command: str, training: bool = False, reopens: bool = False
) -> tuple[Config, RunFolder, int | None]:
    """On rank 0. Gives the config as it is stored there, the folder, and the last step kept in it, if any."""
    assert config.output
    choice = FolderChoice(command, training, config.start, config.resumes_last, config.as_dict(), reopens)
    run, kept_step = choice.choose(config.output)
    if kept_step is not None:
        run.rewind(kept_step)
    log.info(f"Run folder: {run.path}")
    config = config.writing_to(run.path)
    if training and config.start and config.start.is_last_of(run):
        # config.yaml reruns the whole run, so it keeps the checkpoint that the run first started from.
        config = replace(config, written=config.written | {"ckpt_path": config.start.config.get("ckpt_path")})
    return config, run, kept_step


def save_config(config: Config, run: RunFolder) -> None:
    replace_file(run.config, config.as_yaml())
    if config.trusted:
        remember(config.as_dict())


@contextmanager
def evaluations_folder(config: Config, command: str, reopens: bool = False) -> Iterator[RunFolder]:
    """The folder of a command that makes several evaluations, on every rank."""

    def opened() -> RunFolder:
        stored, run, _ = open_folder(config, command, reopens=reopens)
        run.mark(command, finished=False)
        save_config(stored, run)
        return run

    try:
        run = Ranks.on_first(opened)
        with disk_errors(run):
            yield run
        Ranks.on_first(lambda: run.mark(command, finished=True))
    finally:
        RunFolder.release()


@contextmanager
def disk_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(f"cannot write to {run.path} ({error.strerror}): make room, and resume") from error
        raise
