#!/usr/bin/env bash
# Install, teach a 135M model to spend fewer tokens, and end with a verdict and a report. Arguments go to `fit`.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "" # no extra; without this it would see our own arguments

# `fit` chooses the folder, as it never takes an earlier run's, and names it in its last line.
summary=$(lit-reason fit --config quickstart --output=runs/quickstart "$@")
echo "$summary"
run=${summary##*Saved in }
echo
lit-reason compare "$run" || [ $? -ge 3 ] # 3 and 4 are verdicts, not failures
lit-reason report "$run"
