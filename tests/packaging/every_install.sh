#!/usr/bin/env bash
# The slow check before a release: every way to install the committed tree, each in a new
# environment outside the checkout, and the tests from one wheel under each supported torch.
#
#     tests/packaging/every_install.sh [installs] [torches] [pythons]
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
parts=${*:-installs torches pythons}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export MPLBACKEND=Agg OMP_WAIT_POLICY=passive

git clone --quiet "$root" "$work/clone"
"$root/.venv/bin/python" -m build --outdir "$work/dist" "$work/clone" >/dev/null
cd "$work"
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' clone/README.md >first.py
rm -r clone/src # so that the tests can only import what is installed
wheel=$(echo "$work"/dist/*.whl)

# Arguments: a Python, then what pip is to install.
first_example() {
  rm -rf env activations.png
  "$1" -m venv env
  env/bin/pip install --quiet "${@:2}"
  env/bin/python first.py >/dev/null
  test -s activations.png
  echo "ok: $* | $(env/bin/layerscope info | grep -E '^(torch|python|cuda_)' | xargs)"
}

if [[ $parts == *installs* ]]; then
  for source in "$wheel" dist/*.tar.gz "git+file://$root"; do
    first_example python3 torch==2.13.0 "$source"
  done
  env/bin/layerscope selftest
fi
if [[ $parts == *torches* ]]; then
  for version in ${TORCHES:-2.11.0 2.13.0 2.14.1}; do
    first_example python3 "torch==$version" "$wheel[test]"
    (cd clone && ../env/bin/pytest --quiet -m "not gpu" --numprocesses 2 --dist loadfile tests --ignore tests/native)
  done
fi
if [[ $parts == *pythons* ]]; then
  for python in ${PYTHONS:-python3.10 python3.13}; do
    first_example "$python" dist/*.tar.gz
  done
fi
