import functools
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Runs leave receipts for their configs, which must not go to the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def compile_only_where_asked():
    """On a GPU, compiling every tiny model would take hours."""
    if os.environ.get("LIT_REASON_TEST_DEVICE") == "cuda":
        from lit_reason.kernels.compiler import BY_DEFAULT

        BY_DEFAULT["cuda"] = False


@pytest.fixture
def graphs(monkeypatch):
    """Collects the graphs that are compiled. A CPU runs them op by op, unless LIT_REASON_TEST_INDUCTOR is set."""
    import torch

    from lit_reason.kernels.compiler import compiled
    from tests.devices import DEVICE

    seen = []

    def backend(graph, inputs, options):
        seen.append(graph)
        if DEVICE == "cuda" or os.environ.get("LIT_REASON_TEST_INDUCTOR"):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs, config_patches=options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    compiled.cache_clear()
    yield seen
    compiled.cache_clear()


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
