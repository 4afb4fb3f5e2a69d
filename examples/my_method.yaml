# Uses the three parts in my_method.py. Paths are relative to where the command runs.
defaults:
  - config
  - override algorithm: grpo
  - _self_

algorithm:
  name: my_method
  estimator: examples/my_method.py:leave_one_out
  stages: [advantage, "examples/my_method.py:drop_weak_rows"]
  stage_args:
    drop_weak_rows: {threshold: 0.02}
  loss: examples/my_method.py:weighted_reinforce
