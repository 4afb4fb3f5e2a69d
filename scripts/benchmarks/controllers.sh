#!/usr/bin/env bash
# examples/xquad.yaml with an entropy target and a KL target. Needs ORARL_DATA, and a new folder as its argument.
set -euo pipefail
root=$(dirname "$0")/../..
"$root/scripts/quickstart.sh" --config-dir "$root/examples" --config-name xquad trainer.output_dir="$1" \
  data.val_files=null data.val_share=0 maxent.target_entropy=0.8 maxent.tau_lr=1 maxent.tau_min=0.05 \
  reference.kl_loss_coef=0.02 reference.kl_target=0.05 reference.kl_horizon=1 reference.kl_ctl_step_size=0.5
"$root/.venv/bin/python" - "$1/metrics.jsonl" <<'PYTHON'
import json, sys
keys = "step", "maxent/tau", "maxent/weight_entropy_norm", "actor/kl_coef", "actor/kl"
print(*keys)
for row in map(json.loads, open(sys.argv[1])):
    print(*(round(row[key], 3) for key in keys))
PYTHON
