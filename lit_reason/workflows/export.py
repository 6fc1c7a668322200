"""`export`: a Hugging Face model or a PEFT adapter from a checkpoint."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lit_reason.errors import require
from lit_reason.storage.run_folder import RunFolder
from lit_reason.storage.trust import Trust
from lit_reason.terminal import printable


@dataclass(frozen=True)
class Exported:
    folder: Path
    summary: str  # how closely it matches the trained policy


def export(
    source: str,
    *,
    output: str,
    strength: float | None = None,
    adapter: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    tolerance: float = 0.05,
    base: str | None = None,
    trust_code: bool = False,
) -> Exported:
    """Write a Hugging Face folder with tokenizer, prompt format, sampling settings and a model card.

    The folder is loaded again, and kept only if its log-probs are the trained policy's.

    Args:
        source: A checkpoint, a run folder for its last one, or a folder of `compress` for its chosen one.
        output: The folder to make. It must be new or empty.
        strength: Keep this many times the trained change: 0 is the starting model, and 0.5 is halfway. By default 1,
            or the strength that `compress` chose.
        adapter: Write the LoRA adapter alone, for PEFT, and not a merged model.
        dtype: The type of the stored weights. By default bfloat16, which servers hold, and float32 for an adapter.
        tolerance: The largest mean log-prob gap, in nats. It must also be under a quarter of the trained change.
        base: Where the run's starting model is now, if it has moved.
        trust_code: Let someone else's checkpoint name a prompt class that is not lit-reason's own.
    """
    require(0 <= tolerance < math.inf, "--tolerance must be a number of nats, 0 or more")
    require(strength is None or 0 <= strength < math.inf, "--strength must be a number, 0 or more: 0.5 is halfway")
    path, folder = Path(source).expanduser(), Path(output).expanduser().resolve()

    from lit_reason.analysis.folders import judged_strength
    from lit_reason.compression.folder import STATE_FILE, Folder

    checkpoint = RunFolder(path).checkpoint("last") if path.is_dir() else path
    is_compressed = (path / STATE_FILE).is_file()
    judged = judged_strength(path) if is_compressed else None
    if is_compressed:
        checkpoint = Folder(path).checkpoint
        strength = judged if strength is None else strength
    require(
        checkpoint.is_file(), f"there is no checkpoint at {checkpoint}: give a run folder of `fit`, or a .ckpt file"
    )
    require(
        output and (not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))),
        f"{folder} already exists, and is never overwritten: choose another --output",
    )
    require(folder != Path.cwd(), "an export takes the place of its folder, and you are in it: choose another --output")

    import transformers

    from lit_reason.exporting.exporter import SERVED_TYPE, export_model
    from lit_reason.exporting.serving import serving_text
    from lit_reason.exporting.trained import read_trained

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    trained = read_trained(checkpoint, base, Trust(trust_code), 1.0 if strength is None else strength)
    stored_type = dtype or ("float32" if adapter else SERVED_TYPE)
    fidelity = export_model(trained, folder, adapter=adapter, dtype=stored_type, tolerance=tolerance)
    kind = "an adapter" if adapter else "a merged model"
    dialled = "" if trained.strength == 1 else f" at strength {trained.strength:g}"
    saved = printable(f"Saved step {trained.step}{dialled} as {kind} in {output}")
    if is_compressed and judged is None:
        saved += "\nwarning: validation accepted no checkpoint of this run, so this is its last one."
    serving = serving_text(trained, Path(output).expanduser(), path, adapter=adapter, judged=judged is not None)
    return Exported(folder, "\n".join([*fidelity.lines(), saved, "", serving]))
