#!/usr/bin/env bash
# Runs the ops' tests with the C++, and the emulated CUDA kernels, under AddressSanitizer and
# UndefinedBehaviorSanitizer. Needs GCC on Linux. Arguments go to pytest.
# With "fuzz" as the first argument it runs scripts/fuzz.py instead, on the other arguments.
set -euo pipefail
cd "$(dirname "$0")/.."

# A copy, so that the checkout keeps its own extension. ninja rebuilds only what has changed.
work=build/sanitize
mkdir -p "$work"
rm -rf "$work"/{csrc,scripts,steerx,tests}
cp -Rp csrc scripts steerx tests setup.py pyproject.toml README.md LICENSE "$work"
cd "$work"

sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
export CXX=g++ CXXFLAGS="-Og -g1 $sanitizers" LDFLAGS="$sanitizers" STEERX_EMULATOR_FLAGS="-g1 $sanitizers"
STEERX_CUDA=0 python setup.py -q build_ext --inplace

# ASan must load before Python, with the C++ runtime whose exceptions it intercepts. The compilers that the
# tests start do without it. Python and torch never free some memory, so leaks are not reported.
sanitized() {
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 UBSAN_OPTIONS=print_stacktrace=1 python "$@"
}

if [ "${1:-}" = fuzz ]; then
  sanitized scripts/fuzz.py "${@:2}"
else
  sanitized -c 'import os, sys, pytest; del os.environ["LD_PRELOAD"]; sys.exit(pytest.main())' \
    tests/ops -q --capture=sys -m "not cuda" \
    -k "not (pytorch or opcheck or compile or transformers or cuda_runtime or test_setup or after_the_main_thread)" "$@"
fi
