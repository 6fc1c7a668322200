import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Runs leave receipts for their configs, which must not go to the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of real benchmark files and responses, which is not part of the project."""
    folder = os.environ.get("LIT_REASON_TEST_DATA")
    if not folder:
        pytest.skip("LIT_REASON_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"))
