# "Name an odd number between 310 and 325." Only a tenth of the records have a response to imitate, so RL adds to SFT.
#   orarl train examples/between.yaml
data:
  train_files: examples/between.jsonl
reward:
  function: examples/between.py:is_right
rollout:
  max_new_tokens: 6
trainer:
  minutes: 3
