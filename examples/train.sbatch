#!/bin/bash
# Trains on two nodes of 8 GPUs, and puts itself back in the queue until the run is finished:
#
#     sbatch examples/train.sbatch --config paper-7b
#
# Run `gpro-data download --model MODEL` first if the nodes have no network. All must see the workspace.
#SBATCH --job-name=gpro-data
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=12:00:00
# Warn this script 20 minutes before the limit: time enough to finish a step and save it.
#SBATCH --signal=B:USR1@1200
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

# One task a GPU and no launcher in between, so that the signal reaches the trainer itself.
srun --kill-on-bad-exit bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec gpro-data train "$@"' train "$@" &
step=$!
wait $step
status=$?
if [ -n "$out_of_time" ]; then
    wait $step || scontrol requeue "$SLURM_JOB_ID"  # The signal ended the first wait, not the step.
    status=0
fi
exit $status
