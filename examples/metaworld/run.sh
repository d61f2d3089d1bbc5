#!/usr/bin/env bash
# Serves the pick-and-place policy, and rolls it out from 100 starts.
# Run `make setup` first. Arguments go to `motorpool rollout`, such as --prefetch 2.
set -euo pipefail
cd "$(dirname "$0")"
exec ./served.sh . arm:make --episodes 100 --lanes 8 "$@"
