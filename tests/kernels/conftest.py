import pytest
import torch

from lit_reason.kernels import library


@pytest.fixture(params=[("AVX2", 1), ("AVX2", 3), ("AVX2", 8), ("AVX512", 2)], ids="{0[0]}-{0[1]}".format)
def each_build(request, monkeypatch):
    """Both widths of vector, and teams of threads that share the work evenly, unevenly or not at all."""
    capability, threads = request.param
    if not library.is_supported() or capability > torch.backends.cpu.get_cpu_capability():
        pytest.skip(f"this needs Linux and {capability}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    forget_library()
    yield
    torch.set_num_threads(before)
    forget_library()


@pytest.fixture
def nothing_built(tmp_path, monkeypatch):
    """The folder of an empty cache."""
    if not library.is_supported():
        pytest.skip("the kernels are for Linux on x86")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    forget_library()
    yield tmp_path / "a cache" / "lit-reason"
    forget_library()


def forget_library():
    for function in (library.is_available, library.loaded, library.kernel):
        function.cache_clear()
