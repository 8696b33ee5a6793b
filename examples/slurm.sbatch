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
#
# A script that saves when it gets a signal can be warned before the time limit, as with
# `sbatch --signal=USR1@600`. After SIGTERM it has SHARDPLAN_GRACE seconds (300 by default), if
# Slurm waits that long. See docs/checkpoints.md.
set -euo pipefail

exec srun --kill-on-bad-exit=1 shardplan apply "$@"
