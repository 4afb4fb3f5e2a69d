# Eight recorded games, and four records that start a new one each time. Run it from the checkout.
algorithm: auto
env:
  factory: examples/maze.py:Maze
data:
  train_files: examples/maze.jsonl
  val_files: generated:episodes:64
rollout:
  max_new_tokens: 128
tools:
  max_turns: 2
  max_turn_tokens: 48
trainer:
  steps: 32
