#!/usr/bin/env bash
# Serves the instructed policy, and rolls it out from 50 starts of each task.
# Run `make setup` first. Arguments go to `motorpool rollout`, such as --env-arg swap=1.
set -euo pipefail
bundle=$(realpath "${BUNDLE:-$(dirname "$0")}")
cd "$(dirname "$0")"
exec ../metaworld/served.sh "$bundle" tasks:make \
    --task task=reach-v3 --task task=push-v3 --task task=pick-place-v3 \
    --episodes "${EPISODES:-50}" --max-steps 120 --workers 1 --lanes 16 "$@"
