"""The two shell commands of the README, with stand-ins for the programs that they call."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("script", "extra", "call"),
    [
        ("quickstart.sh", "", "lit-reason compress --config quickstart --output=runs/quickstart-2821126228 --flag=1"),
        ("test.sh", "[dev]", "pytest --numprocesses=2 --dist=loadfile --flag=1"),
    ],
)
def test_arguments_go_to_the_command_and_not_to_the_install(script, extra, call, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs, calls = tmp_path / ".venv" / "bin", tmp_path / "calls"
    programs.mkdir(parents=True)
    for name in ("pip", "lit-reason", "ruff", "mypy", "pytest"):
        (programs / name).write_text(f'#!/bin/sh\necho "{name} $*" >> "{calls}"\n')
        (programs / name).chmod(0o755)
    subprocess.run([tmp_path / "scripts" / script, "--flag=1"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    install, *later = calls.read_text().splitlines()
    assert install.endswith(f"--editable {tmp_path}{extra}")
    assert call in later
