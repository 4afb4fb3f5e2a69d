# @package _global_
algorithm:
  name: luffy
  oracle: true
  scale_rewards: false
  loss: luffy
rollout:
  n: 7
entropy:
  loss_coef: 0.012  # the paper's 0.001 per nat: ours is divided by log(vocabulary), which is 11.9 for Qwen
