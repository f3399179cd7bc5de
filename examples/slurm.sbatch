#!/bin/bash
# A search on one node's GPUs. Untried on a real Slurm: see docs/clusters.md.
#SBATCH --job-name=cas
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=04:00:00
# Two minutes before the limit, the search saves itself and stops. Submit this again to go on.
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
set -euo pipefail

: "${CAS_HOME:?Set it to a folder that outlives the job}"
: "${CAS_STORAGE:?Set it to PostgreSQL: SQLite cannot live on a network file system}"
study=${1:-ptb-large}

# With exec, the signal for the batch shell reaches CAS.
if cas status "$study" --json 2> /dev/null | grep -q '"protocol": *{'; then
  exec cas resume "$study"
fi
exec cas search --study "$study" --base bert-large --data ptb --budget 0.5gpu-days
