# Sourced by the other scripts: make .venv with the tested versions, and put it on PATH. $1 names an extra.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"
stamp="$venv/installed${1:+-$1}"
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)

if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "error: lit-reason needs Python 3.11 or later: set PYTHON to one" >&2; exit 2; }
  echo "Installing into $venv" >&2
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}"
  if [ "${1:-}" = dev ]; then
    # W&B's sweep planner asks for NumPy 1, but runs on 2.
    "$venv/bin/pip" install --quiet --constraint "$root/constraints.txt" --no-deps sweeps
  fi
  echo "$wanted" > "$stamp"
fi
export PATH="$venv/bin:$PATH"
