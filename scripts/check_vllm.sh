#!/usr/bin/env bash
# Compares steering on the official vLLM wheel with steering on transformers, on a CPU.
#
#   scripts/check_vllm.sh [pytest's arguments]
#
# vLLM gets an environment of its own, of about 3 GB. Set STEERX_VLLM_ENV to a folder to keep it there for
# the next run. The tests use this checkout, with its kernels if they are built.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=${STEERX_VLLM_ENV:-$work/venv}
tests=tests/serving/vllm

install() { "$venv/bin/pip" install -q --no-compile --no-warn-conflicts "$@"; }

if ! cat pyproject.toml $tests/requirements.txt $tests/shim/*.* | cmp -s - "$venv/installed"; then
  python3 -m venv "$venv"
  install -r $tests/requirements.txt
  # From copies, since a build leaves files beside its source. steerx is installed for its entry points.
  mkdir "$work/steerx" && cp -r pyproject.toml setup.py README.md LICENSE steerx "$work/steerx"
  cp -r $tests/shim "$work/shim"
  CXX=false STEERX_CUDA=0 install --no-build-isolation "$work/steerx" "$work/shim"
  install --no-deps "$(grep -o 'vllm==[0-9.]*' pyproject.toml)" xgrammar==0.2.9
  cat pyproject.toml $tests/requirements.txt $tests/shim/*.* > "$venv/installed"
fi

# The CPU platform, with vLLM's Triton kernels in Triton's interpreter.
export VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
export OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCHINDUCTOR_COMPILE_THREADS=1
# Nothing leaves the machine.
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
export VLLM_CACHE_ROOT=$work/cache VLLM_CONFIG_ROOT=$work/config PYTHONPATH=$PWD
unset PYTHONDONTWRITEBYTECODE VLLM_PLUGINS

"$venv/bin/python" -c 'import steerx_vllm_shim'  # without which the tests would be skipped
PATH=$venv/bin:$PATH "$venv/bin/python" -m pytest -q $tests "$@"
