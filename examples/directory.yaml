# An agent on the openai client, with generated questions. 24 of the 400 have a log of a good run.
#   orarl train examples/directory.yaml
env:
  agent: examples/directory.py:agent
  concurrency: 32
data:
  train_files: examples/directory.jsonl
rollout:
  max_new_tokens: 128
trainer:
  minutes: 3
