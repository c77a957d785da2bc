#!/usr/bin/env bash
# install_tool.sh v1
# Installs tightmax into this checkout's .venv. Needs make and python3, and finds or fetches 3.14.
set -euo pipefail
[[ $# -eq 1 && $1 == v1 ]] || { echo "usage: $0 v1" >&2; exit 2; }

cd "$(dirname "$0")/.."
make .venv/.installed
.venv/bin/tightmax --version
