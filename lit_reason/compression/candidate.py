"""The export of a `compress`. It is made first and then judged, so the verdict is about the weights that are served."""

import shutil
from dataclasses import asdict
from pathlib import Path

from lit_reason.analysis.comparison import Comparison
from lit_reason.analysis.verdict import Outcome
from lit_reason.compression.folder import Folder, State
from lit_reason.errors import UserError
from lit_reason.exporting.exporter import SERVED_TYPE, TOLERANCE, export_model
from lit_reason.exporting.fidelity import Fidelity
from lit_reason.exporting.model_card import model_card
from lit_reason.exporting.trained import read_trained
from lit_reason.model.saving import naming_write_errors
from lit_reason.model.source import read_source, weights_fingerprint
from lit_reason.storage.evaluation import read_settings
from lit_reason.storage.files import replace_file
from lit_reason.storage.ownership import remove_files
from lit_reason.storage.run_folder import evaluation_files


def is_handed_over(folder: Folder, state: State) -> bool:
    return "model" in state.claimed and folder.model.is_dir() and not folder.candidate.is_dir()


def export_candidate(folder: Folder, state: State, checkpoint: Path, strength: float) -> None:
    wanted = f"{checkpoint.name} at {strength:g}"
    if state.exported == wanted and folder.candidate.is_dir():
        return
    state.exported = None
    folder.write(state)
    shutil.rmtree(folder.candidate, ignore_errors=True)
    try:
        trained = read_trained(checkpoint, None, folder.trust, strength)
        fidelity = export_model(trained, folder.candidate, adapter=False, dtype=SERVED_TYPE, tolerance=TOLERANCE)
    except UserError as error:
        raise UserError(
            f"training has ended, but its model cannot be exported ({error}): then run this again"
        ) from error
    state.fidelity = asdict(fidelity)
    state.exported = wanted
    folder.write(state)


def discard_other_weights(folder: Folder, evaluations: list[Path]) -> None:
    """Remove the evaluations that are not of the candidate, such as an earlier release's of the checkpoint."""
    weights = weights_fingerprint(read_source(str(folder.candidate)))
    for evaluation in evaluations:
        files = evaluation_files(evaluation)
        if files and read_settings(evaluation).made_by.get("weights") != weights:
            remove_files(files, folder.path)


def export_notes(state: State, judged: bool) -> list[str]:
    """`judged` is false where the device had room only for the adapter on its 4-bit base."""
    if not state.fidelity:  # a folder of format 1 has none
        return []
    what = "The trained model was judged as it is exported, in bfloat16."
    if not judged:
        what = (
            "The export does not fit this device, so the verdict is about the adapter on the 4-bit base, beside "
            "that base. Evaluate the export where you will serve it."
        )
    return [what, *Fidelity(**state.fidelity).warnings()]


def hand_over(folder: Folder, result: Comparison) -> bool:
    """Make the candidate the folder's model if the saving is shown, and else remove it. True if there is a model."""
    if result.verdict.outcome is not Outcome.SHOWN:
        shutil.rmtree(folder.candidate, ignore_errors=True)
        return False
    state = folder.read()
    if state and state.fidelity and folder.candidate.is_dir():
        trained = read_trained(folder.checkpoint, None, folder.trust, state.strength)
        replace_file(
            folder.candidate / "README.md", model_card(trained, Fidelity(**state.fidelity), False, SERVED_TYPE)
        )
        with naming_write_errors(folder.model, "move what is there away"):
            folder.candidate.rename(folder.model)  # it never replaces a folder that holds anything
    return True
