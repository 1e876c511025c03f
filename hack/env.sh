# Sourced by the other scripts: makes .venv when it is missing or out of date, and puts it on PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "This needs python3 to be Python 3.11 or later." >&2
  exit 1
fi

wanted=$({ pwd; cat pyproject.toml constraints.txt; } | cksum)
if [[ ! -f .venv/made-from || $(<.venv/made-from) != "$wanted" ]]; then
  echo "Making the Python environment in .venv" >&2
  python3 -m venv --clear .venv
  .venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
  echo "$wanted" >.venv/made-from
fi
export PATH=$PWD/.venv/bin:$PATH
# The tests start hundreds of processes, and each would compile these anew where Python may not write its cache.
python -m compileall -qq operator || true
