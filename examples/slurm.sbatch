#!/bin/bash
#SBATCH --job-name=shardplan
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00

# Usage: sbatch examples/slurm.sbatch plans/llama3-8b-64xh100.json -- train.py --epochs 1
#
# --nodes and --gpus-per-node must be the plan's. Slurm starts one task on each node, and that
# task starts the node's ranks. The node's number, the address and the port come from Slurm.
set -euo pipefail

exec srun --kill-on-bad-exit=1 shardplan apply "$@"
