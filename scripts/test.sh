#!/usr/bin/env bash
# Sets up .venv with what tests and benchmarks need, and runs the tests on two cores.
# Arguments go to pytest: -m slow --dist loadfile is the rest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_for_tests
cd "$root"
exec "$venv/bin/python" -m pytest -n 2 "$@"
