#!/usr/bin/env bash
# prepare_instance.sh v1 CATEGORY ONNX VNNLIB
# No instance needs preparing. The demo only brings the libraries into the disk cache.
set -euo pipefail
[[ $# -eq 4 && $1 == v1 ]] || { echo "usage: $0 v1 CATEGORY ONNX VNNLIB" >&2; exit 2; }

"${TIGHTMAX:-$(dirname "$0")/../.venv/bin/tightmax}" demo >/dev/null
