# @package _global_
algorithm:
  name: auto
trainer:
  sft_steps: auto
actor:
  lr_schedule: linear
