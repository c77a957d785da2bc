#!/usr/bin/env bash
# run_instance.sh v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT
# Writes sat (with its witness), unsat, timeout, unknown or error, and exits 0 for each of them.
set -euo pipefail
[[ $# -eq 6 && $1 == v1 ]] ||
  { echo "usage: $0 v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT" >&2; exit 2; }

"${TIGHTMAX:-$(dirname "$0")/../.venv/bin/tightmax}" verify \
  --network "$3" --results-file "$5" --timeout "$6" -- "$4" >/dev/null || echo error >"$5"
