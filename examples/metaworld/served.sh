#!/usr/bin/env bash
# Usage: served.sh BUNDLE ENV [OPTIONS of motorpool rollout]
# Serves a bundle, and rolls it out from an environment of the simulator's own.
# Meta-World pins an old MuJoCo, so that environment gets only motorpool's base install.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/examples/metaworld/.venv
uv=${UV:-$(command -v uv || echo "$root/.tools/bin/uv")}
address=127.0.0.1:${PORT:-7733}

"$uv" venv --quiet --allow-existing --python "$root/.venv/bin/python" "$venv"
"$uv" pip install --quiet --python "$venv" metaworld==3.1.2 --editable "$root"

"$root/.venv/bin/motorpool" serve "$1" --listen "$address" &
server=$!
trap 'kill $server' EXIT
until "$venv/bin/motorpool" inspect "grpc://$address" 2>/dev/null; do
    kill -0 $server
    sleep 0.2
done

"$venv/bin/motorpool" rollout "${@:2}" --policy "grpc://$address"
