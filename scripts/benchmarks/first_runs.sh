#!/usr/bin/env bash
# The default run, the same with auto and GRPO, and the XQuAD run. Needs ORARL_DATA, and a new folder as its argument.
set -euo pipefail
root=$(dirname "$0")/../..
time "$root/scripts/quickstart.sh" trainer.output_dir="$1/default"
time "$root/scripts/quickstart.sh" trainer.output_dir="$1/default-auto" algorithm=auto
time "$root/scripts/quickstart.sh" trainer.output_dir="$1/default-grpo" algorithm=grpo
time "$root/scripts/quickstart.sh" --config-dir "$root/examples" --config-name xquad trainer.output_dir="$1/xquad"
