# Extractive QA on English XQuAD. docs/performance.md says where the two files are from.
#   ORARL_DATA=/path/to/data orarl train examples/xquad.yaml
defaults:
  - config
  - override algorithm: orarl
  - _self_

data:
  train_files: ${oc.env:ORARL_DATA}/xquad/train.jsonl
  val_files: ${oc.env:ORARL_DATA}/xquad/val.jsonl
rollout:
  max_new_tokens: 16
actor:
  lr: 2e-5
trainer:
  steps: 20
