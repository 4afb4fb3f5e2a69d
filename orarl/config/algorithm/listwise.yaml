# @package _global_
algorithm:
  name: listwise
  stages: [listwise]
  loss: listwise
maxent:
  enabled: true
