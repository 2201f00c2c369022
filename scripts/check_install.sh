#!/usr/bin/env bash
# Installs the last commit with pip, under build isolation, and uses it from outside the checkout.
#
#   scripts/check_install.sh                      every case
#   scripts/check_install.sh wheel:nvcc git:cpu   some of {wheel,sdist,git}:{nvcc,cpu}
#
# Each case gets a new virtual environment that borrows torch and transformers from the current one.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git init -q source
git -C source fetch -q --update-shallow "$repo" HEAD
git -C source checkout -q -b main FETCH_HEAD
borrowed=$(python -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])')

cat > check.py <<'PYTHON'
import sys

import torch

import steerx

info = steerx.build_info()
assert steerx.__file__.startswith(sys.prefix), steerx.__file__
assert info["in_use"]["cpu"] != "pytorch", info
assert ("cuda" in info["built"]) == (sys.argv[1] == "nvcc"), info
scores = torch.randperm(50_000).float()[None]
assert torch.equal(steerx.ops.select_candidates(scores, top_k=20).ids, scores.topk(20).indices)
PYTHON

# Prints what to hand to pip.
package() {
  case $1 in
    wheel) python -m pip wheel -q --no-deps --no-cache-dir -w "$2" ./source >&2 && echo "$2"/*.whl ;;
    sdist) python -m build --sdist -o "$2" source > /dev/null && echo "$2"/*.tar.gz ;;
    git) echo "git+file://$work/source" ;;
    *) echo "unknown kind of package: $1" >&2 && return 2 ;;
  esac
}

[ $# -gt 0 ] || set -- {wheel,sdist,git}:{nvcc,cpu}
for name in "$@"; do
  kind=${name%:*} compiler=${name#*:} venv=$work/${name/:/-}
  case $compiler in
    nvcc) unset STEERX_CUDA ;;
    cpu) export STEERX_CUDA=0 ;;
    *) echo "a case ends in :nvcc or :cpu, got $name" >&2 && exit 2 ;;
  esac
  git -C source clean -qfdx
  python -m venv --without-pip "$venv"
  echo "$borrowed" > "$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  target=$(package "$kind" "$venv/dist")
  python -m pip --python "$venv/bin/python" install -q --no-deps --no-cache-dir --ignore-installed "$target"
  "$venv/bin/python" check.py "$compiler"
  "$venv/bin/steerx" info
  echo "ok: $name"
done
