#!/usr/bin/env bash
# The whole GPU check, with no network: build, CUDA tests, benchmarks and compute-sanitizer.
# Needs 40 GB of GPU memory, nvcc, compute-sanitizer, and a Python with steerx's dependencies, pybind11, ninja,
# peft, pytest and hypothesis. A failing stage does not stop the others, but makes the exit status 1.
#
# PYTHON names the interpreter, OUT the folder for logs, and TIME_LIMIT the seconds for all stages together.
# DRY_RUN=1 needs no GPU: it collects the tests, and runs the benchmarks on the CPU at a tiny size.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

python=${PYTHON:-python}
out=${OUT:-build/gpu_check}
time_limit=${TIME_LIMIT:-465}
mkdir -p "$out" || exit
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

summary=()
status=0

# stage NAME SECONDS COMMAND...: runs the command for at most SECONDS, and no longer than the time left.
stage() {
  local name=$1 seconds=$2 start=$SECONDS left=$((time_limit - SECONDS)) result=passed
  shift 2
  echo "== $name"
  if ((left <= 0)); then
    result="FAILED: no time left"
  else
    timeout --kill-after=5 "$((seconds < left ? seconds : left))" "$@" 2>&1 | tee "$out/$name.log"
    case ${PIPESTATUS[0]} in
      0) ;;
      124 | 137) result="FAILED: out of time" ;;
      *) result=FAILED ;;
    esac
  fi
  [[ $result == passed ]] || status=1
  summary+=("$(printf '%-12s %4d s  %s' "$name" "$((SECONDS - start))" "$result")")
}

finish() {
  printf '%s\n' "== summary; the logs and figures.md are in $out" "${summary[@]}"
  exit $status
}

pytest=("$python" -m pytest -q -m cuda --tb=short)

# sanitize TOOL TESTS. Without torch's caching allocator, an overrun leaves its allocation and is seen.
sanitize() {
  stage "$1" 60 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no --kernel-name kns=steerx \
    "${pytest[@]}" tests/ops/test_cuda_edges.py tests/ops/test_sae.py -k "$2"
}

# Only these are collected, since the others need packages that this machine may lack.
mapfile -t with_cuda < <(grep -rl --include="test_*.py" --exclude-dir=ops -e mark.cuda -e helpers.graph tests)
figures=("$python" -m benchmarks.gpu --out "$out/figures.md")

if [[ ${DRY_RUN:-} ]]; then
  stage tests 200 "${pytest[@]}" -q --collect-only tests/ops "${with_cuda[@]}"
  stage figures 260 "${figures[@]}" --device cpu --tiny
  finish
fi

stage build 110 env STEERX_CUDA=1 "$python" setup.py -q build_ext --inplace
# Without this stage, a machine whose GPU is unusable would pass by skipping every test.
stage device 30 "$python" -c '
import torch, steerx.ops
steerx.ops.select_candidates(torch.ones(1, 9, device="cuda"))  # tries the kernels
info = steerx.ops.build_info()
print(info)
assert info["in_use"].get("cuda:0") == "cuda", "the CUDA kernels are not in use"
print(torch.cuda.get_device_name(), "with torch", torch.__version__)'
stage tests 130 "${pytest[@]}" tests/ops "${with_cuda[@]}"
stage figures 150 "${figures[@]}"
sanitize memcheck "not (offsets or opcheck or graph)"
sanitize racecheck "most_keys or around_k or than_threads or probes or dropped or decode_large"
finish
