import subprocess
import sys

import pytest

from lit_reason.cli import help, main


def test_the_first_help_is_short_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lit_reason", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data.train" in done.stdout
    assert len(done.stdout.splitlines()) < 30
    assert "torch" not in done.stderr


@pytest.mark.parametrize("command", ["fit", "check", "scale", "baselines", "compress"])
def test_each_flag_of_it_is_among_all_the_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help=all"])
    everything = capsys.readouterr().out
    assert "--pass_ratio.decay" in everything
    assert all(flag in everything for flag, commands, _ in help.FLAGS if command in commands.split())
