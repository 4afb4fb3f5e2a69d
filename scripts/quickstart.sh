#!/usr/bin/env bash
# Sets up .venv if needed, with vLLM and the fused kernels where there is a GPU, and trains.
# Arguments go to `python -m orarl.main`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
package=.
if nvidia-smi --list-gpus >/dev/null 2>&1; then package='.[vllm,hybrid,quantize]'; fi
install base --editable "$package"
exec "$venv/bin/python" -m orarl.main "$@"
