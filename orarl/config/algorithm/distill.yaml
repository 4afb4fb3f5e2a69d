# @package _global_
algorithm:
  name: distill
  collect: [media, rollout, answer_cut, diversity]
  stages: []
  loss: distill
teacher:
  coef: 1.0
