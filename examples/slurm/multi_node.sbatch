#!/bin/bash
# One rank per GPU on several nodes, which share the environment, the model cache and the run folder.
# Activate the environment, then:
#   orarl fetch model.path=...
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 examples/slurm/multi_node.sbatch model.path=... trainer.output_dir=...
#SBATCH --job-name=orarl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one step and one save.
#SBATCH --signal=B:USR1@600

exec "${PYTHON:-python}" -m orarl.slurm "$@"
