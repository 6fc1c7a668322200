from contextlib import ExitStack

import pytest

from lit_reason.compression.folder import State, open_folder
from lit_reason.errors import UserError
from lit_reason.runs.opening import FolderChoice
from lit_reason.storage.files import DRAFT_SUFFIX

CONFIG = {"prompt": {"class_path": "mine.P"}, "data": {}}


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as locks:
        yield open_folder(str(tmp_path / "out"), State(CONFIG, {}), locks)


def test_training_starts_again_after_a_kill_in_its_first_save(opened):
    folder, state = opened
    folder.claim(state, "fit")
    folder.fit.mark("fit", finished=False)
    draft = folder.fit.checkpoint("last").with_suffix(f".ckpt{DRAFT_SUFFIX}")
    draft.parent.mkdir()
    draft.touch()

    folder.remove_results(state, "fit")
    run, kept_step = FolderChoice("fit", True, None, True, CONFIG).choose(folder.fit.path)
    run.release()
    assert (run.path, kept_step) == (folder.fit.path, -1)


def test_its_checkpoint_may_name_what_the_command_names_with_no_receipt(opened):
    trust = opened[0].trust
    trust.admit(CONFIG, "best.ckpt")
    trust.check_imports(CONFIG)
    with pytest.raises(UserError, match=r"theirs\.P"):
        trust.check_imports({"prompt": "theirs.P"})
