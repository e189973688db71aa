#!/usr/bin/env bash
# One node of a job on several. Run it on each, with --out on a disk that they share:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/node.sh configs/llada2-mini.yaml --out /shared/x
# Optional: MASTER_PORT (29500), WORKERS on this node (as d3gen generate would start: GPUs / tensor_parallel),
# MAX_RESTARTS (3), LOG_DIR, PYTHON (the activated environment's, else .venv's).
# torchrun's store has no authentication and listens on every interface: use a network you trust.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
: "${NNODES:=${SLURM_JOB_NUM_NODES:?set NNODES to the number of nodes}}"
: "${NODE_RANK:=${SLURM_NODEID:?set NODE_RANK, counting from 0}}"
: "${MASTER_ADDR:?set MASTER_ADDR to the address of node 0}"
[[ -n ${WORKERS:-} ]] || WORKERS=$("$PYTHON" -m d3gen generate --print-workers "$@")

# SIGUSR1 kills torchrun unless it is one of the signals to forward.
exec "$PYTHON" -m torch.distributed.run \
    --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$WORKERS" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
    --max-restarts "${MAX_RESTARTS:-3}" --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m -- d3gen generate ${log_flags[@]+"${log_flags[@]}"} "$@"
