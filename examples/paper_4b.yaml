# The OraRL paper's settings for Qwen3.5-4B, on 8 GPUs. Not run at this size: CI composes it, and trains a tiny model.
# The paper starts from an SFT checkpoint; name yours in model.path.
#   sbatch examples/slurm/paper_4b.sbatch data.train_files=data/train.jsonl trainer.output_dir=runs/paper_4b
defaults:
  - config
  - override algorithm: orarl
  - override rollout: vllm
  - override workers: ray
  - _self_

model:
  path: Qwen/Qwen3.5-4B
  dtype: bfloat16
data:
  train_files: ???
  prompts_per_step: 64
  group_by_task: true
  max_prompt_tokens: 16384
rollout:
  n: 8
  top_p: 0.85
  max_new_tokens: 4096
maxent:
  enabled: false
actor:
  lr: 2e-6
trainer:  # one epoch
  save_every: 50
  keep_last: 3
