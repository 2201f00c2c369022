#!/usr/bin/env bash
# Installs the last commit with pip, under build isolation, and uses it from outside the checkout.
#
#   scripts/check_install.sh                      every case
#   scripts/check_install.sh wheel:nvcc extras    some of {wheel,sdist,git}:{nvcc,cpu} and extras
#
# Each case gets a new virtual environment and runs the demo in it. Only torch is shared, to save time.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git init -q source
git -C source fetch -q --update-shallow "$repo" HEAD
git -C source checkout -q -b main FETCH_HEAD

site() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
install() { python -m pip --python "$1/bin/python" install -q --no-compile "$2"; }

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
assert info["in_use"]["cpu"] != "pytorch", info
assert ("cuda" in info["built"]) == (sys.argv[1] == "nvcc"), info
assert resources.files(steerx).joinpath("py.typed").is_file()
assert any(file.name == "LICENSE" for file in metadata.files("steerx"))
assert all(getattr(steerx, name) for name in steerx.__all__)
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

[ $# -gt 0 ] || set -- {wheel,sdist,git}:{nvcc,cpu} extras
for name in "$@"; do
  git -C source clean -qfdx
  if [ "$name" = extras ]; then
    check_extras
    continue
  fi
  kind=${name%:*} compiler=${name#*:} venv=$work/${name/:/-}
  case $compiler in
    nvcc) unset STEERX_CUDA ;;
    cpu) export STEERX_CUDA=0 ;;
    *) echo "a case ends in :nvcc or :cpu, got $name" >&2 && exit 2 ;;
  esac
  environment "$venv"
  target=$(package "$kind" "$venv/dist")
  PIP_NO_CACHE_DIR=1 install "$venv" "$target"
  "$venv/bin/python" check.py "$compiler"
  "$venv/bin/steerx" demo --tokens 6
  echo "ok: $name"
done
