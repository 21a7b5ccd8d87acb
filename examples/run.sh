#!/bin/sh
# Installs nanwatch into .venv, with the Paddle wheel that suits this machine, and runs examples/digits.py.
set -eu
cd "$(dirname "$0")/.."
wheel=cpu
if nvidia-smi -L >/dev/null 2>&1; then wheel=gpu; fi
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/pip install -q ".[$wheel,examples]"
exec .venv/bin/python examples/digits.py
