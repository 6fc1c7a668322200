#!/usr/bin/env bash
# Check lit-reason on a GPU machine that has no network and no pretrained weights.
#
#     scripts/gpu_check.sh [correctness | speed | job] [--wheels FOLDER] [--toy]
#
#     correctness   the numerical tests, parity, the automatic rate in bf16, and `fit` and `validate` under NCCL
#     speed         the memory of learning a 32k rollout, and the time of a decode step
#     job           `compress`, interrupted once, on a model that is taught here to give long replies
#
# With none of them, all three run in turn. Each stands alone, is planned for one H100, and ends within 10 minutes.
# Its log goes to $OUT (default runs/gpu-check). --toy checks these scripts on a CPU, and only collects the tests.
#
# The machine needs torch, triton, transformers, peft, lightning, httpx, matplotlib, psutil, pyarrow, sympy, pytest and
# pytest-xdist. The rest can travel as wheels. Make the folder where there is a network, and name it in --wheels:
#
#     python3 -m pip download --no-deps --only-binary=:all: --python-version 3.12 -d .whl \
#         --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -c constraints.txt \
#         annotated-types antlr4-python3-runtime chardet docstring-parser jsonargparse latex2sympy2-extended \
#         math-verify pydantic pydantic-core tenacity typeshed-client typing-extensions typing-inspection
set -euo pipefail

python=${PYTHON:-python3}
commands=(correctness speed job)
wheels=""
toy=""
while (($#)); do
    case $1 in
    correctness | speed | job) commands=("$1") ;;
    --toy) toy=yes ;;
    --wheels) wheels=${2:?--wheels needs a folder} && shift ;;
    *) echo "usage: $0 [correctness | speed | job] [--wheels FOLDER] [--toy]" >&2 && exit 2 ;;
    esac
    shift
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if [[ $wheels ]]; then
    "$python" -m pip install -q --no-index --no-deps --no-compile --target "$scratch/site" "$wheels"/*.whl
fi

cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu-check}
mkdir -p "$out"
export PYTHONPATH=$PWD:$PWD/scripts${wheels:+:$scratch/site}${PYTHONPATH:+:$PYTHONPATH}
export TMPDIR=$scratch XDG_STATE_HOME=$scratch/state PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the machine's other plugins are not wanted

if [[ $toy ]]; then
    export CUDA_VISIBLE_DEVICES=""
else
    "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no CUDA GPU: add --toy")'
    gpus=${CUDA_VISIBLE_DEVICES:-0}
    export LIT_REASON_TEST_DEVICE=cuda CUDA_VISIBLE_DEVICES=${gpus%%,*}
fi
if ! "$python" -c 'import chardet, docstring_parser, jsonargparse, latex2sympy2_extended, pydantic, tenacity'; then
    echo "error: a package is missing: add --wheels, as the top of $0 describes" >&2
    exit 2
fi

# A part must end by the given second of its command, so it gets the time that those before it left over.
# One that fails does not stop the others, as time on the machine may be short.
failed=()
part() {
    local name=$1 left=$(($2 - SECONDS)) result=passed
    shift 2
    if ! timeout --kill-after=10 $((left > 0 ? left : 1)) "$python" "$@" 2>&1 | tee -a "$log"; then
        result="FAILED or out of time"
        failed+=("$name")
    fi
    echo "$name: $result, at $SECONDS s" | tee -a "$log"
}

check() {
    part "$1" "$2" -m gpu_checking "$1" ${toy:+--toy}
}

correctness() {
    check nccl 120
    check rate 220
    check parity 350
    OMP_NUM_THREADS=2 part tests 570 -m pytest -qq -p xdist.plugin -n 8 ${toy:+--collect-only} \
        tests/kernels/test_paged.py tests/model/test_{attention,compiled,logprobs,lora}.py \
        tests/sampling/test_{builtin,drawing,engine,served_families}.py
}

speed() {
    check memory 180
    check decoding 570
}

job() {
    check job 570
}

for command in "${commands[@]}"; do
    log=$out/$command${toy:+-toy}.log
    : >"$log"
    "$command"
    echo $'\nIn short:'
    grep -E '^(#|\||passed|FAILED|[a-z]+: (passed|FAILED))' "$log"
    SECONDS=0
done

if ((${#failed[@]})); then
    echo "FAILED or out of time: ${failed[*]}. The logs are in $out."
    exit 1
fi
echo "All passed. The logs are in $out."
