#!/usr/bin/env bash
# From the repository's root:  sbatch --nodes 4 scripts/slurm.sbatch configs/llada2-mini.yaml --out runs/x
# Two minutes before its time limit the job stops cleanly and requeues itself; it then resumes.
#SBATCH --job-name=d3gen
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=logs/slurm-%j.log
set -uo pipefail

if ((SLURM_JOB_NUM_NODES == 1)); then
    launcher=scripts/launch.sh
else
    launcher=scripts/node.sh
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
fi
export LOG_DIR=${LOG_DIR:-logs/$SLURM_JOB_ID}

srun "$launcher" "$@" &
step=$!
out_of_time=0
trap 'out_of_time=1; kill -USR1 "$step"' USR1 # srun passes it to every node
wait "$step"
status=$?
if ((out_of_time)); then # the trap cut the wait short
    wait "$step"
    status=$?
    ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
