#!/usr/bin/env bash
# Set up .venv if needed, then run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --editable '.[test]'
PATH="$PWD/.venv/bin:$PATH" exec python -m pytest -q -n auto "$@"
