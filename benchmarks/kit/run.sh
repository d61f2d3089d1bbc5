#!/usr/bin/env bash
# Tests and times this machine's GPU, and writes report.md here. --help gives the options.
set -euo pipefail
cd "$(dirname "$0")"
python="${PYTHON:-python3}"

version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [ "$version" != "$(cat python-version)" ]; then
    echo "These wheels are for Python $(cat python-version), but $python is $version." >&2
    echo "Set PYTHON, or prepare the kit with: make gpu-kit ARGS='--python $version'" >&2
    exit 1
fi

# A package with no wheel here is taken from the machine's own Python.
if [ ! -e site/unpacked ]; then
    for wheel in wheels/*.whl; do "$python" -m zipfile -e "$wheel" site; done
    touch site/unpacked
fi

export PYTHONPATH="$PWD/site" MOTORPOOL_POLICIES="$PWD/policies"
ldconfig -p 2>/dev/null | grep libvulkan.so.1 >/dev/null ||
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/vulkan"
cd source
exec "$python" -m benchmarks.kit.report --out ../report.md --spent-s "$SECONDS" "$@"
