#!/usr/bin/env bash
# Install, teach a 135M model to spend fewer tokens, and end with a verdict and a report. Arguments go to `compress`.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "" # no extra; without this it would see our own arguments

# A folder belongs to one set of flags, and the same flags go on in it.
output=runs/quickstart${1:+-$(cksum <<<"$*" | cut -d ' ' -f 1)}
status=0
lit-reason compress --config quickstart --output="$output" "$@" || status=$?
[ $status = 3 ] || [ $status = 4 ] || exit $status # these are verdicts, not failures
