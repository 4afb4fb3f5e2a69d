#!/bin/bash
# examples/paper_9b.yaml on one node of 8 GPUs. Not run at this size. In the checkout, with the environment active:
#   orarl fetch model.path=Qwen/Qwen3.5-9B
#   sbatch examples/slurm/paper_9b.sbatch data.train_files=... trainer.output_dir=...
#SBATCH --job-name=orarl-9b
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

exec "${PYTHON:-python}" -m orarl.slurm --config-dir examples --config-name paper_9b "$@"
