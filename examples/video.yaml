# Questions about short generated clips, on a laptop. Needs the video extra.
#   orarl train examples/video.yaml
defaults:
  - config
  - override algorithm: orarl
  - _self_

model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  train_files: generated:shapes
  val_files: generated:shapes
media:
  max_frames: 4
rollout:
  max_new_tokens: 4
actor:
  lr: 2e-5
trainer:
  steps: 18
