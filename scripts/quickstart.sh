#!/usr/bin/env bash
# Sets up .venv if needed, with vLLM and the fused kernels where there is a GPU, and trains.
# Arguments go to `orarl train`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_for_training
exec "$venv/bin/python" -m orarl train "$@"
