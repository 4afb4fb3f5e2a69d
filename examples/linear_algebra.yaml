# Chains of one to three tool calls, from easy to hard, on a laptop.
#   orarl train examples/linear_algebra.yaml
defaults:
  - config
  - override algorithm: orarl
  - override sampler: mixture
  - _self_

data:
  train_files: generated:linear_algebra
  val_files: generated:linear_algebra
  prompts_per_step: 6
rollout:
  n: 4  # selection keeps the oracle and one sample
  max_new_tokens: 384
tools:
  max_turns: 4
  max_turn_tokens: 84
sampler:
  mixture_min_prob_easiest: 0.5
actor:
  lr: 7e-5
  micro_batch_tokens: 4096
  keep_prefill_tokens: 4096
validation:
  batch_size: 78
trainer:
  steps: 20
