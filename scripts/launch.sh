#!/usr/bin/env bash
# One node, a worker on each GPU, logs in logs/. The arguments are those of `d3gen generate`:
#   scripts/launch.sh configs/llada2-mini.yaml --out runs/x
# With none it runs that config into runs/llada2-mini. The same command again resumes.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
(($#)) || set -- "$root/configs/llada2-mini.yaml" --out "$root/runs/llada2-mini"

# exec, so that a scheduler's signals reach d3gen and not this shell.
exec "$PYTHON" -m d3gen generate ${log_flags[@]+"${log_flags[@]}"} "$@"
