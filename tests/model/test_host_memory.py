import sys
from unittest import mock

import pytest
import torch

from lit_reason.model import host_memory


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere nothing is paged out")
def test_only_mapped_weights_are_paged_out_and_they_keep_their_values(tmp_path):
    path, values = tmp_path / "a file of weights", torch.arange(5000.0)
    values.numpy().tofile(path)
    mapped = torch.from_file(str(path), size=5000)[3:]
    mapped[0] = values[3] = -1  # as DDP's broadcast writes to them
    host_memory.page_out([mapped, values])
    assert torch.equal(mapped, values[3:])
    with mock.patch.object(host_memory.ctypes, "CDLL") as library:
        host_memory.page_out([mapped, values])
    (start, length, _), *others = (call.args for call in library().madvise.call_args_list)
    assert (start.value, length.value, others) == (mapped.data_ptr() - 3 * 4, 5000 * 4, [])
