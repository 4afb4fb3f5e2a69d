# Where the paper's settings for Qwen3.5-9B differ from paper_4b.yaml. Not run at this size either.
#   sbatch examples/slurm/paper_9b.sbatch data.train_files=data/train.jsonl trainer.output_dir=runs/paper_9b
defaults:
  - paper_4b
  - _self_

model:
  path: Qwen/Qwen3.5-9B
data:
  max_prompt_tokens: 24576
actor:
  lr: 1e-6
