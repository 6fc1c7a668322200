#!/usr/bin/env bash
# On a GPU machine with no network, within 8 minutes: the sampler's and the log-probs' tests on CUDA in bf16, then the
# benchmark on a random model of Qwen2.5-1.5B's shape, beside TRL or else `generate` and `generate_batch`.
#
#     scripts/gpu_check.sh [--wheels FOLDER] [FLAGS OF scripts/benchmark.py]
#
# The machine needs torch, transformers, lightning, peft, accelerate, pandas, pyarrow, psutil, sympy, xxhash and pytest.
# Carry the rest as wheels. Make their folder where there is a network, for the GPU machine's Python:
#
#     python3 -m pip download --no-deps --only-binary=:all: --python-version 3.12 -d .whl \
#         --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
#         jsonargparse docstring-parser typeshed-client chardet openpyxl et-xmlfile \
#         math-verify latex2sympy2-extended antlr4-python3-runtime==4.13.2 trl datasets 'dill<0.4.2' 'multiprocess<0.70.20'
#
# Results go to $OUT (default runs/gpu-check). The run with --sampler.compile comes last and spends minutes compiling.
# If the time runs out, call again with the same $OUT, which adds only the missing runs, or with `--trainers compiled`.
# With no GPU, `LIT_REASON_TEST_DEVICE=cpu scripts/gpu_check.sh --toy` checks the script itself.
set -euo pipefail

python=${PYTHON:-python3}
test_seconds=120
all_seconds=465

if [[ ${1:-} == --wheels ]]; then
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    "$python" -m pip install -q --no-index --no-deps --no-compile --target "$site" "${2:?--wheels needs a folder}"/*.whl
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
    shift 2
fi

cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu-check}
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
export LIT_REASON_TEST_DEVICE=${LIT_REASON_TEST_DEVICE:-cuda}

if [[ $LIT_REASON_TEST_DEVICE == cuda ]]; then
    "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no CUDA GPU")'
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} # TRL refuses several GPUs in one process
fi

# A failed test does not stop the benchmark: the machine may not be lent again.
status=0
timeout "$test_seconds" "$python" -m pytest -q tests/sampling/test_{builtin,drawing}.py tests/model/test_{logprobs,lora,attention}.py 2>&1 |
    tee "$out/tests.log" || status=1
"$python" scripts/benchmark.py --workloads gpu --output "$out/benchmark.json" \
    --seconds $((all_seconds - SECONDS)) "$@" 2>&1 | tee "$out/benchmark.log" || status=1
exit $status
