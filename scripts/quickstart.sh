#!/usr/bin/env bash
# Sets up .venv if needed, and trains. Arguments go to `python -m orarl.main`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install base --editable .
exec "$venv/bin/python" -m orarl.main "$@"
