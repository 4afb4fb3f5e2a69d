# @package _global_
algorithm:
  name: orarl
  oracle: true
  estimator: orarl
  stages: [advantage, selection, correction, maxent]
maxent:
  enabled: true
