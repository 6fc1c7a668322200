import pytest

from lit_reason.errors import UserError
from lit_reason.storage.metrics_file import MetricsFile
from lit_reason.storage.run_folder import RunFolder


def test_a_resume_keeps_earlier_rows_and_doubles_none(tmp_path):
    run = RunFolder(tmp_path)
    run.metrics.write_bytes(b"\xef\xbb\xbfstep,b\r\n1,0.5\r\n2,0.25\r\n3,9\r\n")
    metrics = MetricsFile(run)
    metrics.keep_until(2)
    metrics.log_metrics({"a": 7}, step=2)
    metrics.log_metrics({"b": 1e-7}, step=3)
    metrics.save()
    assert run.metrics.read_text() == "step,a,b\n1,,0.5\n2,7,0.25\n3,,1e-07\n"


@pytest.mark.parametrize("text", ["step;b\n1;2\n", "step,b\nx,2\n", "step,b\n1,2,3\n"])
def test_a_damaged_file_is_refused_and_kept(tmp_path, text):
    run = RunFolder(tmp_path)
    run.metrics.write_text(text)
    with pytest.raises(UserError, match=r"metrics\.csv is damaged"):
        MetricsFile(run).keep_until(1)
    assert run.metrics.read_text() == text
