# @package _global_
algorithm:
  name: auto
  oracle: true
  collect: [media, rollout, answer_cut, oracle, reward, oracle_fallback, diversity, variance_filter, refill, reward_shaping]
trainer:
  sft_steps: auto
actor:
  lr_schedule: linear
