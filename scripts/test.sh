#!/usr/bin/env bash
# Install, then run ruff, mypy and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" dev
cd "$root"
ruff check .
ruff format --check --quiet .
mypy
# The tests' models are too small to gain from threads, and spinning ones slow the tests that start several ranks.
OMP_NUM_THREADS=1 pytest --numprocesses=2 --dist=loadfile "$@"
