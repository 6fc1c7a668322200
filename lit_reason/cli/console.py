"""What the commands that load a model print besides their results."""

import logging
import sys
import warnings

import transformers
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from lit_reason.terminal import printable

# Libraries' advice on things that are deliberate here.
_EXPECTED = (
    r".*module\(s\) in eval mode",
    r".*Total length of .* is zero",
    r".*Using `DistributedSampler` with the dataloaders",
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"\s*(By default only one Jsonargparse|Changing class_path|skip_none parameter)",  # for a version that we exclude
)


class _AboveTheBar(logging.Handler):
    @rank_zero_only
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(record.getMessage()), file=sys.stderr)


def set_up_console() -> None:
    ours = logging.getLogger("lit_reason")
    ours.handlers = [_AboveTheBar()]
    ours.setLevel(logging.INFO)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _EXPECTED:
        warnings.filterwarnings("ignore", message)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
