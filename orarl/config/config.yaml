defaults:
  - schema
  - algorithm: auto
  - rollout: auto
  - workers: auto
  - sampler: shuffle
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# The run folder is ours; Hydra writes nothing of its own.
hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${oc.env:ORARL_SWEEP_DIR,.}
    subdir: .
