#!/usr/bin/env bash
# Installs the last commit with pip, under build isolation, and uses it from outside the checkout.
#
#   scripts/check_install.sh                      every case
#   scripts/check_install.sh wheel:cuda extras    some of {wheel,sdist,git}:{cuda,cpu,none} and extras
#
# "cuda" builds with no toolkit in sight, "cpu" sets STEERX_CUDA=0, and "none" has no C++ compiler.
# Each case gets a new virtual environment and runs the demo in it. Only torch is shared, to save time.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap '[ $? = 0 ] || tail -n 40 "$work/log"; rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH CUDA_HOME STEERX_CUDA

# Hides a toolkit on PATH. Should the build still find one, the check of its log fails.
mkdir hidden && ln -s "$(type -P false)" hidden/nvcc
PATH=$work/hidden:$PATH

git init -q source
git -C source fetch -q --update-shallow "$repo" HEAD
git -C source checkout -q -b main FETCH_HEAD

site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
install() { python -m pip --python "$1/bin/python" install -v --no-compile "$2" >> log 2>&1; }

python -m venv --without-pip shared
install shared "torch==$(python -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')"

environment() {
  python -m venv --without-pip "$1"
  site "$work/shared" > "$(site "$1")/shared.pth"
}

cat > check.py <<'PYTHON'
import sys
from importlib import metadata, resources

import torch

import steerx

info = steerx.build_info()
assert steerx.__file__.startswith(sys.prefix), steerx.__file__
assert (info["in_use"]["cpu"] == "pytorch") == (sys.argv[1] == "none"), info
gpus = [name for name in info["built"] if name.startswith("sm_")]
assert gpus == (["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"] if sys.argv[1] == "cuda" else []), info
assert resources.files(steerx).joinpath("py.typed").is_file()
assert any(file.name == "LICENSE" for file in metadata.files("steerx"))
assert all(getattr(steerx, name) for name in steerx.__all__)
scores = torch.randperm(50_000).float()[None]
assert torch.equal(steerx.ops.select_candidates(scores, top_k=20).ids, scores.topk(20).indices)
PYTHON

# Prints what to hand to pip.
package() {
  case $1 in
    wheel) python -m pip wheel -v --no-deps --no-cache-dir -w "$2" ./source >> log 2>&1 && echo "$2"/*.whl ;;
    sdist) python -m build --sdist -o "$2" source > /dev/null && echo "$2"/*.tar.gz ;;
    git) echo "git+file://$work/source" ;;
    *) echo "unknown kind of package: $1" >&2 && return 2 ;;
  esac
}

check_extras() {
  local wheel extra
  wheel=$(STEERX_CUDA=0 package wheel "$work/extras")
  for extra in gguf:gguf plot:matplotlib test:pytest bench:pytest_benchmark; do
    environment "${extra%:*}"
    install "${extra%:*}" "$wheel[${extra%:*}]"
    "${extra%:*}/bin/python" -c "import ${extra#*:}; from steerx import SASA"
    echo "ok: extra ${extra%:*}"
  done
}

[ $# -gt 0 ] || set -- {wheel,sdist,git}:{cuda,cpu} wheel:none extras
for name in "$@"; do
  git -C source clean -qfdx
  if [ "$name" = extras ]; then
    check_extras
    continue
  fi
  kind=${name%:*} compiler=${name#*:} venv=$work/${name/:/-}
  case $compiler in
    cuda) setting=STEERX_CUDA= ;;
    cpu) setting=STEERX_CUDA=0 ;;
    none) setting=CXX=no-such-compiler ;;
    *) echo "a case ends in :cuda, :cpu or :none, got $name" >&2 && exit 2 ;;
  esac
  environment "$venv"
  : > log
  (
    export "${setting?}"
    target=$(package "$kind" "$venv/dist")
    PIP_NO_CACHE_DIR=1 install "$venv" "$target"
  )
  [ "$compiler" != cuda ] || grep 'steerx: building with' log | tail -n 1 | grep -q nvidia/cu13/bin/nvcc
  "$venv/bin/python" check.py "$compiler"
  "$venv/bin/steerx" info
  "$venv/bin/steerx" demo --tokens 6
  echo "ok: $name"
done
